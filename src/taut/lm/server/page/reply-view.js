// Show one reply: its reasoning, its text, how it ended and how fast it came.

import { copyButton } from "./clipboard.js";
import { counted, element, icon, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { factsOf, klInWords } from "./models.js";
import { phases } from "./replying.js";

const IGNORED = { reasoning_effort: "the reasoning setting", "messages[0].content": "the system prompt" };

const seconds = (ms) => `${Math.max(0.01, ms / 1000).toFixed(ms < 995 ? 2 : ms < 9950 ? 1 : 0)} s`;

function progressOf(reply) {
  const phase = phases.get(reply);
  if (phase === "loading") return `Loading ${reply.model}…`;
  return { queued: "Waiting for its turn…", reading: "Reading the prompt…" }[phase] ?? "";
}

/** Say why a reply is not whole, if it is not. */
export function endingOf(reply, settings) {
  if (reply.finish === "stopped") return "Stopped.";
  if (reply.finish === null) return "This reply is unfinished. Its tab was closed, or is still writing it.";
  if (reply.finish !== "length") return reply.finish === "stop" && !reply.content ? "The answer is empty." : "";
  if (settings.max_tokens && !(reply.timings?.predicted_n < settings.max_tokens)) {
    return `Cut off at the limit of ${counted(settings.max_tokens, "token")}. You can raise it in Settings.`;
  }
  if (reply.plain && !settings.max_tokens) return "Cut off by length. You can set a higher limit in Settings.";
  return "Cut off, because the model's context is full. Start a new chat to go on.";
}

function notesOf(reply, settings) {
  const ignored = reply.ignored?.map((name) => IGNORED[name] ?? name).join(" and ");
  return [
    reply.plain && "This model has no chat template, so it continues your text instead of answering it.",
    ignored && `This model does not use ${ignored}.`,
    !phases.has(reply) && endingOf(reply, settings),
  ].filter(Boolean);
}

function speedOf(timings) {
  const { predicted_n: tokens, predicted_per_second: rate, prompt_ms: wait } = timings ?? {};
  const parts = [rate > 0 && `${rate.toFixed(1)} tokens/s`, tokens > 0 && counted(tokens, "token")];
  return [...parts, wait > 0 && `${seconds(wait)} to first token`].filter(Boolean).join(" · ");
}

export class ReplyView {
  reasoning = new Markdown();
  content = new Markdown();
  #foldLabel = element("span");
  #fold = element("details", {}, [element("summary", {}, [icon("next"), this.#foldLabel]), this.reasoning.node]);
  #progress = element("p", { className: "progress" });
  #notes = element("p", { className: "note" });
  #error = element("p", { className: "error" });
  #speed = element("span", { className: "speed" });

  constructor(reply, settings) {
    Object.assign(this, { reply, settings });
    this.copy = copyButton("Copy reply", () => reply.content);
    const facts = element(
      "span",
      { title: Number.isFinite(reply.kl) ? klInWords(reply.kl) : "" },
      factsOf(reply).join(" · "),
    );
    this.footer = element("footer", {}, [this.copy, this.#speed]);
    this.node = element("article", { className: "reply", "aria-label": `Reply from ${reply.model}` }, [
      element("header", {}, [element("b", {}, reply.model), facts]),
      ...[this.#fold, this.content.node, this.#progress, this.#notes, this.#error, this.footer],
    ]);
  }

  update() {
    const { reply } = this;
    const isRunning = phases.has(reply);
    const isThinking = isRunning && !reply.content;
    this.node.ariaBusy = String(isRunning);
    this.#fold.hidden = !reply.reasoning.trim();
    this.#foldLabel.className = isThinking ? "progress" : "";
    setText(this.#foldLabel, isThinking ? "Thinking…" : `Thought for ${seconds(reply.reasoning_ms ?? 0)}`);
    this.reasoning.show(reply.reasoning);
    this.content.show(reply.content, reply.plain);
    setText(this.#progress, progressOf(reply));
    setText(this.#notes, notesOf(reply, this.settings).join("\n"));
    setText(this.#error, reply.error ?? "");
    setText(this.#speed, speedOf(reply.timings));
    this.copy.hidden = isRunning || !reply.content;
  }
}
