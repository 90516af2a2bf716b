// The page's entry: the form, and the requests that it runs.

import { asCurl, entriesOf, modelName, streamChoices } from "./api.js";
import { $, element } from "./dom.js";
import { STOPS, colour } from "./notation.js";
import { Result } from "./result.js";
import { Spans, withTypedText } from "./spans.js";

const ENDINGS = {
  stop: "Finished.",
  length: "Reached the token limit.",
  abort: "The server was paused, which ended the reply.",
};
const form = $("form"), fields = form.elements;
const results = {
  text: new Result(document.querySelector(".result[data-mode=text]")),
  chat: new Result(document.querySelector(".result[data-mode=chat]")),
};
let conversation = [];  // Pairs of a question and its answer.
let running = null;  // The `mode` and `controller` of the open request.

const isChat = () => fields.mode.value === "chat";
const scoresOnly = () => !isChat() && fields.score_only.checked;
const key = () => fields.key.value.trim();

function nextRequest() {
  const [max_tokens, temperature, count] = ["max_tokens", "temperature", "count"].map((name) => fields[name].valueAsNumber);
  const sampling = scoresOnly() ? { max_tokens: 0, stream: true } : { max_tokens, temperature, stream: true };
  if (!isChat()) {
    return { path: "v1/completions", body: { prompt: fields.prompt.value, echo: true, logprobs: count, ...sampling } };
  }
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  // Sending a message empties its box, and then the request of interest is the one for the last answer.
  const turns = fields.message.value || !conversation.length
    ? [...conversation, { role: "user", content: fields.message.value }]
    : conversation.slice(0, -1);
  const body = { messages: [...system, ...turns], logprobs: true, top_logprobs: count, ...sampling };
  return { path: "v1/chat/completions", body };
}

// ---- Running. Each mode's function returns the status to show.

async function continueText({ path, body }, signal) {
  const result = results.text, turn = element("div", "turn"), started = performance.now();
  const given = new Spans(turn, "token given"), reply = new Spans(turn, "token");
  let promptLength, ending;
  try {
    // The prompt's ids come first, and tell how many of the next chunk's tokens are the prompt's.
    for await (const choice of streamChoices({ path, body: { ...body, return_token_ids: true } }, key(), signal)) {
      const entries = entriesOf(choice);
      promptLength ??= choice.prompt_token_ids.length;
      ending = choice.finish_reason;
      if (!entries.length) continue;
      if (!turn.isConnected) {  // The last result has stayed until now.
        result.clear();
        result.append(turn);
        result.addTokens(given, withTypedText(entries.splice(0, promptLength), body.prompt), body.max_tokens > 0);
        given.flush();
      }
      result.addTokens(reply, entries);
      result.showTotals(reply, started, given);
    }
  } finally {
    reply.flush();
  }
  if (body.max_tokens) return ENDINGS[ending];
  return given.count ? "Scored." : "The first token has nothing before it to be scored from. Type a longer text.";
}

async function continueChat(request, signal) {
  const result = results.chat, history = conversation, started = performance.now();
  const question = request.body.messages.at(-1), answer = { role: "assistant", content: "" };
  const bubble = element("div", "turn user", question.content), turn = element("div", "turn");
  const reply = new Spans(turn, "token");
  let ending;
  fields.message.value = "";  // Now, so that whatever is typed from here on is the next message.
  history.push(question, answer);
  result.append(bubble, turn);
  try {
    for await (const choice of streamChoices(request, key(), signal)) {
      answer.content += choice.delta.content ?? "";
      ending = choice.finish_reason;
      result.addTokens(reply, entriesOf(choice));
      result.showTotals(reply, started);
    }
  } finally {
    reply.flush();
    if (!answer.content) {  // The exchange is taken back. Any tokens, such as a lone end token, stay to be looked at.
      history.splice(-2);
      fields.message.value = [question.content, fields.message.value].filter(Boolean).join("\n");
      if (reply.count) turn.append(element("p", "hint", "This reply has no text, so the chat goes on without it."));
      else [bubble, turn].forEach((part) => part.remove());
    }
  }
  return ENDINGS[ending];
}

async function run() {
  const mode = fields.mode.value, controller = new AbortController();
  if (running) return;
  if (!(isChat() ? fields.message : fields.prompt).value) {
    showError(new Error(isChat() ? "Type a message first." : "Type some text first."));
    return;
  }
  setRunning({ mode, controller });
  showStatus("Running…");
  results[mode].scrollIntoView();
  try {
    showStatus(await (isChat() ? continueChat : continueText)(nextRequest(), controller.signal));
  } catch (error) {
    if (controller.signal.aborted) showStatus("Stopped.");
    else showError(error);
  } finally {
    setRunning(null);
    results[mode].showSurprises();
    showSettings();
  }
}

function clear() {
  if (running?.mode === fields.mode.value) running.controller.abort();
  if (isChat()) conversation = [];
  results[fields.mode.value].clear();
  showStatus("");
  showSettings();
}

async function copyCurl() {
  if (!form.reportValidity()) return;
  showSettings();
  try {
    await navigator.clipboard.writeText($("curl").textContent);
    showStatus(key() ? "Copied. It reads your key from LOGITD_API_KEY." : "Copied.");
  } catch {  // Browsers keep the clipboard from pages that are served over plain HTTP by another machine.
    $("request").open = true;
    getSelection().selectAllChildren($("curl"));
    showStatus("Selected. Copy it with Ctrl+C.");
  }
}

// ---- What the form shows

function setRunning(request) {
  running = request;
  // Stop must not submit: an invalid field would block it, and Enter in a field would press it.
  Object.assign($("run"), running ? { type: "button", textContent: "Stop" } : { type: "submit", textContent: "Run" });
}

function showStatus(text) {
  $("status").textContent = text;
  $("error").textContent = "";
}

function showError({ message, field }) {
  $("status").textContent = "";
  $("error").textContent = message;
  if (field) fields[field].focus();
  $("error").scrollIntoView({ block: "nearest" });
}

function showSettings() {
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== fields.mode.value;
  fields.max_tokens.disabled = fields.temperature.disabled = scoresOnly();
  fields.max_tokens.min = isChat() ? 1 : 0;
  $("curl").textContent = asCurl(nextRequest(), key());
}

async function showModel() {
  $("model").textContent = await modelName(key()).catch(() => "");  // A wrong key is reported when a request is run.
}

// ---- Events

form.addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
form.addEventListener("input", showSettings);
fields.key.addEventListener("change", showModel);
$("run").addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault();  // It is a submit button again by the time that the click takes effect.
  running.controller.abort();
});
$("clear").addEventListener("click", clear);
$("copy").addEventListener("click", copyCurl);

for (const { label, logprob } of STOPS) $("scale").appendChild(element("span", "", label)).style.background = colour(logprob);
showSettings();
showModel();
