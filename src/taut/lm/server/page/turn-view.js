// Show one turn: the user's message, and the one or two replies to it.

import { copyButton } from "./clipboard.js";
import { childrenOf, historyOf } from "./conversation.js";
import { describeDifference } from "./difference.js";
import { element, fitHeight, iconButton, isComposing, setText, submitOnEnter } from "./dom.js";
import { ReplyView } from "./reply-view.js";
import { phases, runs } from "./replying.js";

export class TurnView {
  #position = element("span");
  #verdict = element("p", { className: "verdict", hidden: true });

  /** `actions` has `ask(parent, prompt)` and `choose(index, label)`. */
  constructor(conversation, index, actions) {
    const turn = conversation.turns[index];
    Object.assign(this, { conversation, index, actions, turn });
    this.replies = turn.replies.map((reply) => new ReplyView(reply, turn.settings));
    this.editButton = iconButton("edit", "Edit", () => this.edit());
    this.retry = iconButton("retry", "Retry", () => actions.ask(turn.parent, turn.prompt));
    this.previous = this.#versionButton("previous", "Previous version", -1);
    this.next = this.#versionButton("next", "Next version", 1);
    this.versions = element("span", { className: "versions" }, [this.previous, this.#position, this.next]);
    this.prompt = element("div", { className: "prompt" }, [
      element("p", { dir: "auto" }, turn.prompt),
      element("footer", {}, [this.versions, copyButton("Copy message", () => turn.prompt), this.editButton]),
    ]);
    const compares = turn.replies.length > 1;
    if (!compares) this.replies[0].copy.after(this.retry);
    this.node = element("section", { className: compares ? "turn compared" : "turn" }, [
      this.prompt,
      element(
        "div",
        { className: "replies" },
        this.replies.map((view) => view.node),
      ),
      compares && element("footer", {}, [this.retry, this.#verdict]),
    ]);
  }

  get #siblings() {
    return childrenOf(this.conversation, this.turn.parent);
  }

  /** This is the node after which text is arriving, if any is. */
  get growingEnd() {
    const running = this.replies.find((view) => phases.has(view.reply));
    return running && [...running.node.children].findLast((node) => node !== running.footer && node.offsetHeight);
  }

  #versionButton(name, label, step) {
    return iconButton(name, label, () =>
      this.actions.choose(this.#siblings[this.#siblings.indexOf(this.index) + step], name),
    );
  }

  #compare() {
    const { conversation, turn } = this;
    if (turn.replies.some((reply) => phases.has(reply) || !(reply.content || reply.reasoning))) return;
    const [left, right] = [0, 1].map((column) => JSON.stringify(historyOf(conversation, turn, column)));
    const { temperature, seed } = turn.settings;
    const settings = `Each ran alone, at temperature ${temperature}${temperature ? ` with the seed ${seed}` : ""}.`;
    const history = left === right ? "" : " Each saw its own earlier answers, which differ.";
    this.#verdict.append(element("b", {}, describeDifference(this.replies)), ` ${settings}${history}`);
    const mark = this.node.querySelector("mark");
    const onclick = () => {
      for (const fold of this.node.querySelectorAll("details:has(mark)")) fold.open = true;
      mark.scrollIntoView({ block: "center" });
    };
    if (mark) this.#verdict.append(element("button", { className: "quiet", onclick }, "Show where"));
    this.#verdict.hidden = false;
  }

  update() {
    const [siblings, isBusy] = [this.#siblings, runs.has(this.conversation)];
    for (const view of this.replies) view.update();
    if (this.replies.length > 1 && this.#verdict.hidden) this.#compare();
    this.versions.hidden = siblings.length < 2;
    setText(this.#position, `${siblings.indexOf(this.index) + 1} / ${siblings.length}`);
    this.previous.disabled = isBusy || this.index === siblings[0];
    this.next.disabled = isBusy || this.index === siblings.at(-1);
    this.editButton.disabled = this.retry.disabled = isBusy;
    this.retry.hidden = this.turn.replies.some((reply) => phases.has(reply));
  }

  edit() {
    if (!this.prompt.isConnected) return this.node.querySelector("textarea").focus();
    const area = element("textarea", { value: this.turn.prompt, rows: 1, dir: "auto", "aria-label": "Edit message" });
    const close = () => form.replaceWith(this.prompt);
    const cancel = () => {
      close();
      this.editButton.focus();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      if (area.value.trim() && this.actions.ask(this.turn.parent, area.value)) close();
    };
    const onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      cancel();
    };
    const form = element("form", { className: "editor", onsubmit, onkeydown }, [
      area,
      element("div", { className: "buttons" }, [
        element("button", { type: "button", onclick: cancel }, "Cancel"),
        element("button", { className: "primary" }, "Send"),
      ]),
    ]);
    this.prompt.replaceWith(form);
    submitOnEnter(area);
    fitHeight(area);
    area.focus();
  }
}
