// How a logprob or a token is shown.

// Between two stops, the colours --p0 to --p6 are mixed in proportion to the logprob.
export const STOPS = [
  ["100%", 1], ["50%", 0.5], ["10%", 0.1], ["1%", 0.01], ["10⁻⁴", 1e-4], ["10⁻⁶", 1e-6], ["10⁻¹²", 1e-12],
].map(([label, probability]) => ({ label, logprob: Math.log(probability) }));

export function colour(logprob) {
  const below = STOPS.findIndex((stop, i) => i > 0 && stop.logprob <= logprob);
  if (below < 0) return `var(--p${STOPS.length - 1})`;
  const share = (logprob - STOPS[below].logprob) / (STOPS[below - 1].logprob - STOPS[below].logprob);
  return `color-mix(in srgb, var(--p${below - 1}) ${Math.min(100, 100 * share).toFixed(1)}%, var(--p${below}))`;
}

export function percent(logprob) {
  const share = 100 * Math.exp(logprob);
  return share < 0.01 ? "< 0.01%" : `${share.toFixed(share < 1 ? 2 : 1)}%`;
}

export const withVisibleSpaces = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
