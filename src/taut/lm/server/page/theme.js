// Follow the system's light or dark theme, unless the user has chosen the other.

import { byId } from "./dom.js";
import { inBrowser } from "./preferences.js";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
const root = document.documentElement;

function apply(chosen) {
  root.dataset.theme = chosen ?? systemTheme();
  byId("theme").ariaPressed = String(root.dataset.theme === "dark");
}

byId("theme").onclick = () => {
  const chosen = root.dataset.theme === "dark" ? "light" : "dark";
  inBrowser.set("theme", chosen === systemTheme() ? null : chosen);
  apply(chosen);
};
systemIsDark.onchange = () => apply(inBrowser.get("theme"));
apply(inBrowser.get("theme"));
