// Draws tokens as coloured spans. A span never ends inside a visible character, so it may hold several tokens.

import { element } from "./dom.js";
import { colour, percent } from "./notation.js";

const graphemes = new Intl.Segmenter();
const decode = (bytes, stream) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes), { stream });
const bytesOf = (entries) => entries.flatMap((entry) => entry.bytes);
const endsMidCharacter = (bytes) => decode(bytes, true) !== decode(bytes, false);

// For each span's element: its `text`, its tokens' `entries`, and their summed `logprob`, or null if one has none.
export const spanOf = new WeakMap();

// One run of tokens in `parent`: a reply, or the user's own text.
export class Spans {
  sum = 0;
  count = 0;  // Of the tokens that have a logprob.
  #parent;
  #className;
  #held = [];  // Tokens that show nothing by themselves.
  #last = null;

  constructor(parent, className) {
    this.#parent = parent;
    this.#className = className;
  }

  // An entry's `typed`, if it has one, is shown in place of its bytes.
  add(entry) {
    if (entry.logprob !== null) {
      this.sum += entry.logprob;
      this.count += 1;
    }
    this.#held.push(entry);
    if (endsMidCharacter(bytesOf(this.#held))) return;
    if (this.#heldText()) this.flush();
    else if (entry.logprob === null) this.#held = [];  // A start token that the tokenizer added.
  }

  flush() {
    if (!this.#held.length) return;
    const text = this.#heldText(), entries = this.#held.splice(0), before = spanOf.get(this.#last);
    const characterStart = before && graphemes.segment(before.text + text).containing(before.text.length)?.index;
    if (before && characterStart !== before.text.length) {
      draw(this.#last, before.text + text, [...before.entries, ...entries]);
    } else {
      this.#last = Object.assign(element("span", this.#className), { role: "button", tabIndex: -1 });
      draw(this.#parent.appendChild(this.#last), text, entries);
    }
  }

  #heldText() {
    const held = this.#held;
    return "typed" in held[0] ? held.map((entry) => entry.typed).join("") : decode(bytesOf(held), false);
  }
}

function draw(token, text, entries) {
  const scored = entries.every((entry) => entry.logprob !== null);
  const logprob = scored ? entries.reduce((sum, entry) => sum + entry.logprob, 0) : null;
  spanOf.set(token, { text, entries, logprob });
  token.textContent = text;
  token.style.background = scored ? colour(logprob) : "";
  token.ariaLabel = `${text.trim() || JSON.stringify(text)}, ${scored ? percent(logprob) : "not predicted"}`;
  if (text.startsWith("\n")) token.dataset.mark = "↵";  // It would have no width to point at.
}

// A tokenizer may add a space or normalise letters, so the user's text is cut by the offsets of its tokens.
export function withTypedText(entries, text) {
  const characters = [...text];
  return entries.map((entry, i) => ({ ...entry, typed: characters.slice(i && entry.offset, entries[i + 1]?.offset).join("") }));
}
