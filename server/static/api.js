// Talks to the server, and words its failures for someone who has only this page.

// `field` is the name of the form's field to correct, if there is one.
export class Failure extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

const WRONG_KEY = "The server does not accept this API key. Correct it, and run again.";
const CHECK_SERVER = "Check that logitd is still running, and run again.";
const SETTINGS = {
  max_tokens: ["Max tokens", "max_tokens"],
  temperature: ["Temperature", "temperature"],
  logprobs: ["Alternatives", "count"],
  top_logprobs: ["Alternatives", "count"],
};

function headers(key) {
  try {
    return new Headers({ "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) });
  } catch {  // It holds a character that no header can, such as a curly quote.
    throw new Failure(WRONG_KEY, "key");
  }
}

function failureOf({ message, type, param, code }, key) {
  if (code === "invalid_api_key") {
    return new Failure(key ? WRONG_KEY : "This server needs an API key. Type it in, and run again.", "key");
  }
  if (code === "context_length_exceeded") {
    const advice = param === "messages" ? "Shorten the message, or clear the chat." : "Shorten the text.";
    return new Failure(`This is more than the model can read at once. ${advice}`);
  }
  if (type === "rate_limit_error") return new Failure("The server is busy. Run again in a moment.");
  if (type === "server_error") return new Failure(`The server failed: ${message}. ${CHECK_SERVER}`);
  const [label, field] = SETTINGS[param] ?? [];
  return new Failure(label ? `Change ${label}. The server says: ${message}` : message, field);
}

export async function modelName(key) {
  return (await (await fetch("v1/models", { headers: headers(key) })).json()).data[0].id;
}

export async function* streamChoices({ path, body }, key, signal) {
  const options = { method: "POST", headers: headers(key), body: JSON.stringify(body), signal };
  const response = await fetch(path, options).catch(() => {
    throw new Failure(`The server cannot be reached. ${CHECK_SERVER}`);
  });
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));  // A proxy's reply may not be ours.
    throw error?.message ? failureOf(error, key) : new Failure(`The server answered ${response.status}. ${CHECK_SERVER}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure(`The server went away before the reply was complete. ${CHECK_SERVER}`);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failureOf(chunk.error, key);
      yield* chunk.choices;
    }
  }
}

// Gives both routes' logprobs in chat's shape. Those of completions keep their `offset` too.
export function entriesOf({ logprobs }) {
  if (!logprobs?.tokens) return logprobs?.content ?? [];
  return logprobs.tokens.map((token, i) => ({
    token,
    logprob: logprobs.token_logprobs[i],
    offset: logprobs.text_offset[i],
    bytes: /^bytes:(\\x[0-9a-f]{2})+$/.test(token)
      ? token.split("\\x").slice(1).map((hex) => parseInt(hex, 16))
      : [...new TextEncoder().encode(token)],
    top_logprobs: Object.entries(logprobs.top_logprobs[i] ?? {}).map(([token, logprob]) => ({ token, logprob })),
  }));
}

export function asCurl({ path, body }, key) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(new URL(path, location).href)}`,
    "-H 'Content-Type: application/json'",
    ...(key ? ['-H "Authorization: Bearer $LOGITD_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
