// Shows a growing text as Markdown. The server parses it, and answers with a tree of elements.

import { parseMarkdown } from "./api.js";
import { copyButton, element } from "./dom.js";

const PAUSE_MS = 50; // The least time between two calls.

export class MarkdownView {
  node = element("div", { class: "content" });
  #wanted = { text: "", final: false };
  #updating = null;
  #stable = { blocks: 0, lines: 0 }; // The start of the text, which need not be parsed again.

  // Resolves when `text`, or a later one, is shown. Each text must continue the one before.
  show(text, final) {
    this.#wanted = { text, final };
    return (this.#updating ??= this.#catchUp());
  }

  async #catchUp() {
    for (let shown; shown !== this.#wanted; ) {
      shown = this.#wanted;
      const began = performance.now();
      await this.#render(shown);
      // A slow parse earns a longer pause, which leaves the server time for its streams.
      const pause = Math.min(PAUSE_MS + 2 * (performance.now() - began), 1000);
      if (!shown.final) await new Promise((resolve) => setTimeout(resolve, pause));
    }
    this.#updating = null;
  }

  async #render({ text, final }) {
    const lines = text.split(/\r\n?|\n/);
    // The final text is parsed whole, since a link may be defined far from its use.
    if (final && (await this.#parse(lines, { blocks: 0, lines: 0 }))) return;
    if (await this.#parse(lines, this.#stable)) return;
    const rest = lines.slice(this.#stable.lines).join("\n");
    this.#replace(this.#stable.blocks, [element("p", { class: "plain" }, rest)]);
  }

  // Returns false if the server is out of reach, or finds the text too long.
  async #parse(lines, from) {
    const parsed = await parseMarkdown(lines.slice(from.lines).join("\n")).catch(() => null);
    if (!parsed) return false;
    this.#replace(from.blocks, parsed.blocks.map(build));
    this.#stable = {
      blocks: from.blocks + parsed.stable_blocks,
      lines: from.lines + parsed.stable_lines,
    };
    return true;
  }

  // Unchanged blocks stay in place, and keep their selection and their scroll position.
  #replace(start, blocks) {
    const old = [...this.node.children].slice(start);
    blocks.forEach((block, i) => {
      if (!old[i]) this.node.append(block);
      else if (!old[i].isEqualNode(block)) old[i].replaceWith(block);
    });
    old.slice(blocks.length).forEach((block) => block.remove());
  }
}

function build(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, children] = node;
  const built = element(tag, attributes, ...children.map(build));
  if (tag !== "pre") return built;
  const copy = copyButton("Copy code", () => built.textContent);
  const caption = element("figcaption", {}, element("span", {}, built.dataset.language), copy);
  return element("figure", {}, caption, built);
}
