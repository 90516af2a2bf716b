// What one mode has produced: its totals, its turns, and its most surprising tokens.

import { $, element } from "./dom.js";
import { colour, withVisibleSpaces } from "./notation.js";
import { spanOf } from "./spans.js";
import { showTip, watchTokens } from "./tip.js";

const SURPRISES = 8;
const NO_TOKENS = { sum: 0, count: 0 };
const logprobOf = (token) => spanOf.get(token).logprob;

export class Result {
  #root;
  #output;

  constructor(root) {
    root.append($("result").content.cloneNode(true));
    this.#root = root;
    this.#output = root.querySelector(".output");
    watchTokens(this.#output);
    this.clear();
  }

  clear() {
    this.#output.replaceChildren();
    showTip(null);
    this.showTotals();
    this.showSurprises();
  }

  append(...parts) {
    this.#output.append(...parts);
    this.#output.scrollTop = this.#output.scrollHeight;
  }

  scrollIntoView() {
    this.#output.scrollIntoView({ block: "nearest" });  // On a narrow screen it lies below the form.
  }

  // To `follow` is to keep the end in view, unless the reader has scrolled up.
  addTokens(spans, entries, follow = true) {
    const output = this.#output, atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    for (const entry of entries) spans.add(entry);
    if (follow && atEnd) output.scrollTop = output.scrollHeight;
    if (!output.querySelector("[tabindex='0']")) this.#scoredTokens()[0]?.setAttribute("tabindex", "0");
  }

  showTotals(reply = NO_TOKENS, started = 0, given = NO_TOKENS) {
    const seconds = (performance.now() - started) / 1000;
    const perplexity = ({ sum, count }) => count && Math.exp(-sum / count).toFixed(2);
    const totals = {
      "perplexity": perplexity(reply),
      "prompt-perplexity": perplexity(given),
      "tokens": reply.count,
      "speed": reply.count && (reply.count / seconds).toFixed(0),
    };
    for (const [name, value] of Object.entries(totals)) this.#root.querySelector(`.${name}`).textContent = value || "–";
  }

  showSurprises() {
    const lowest = this.#scoredTokens().sort((a, b) => logprobOf(a) - logprobOf(b)).slice(0, SURPRISES);
    this.#root.querySelector(".surprises").hidden = !lowest.length;
    this.#root.querySelector(".surprises ol").replaceChildren(...lowest.map(linkTo));
  }

  #scoredTokens() {
    return [...this.#output.querySelectorAll(".token")].filter((token) => logprobOf(token) !== null);
  }
}

function linkTo(token) {
  const { text, logprob } = spanOf.get(token), item = element("li", ""), button = item.appendChild(element("button", ""));
  button.append(element("bdi", "", text.trim() || withVisibleSpaces(text)), element("span", "", logprob.toFixed(1)));
  button.style.background = colour(logprob);
  button.addEventListener("click", () => token.focus());
  return item;
}
