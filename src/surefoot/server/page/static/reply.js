// One reply of the model: its data, which is stored with the chat, and its view.

import { button, copyButton, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = {
  stop: "",
  length: "Cut off at the length limit.",
  abort: "Cut off: the server aborted the request.",
};

// `ending` says why the reply is incomplete. Its first value is what a reload leaves behind.
export function newReply() {
  const ending = "Cut off before its end.";
  return { role: "assistant", content: "", reasoning: "", figures: "", ending };
}

// Fills `reply` from a stream, and calls `onChange` after each chunk.
export async function receive(reply, chunks, onChange) {
  const describe = speedometer();
  for await (const { choices, usage } of chunks) {
    const { delta, finish_reason } = choices[0] ?? {};
    reply.reasoning += delta?.reasoning_content ?? "";
    reply.content += delta?.content ?? "";
    if (usage?.completion_tokens) reply.figures = describe(usage);
    if (finish_reason) reply.ending = ENDINGS[finish_reason] ?? "";
    onChange();
  }
}

// Returns a function that describes a reply's speed, from each usage report in turn.
function speedometer() {
  let first = null;
  return (usage) => {
    const tokens = usage.completion_tokens;
    const facts = [tokens === 1 ? "1 token" : `${tokens} tokens`];
    first ??= { tokens, time: performance.now() };
    const seconds = (performance.now() - first.time) / 1000;
    if (tokens > first.tokens && seconds > 0) {
      facts.push(`${((tokens - first.tokens) / seconds).toFixed(1)} tokens/s`);
    }
    // Each step gives one token of its own, and those of the draft that it accepts.
    const steps = tokens - (usage.completion_tokens_details?.accepted_prediction_tokens ?? 0);
    if (steps > 0) facts.push(`${(tokens / steps).toFixed(2)} tokens/step`);
    return facts.join(" · ");
  };
}

export class ReplyView {
  #reply;
  #thought = element("p", { class: "plain" });
  #reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.#thought);
  #content = new MarkdownView();
  #ending = element("p", { class: "ending" });
  #figures = element("span", { class: "figures" });
  #wasThinking = false;

  constructor(reply, onRetry) {
    this.#reply = reply;
    const retry = button("Retry", onRetry);
    retry.classList.add("retry");
    const copy = copyButton("Copy", () => reply.content.trim());
    const actions = element("div", { class: "actions" }, this.#figures, copy, retry);
    const parts = [this.#reasoning, this.#content.node, this.#ending, actions];
    this.node = element("li", { class: "assistant", "aria-busy": "true" }, ...parts);
  }

  async update(final) {
    const { reasoning, content, figures, ending } = this.#reply;
    const thought = reasoning.trim();
    this.#reasoning.hidden = !thought;
    if (this.#thought.textContent !== thought) this.#thought.textContent = thought;
    // The reasoning is open until the answer begins. In between, the reader's own choice holds.
    const isThinking = !content.trim();
    if (isThinking !== this.#wasThinking) this.#reasoning.open = this.#wasThinking = isThinking;
    this.#figures.textContent = figures;
    this.#ending.textContent = final ? ending : "";
    if (content) await this.#content.show(content, final);
    if (final) this.node.ariaBusy = "false";
  }
}
