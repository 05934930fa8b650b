// Tell the user what has happened: above the message box, or only through a screen reader.

import { byId, element, iconButton } from "./dom.js";

const shown = new Map();

/** Show a notice in place of the last one on its topic. An `action` is a label and a function. */
export function notify(topic, text, { action, isError = false } = {}) {
  if (shown.get(topic)?.firstChild.textContent === text && !action) return;
  dismiss(topic);
  const close = () => {
    dismiss(topic);
    byId("message").focus();
  };
  const act = () => {
    close();
    action.run();
  };
  const notice = element("div", { className: isError ? "notice error" : "notice" }, [
    element("span", {}, text),
    action && element("button", { type: "button", onclick: act }, action.label),
    iconButton("close", "Dismiss", close),
  ]);
  shown.set(topic, notice);
  byId("notices").append(notice);
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

export function announce(text) {
  byId("announcements").replaceChildren(element("p", {}, text));
}
