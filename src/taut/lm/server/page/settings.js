// Edit a conversation's system prompt and sampling. A setting that is left empty is absent, and the model decides it.

import { SAMPLING } from "./conversation.js";
import { byId } from "./dom.js";

const dialog = byId("settings-dialog");
const form = dialog.querySelector("form");
const fields = ["system", "reasoning", ...SAMPLING].map((name) => form.elements[name]);

function read() {
  const given = fields.filter((field) => field.value.trim());
  return Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

export function editSettings(settings, apply) {
  for (const field of fields) field.value = settings[field.name] ?? "";
  form.onsubmit = () => apply(read());
  dialog.showModal();
}

/** List the settings that differ from the model's own, so that none acts unseen. */
export function settingsInWords(settings) {
  const numbers = SAMPLING.filter((name) => Number.isFinite(settings[name]));
  return [
    settings.system && "System prompt",
    settings.reasoning && `Reasoning ${settings.reasoning}`,
    ...numbers.map((name) => `${form.elements[name].labels[0].firstChild.textContent.trim()} ${settings[name]}`),
  ]
    .filter(Boolean)
    .join(" · ");
}
