// Show a conversation's turns, and follow a growing reply unless the user has scrolled away from it.

import { pathTo } from "./conversation.js";
import { byId, setChildren } from "./dom.js";
import { TurnView } from "./turn-view.js";

const NEAR_END_PIXELS = 40;
const ROOM_PIXELS = 120;

export class Thread {
  views = [];
  #scroller = byId("scroller");
  #follows = true;
  #lastTop = 0;

  constructor(actions) {
    this.actions = actions;
    this.#scroller.addEventListener("scroll", () => {
      const top = this.#scroller.scrollTop;
      if (this.#gap < (top < this.#lastTop ? 2 : NEAR_END_PIXELS)) this.#follows = true;
      else if (Math.abs(top - this.#lastTop) > 1) this.#follows = false;
      this.#lastTop = top;
      this.#offerEnd();
    });
    // Reasoning that the user unfolds must stay in view.
    this.#scroller.addEventListener("click", (event) => (this.#follows &&= !event.target.closest("summary")));
    new ResizeObserver(() => this.#keepUp()).observe(this.#scroller);
    byId("to-end").onclick = () => this.follow();
  }

  get #gap() {
    return this.#scroller.scrollHeight - this.#scroller.scrollTop - this.#scroller.clientHeight;
  }

  #offerEnd() {
    byId("to-end").hidden = this.#follows || this.#gap < NEAR_END_PIXELS;
  }

  #keepUp() {
    const scroller = this.#scroller;
    if (this.#follows && this.views.length) {
      // The second reply of a comparison starts at the top of its column, which may be far above the end of the first.
      const growing = this.views.at(-1).growingEnd?.getBoundingClientRect().bottom ?? Infinity;
      const below = growing + ROOM_PIXELS - scroller.getBoundingClientRect().bottom;
      scroller.scrollTop = Math.min(scroller.scrollTop + below, scroller.scrollHeight);
      this.#lastTop = scroller.scrollTop;
    }
    this.#offerEnd();
  }

  follow() {
    this.#follows = true;
    this.#keepUp();
  }

  show(conversation) {
    this.views = pathTo(conversation).map((index, place) => {
      const view = this.views[place];
      return view?.turn === conversation.turns[index] ? view : new TurnView(conversation, index, this.actions);
    });
    setChildren(
      byId("turns"),
      this.views.map((view) => view.node),
    );
    for (const view of this.views) view.update();
    this.#keepUp();
  }

  showLast() {
    this.views.at(-1)?.update();
    this.#keepUp();
  }
}
