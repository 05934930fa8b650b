// Ask for the server's API key, and keep it.

import { byId, setText } from "./dom.js";
import { inBrowser, inTab } from "./preferences.js";

const dialog = byId("key-dialog");
let key = inTab.get("key") ?? inBrowser.get("key");
let question = null;

export const currentKey = () => key;

export function setKey(value, remembers = false) {
  key = value;
  inTab.set("key", key);
  inBrowser.set("key", remembers && key);
  byId("forget-key").hidden = !key;
}

/** Resolve to whether the user gave a key. Requests that are refused together share one question. */
export function askForKey() {
  question ??= new Promise((resolve) => {
    const form = dialog.querySelector("form");
    setText(byId("key-refused"), key ? "The server refused that key." : "");
    setKey(null);
    form.elements.key.value = "";
    form.onsubmit = () => setKey(form.elements.key.value.trim(), form.elements.remembers.checked);
    dialog.onclose = () => {
      question = null;
      form.elements.key.value = "";
      resolve(Boolean(key));
    };
    dialog.showModal();
  });
  return question;
}

byId("forget-key").hidden = !key;
