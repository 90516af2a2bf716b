// The box of a token's alternatives, and moving among the tokens.

import { $, element } from "./dom.js";
import { percent, withVisibleSpaces } from "./notation.js";
import { spanOf } from "./spans.js";

const tip = $("tip");
let described = null;

export function showTip(token) {
  const span = spanOf.get(token);
  described?.removeAttribute("aria-describedby");
  tip.hidden = !span || span.logprob === null;
  described = tip.hidden ? null : token;
  if (tip.hidden) return;
  fill(span);
  token.setAttribute("aria-describedby", "tip");
  tip.classList.toggle("pinned", token === document.activeElement);
  const box = [...token.getClientRects()].at(-1), { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < clientHeight;
  tip.style.left = `${Math.max(8, Math.min(box.left, clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : Math.max(8, box.top - tip.offsetHeight - 6)}px`;
}

// The alternatives to a span of several tokens are those to its first.
function fill({ text, entries, logprob }) {
  const [first] = entries, several = entries.length > 1;
  const actual = { token: several ? text : first.token, logprob };
  const others = first.top_logprobs.filter((other) => other.token !== first.token);
  tip.querySelector("tbody").replaceChildren(...[actual, ...others].sort((a, b) => b.logprob - a.logprob).map((item) => {
    const row = element("tr", item === actual ? "actual" : "");
    const cells = [withVisibleSpaces(item.token), percent(item.logprob), item.logprob.toFixed(3)];
    row.append(...cells.map((cell) => element("td", "", cell)));
    row.style.setProperty("--share", `${100 * Math.exp(item.logprob)}%`);
    return row;
  }));
  const parts = entries.map((entry) => entry.logprob.toFixed(2)).join(", ");
  tip.querySelector("p").textContent = several ? `The sum of ${entries.length} tokens: ${parts}` : "";
}

export function watchTokens(output) {
  output.addEventListener("pointerover", (event) => showTip(event.target));
  output.addEventListener("pointerleave", () => showTip(document.activeElement));
  output.addEventListener("focusout", () => showTip(null));
  output.addEventListener("focusin", ({ target }) => {
    if (!spanOf.has(target)) return;
    output.querySelector("[tabindex='0']")?.setAttribute("tabindex", "-1");  // All tokens share one tab stop.
    target.tabIndex = 0;
    showTip(target);
  });
  output.addEventListener("keydown", (event) => {
    const tokens = [...output.querySelectorAll(".token")], at = tokens.indexOf(event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    tokens[to]?.focus();
  });
}

// A press would take the focus and so close the box, and the tap would then land on whatever lies beneath.
tip.addEventListener("mousedown", (event) => event.preventDefault());
tip.addEventListener("click", () => described?.blur());
addEventListener("keydown", (event) => event.key === "Escape" && showTip(null));
addEventListener("scroll", (event) => event.target !== tip && showTip(described), true);
