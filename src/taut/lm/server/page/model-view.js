// Show the choice of models at the top of the page, and introduce them in a conversation that has no turns yet.

import { byId, element } from "./dom.js";
import { factsOf, klInFigures, klInWords, server, sizeInWords } from "./models.js";

export const pickers = [byId("model"), byId("other-model")];
let shown;

/** The list itself is transparent, and lies over a name and a caption, which fit a narrow screen better. */
function showPicker(picker, chosen) {
  const option = ({ id, taut }) => new Option([id, ...factsOf(taut)].join(" · "), id, false, id === chosen.id);
  picker.parentElement.hidden = !chosen;
  picker.replaceChildren(...(chosen ? server.models.map(option) : []));
  if (!chosen) return;
  const [name, caption] = picker.parentElement.querySelectorAll("b, small");
  const loss = Number.isFinite(chosen.taut?.kl) ? klInWords(chosen.taut.kl) : "";
  const [verdict, detail] = loss.split(/(?=:)/);
  name.textContent = chosen.id;
  caption.replaceChildren([...factsOf(chosen.taut), verdict].filter(Boolean).join(" · "), element("span", {}, detail));
  picker.title = caption.textContent;
}

function card({ id, taut: { bytes, kl, recipe, source } = {} }) {
  const facts = [
    Number.isFinite(bytes) && sizeInWords(bytes),
    recipe && `recipe ${recipe}`,
    source && `from ${source}`,
  ];
  const loss = Number.isFinite(kl)
    ? [element("b", {}, klInFigures(kl)), ` is ${klInWords(kl)}.`]
    : "No KL divergence is recorded for this model.";
  return element("div", { className: "card" }, [
    element("h2", {}, id),
    element("p", { className: "muted" }, facts.filter(Boolean).join(" · ")),
    element("p", {}, loss),
  ]);
}

export function showModels(chosen, isNew) {
  byId("welcome").hidden = !isNew || !chosen.length;
  byId("no-models").hidden = !isNew || server.models?.length !== 0;
  const state = JSON.stringify([server.models?.map(({ id, taut }) => [id, factsOf(taut)]), chosen.map(({ id }) => id)]);
  if (state === shown) return; // Rebuilding a list would close it under the user's hand.
  shown = state;
  pickers.forEach((picker, column) => showPicker(picker, chosen[column]));
  byId("compare").ariaPressed = String(chosen.length > 1);
  byId("cards").replaceChildren(...chosen.map(card));
  byId("about-kl").hidden = !chosen.some((model) => Number.isFinite(model.taut?.kl));
  byId("about-comparing").hidden = chosen.length < 2;
  document.body.classList.toggle("compares", chosen.length > 1);
}
