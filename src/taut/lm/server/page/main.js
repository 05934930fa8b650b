// Tie the parts of the page together around the conversation that is on show, which the address names.

import "./theme.js";
import { setKey } from "./api-key.js";
import { chooseVersion, isSettings, newConversation } from "./conversation.js";
import { byId, fitHeight, hasTouchScreen, isComposing, setText, submitOnEnter } from "./dom.js";
import { pickers, showModels } from "./model-view.js";
import { refreshModels, resolveModels, server } from "./models.js";
import { announce, dismiss, notify } from "./notices.js";
import { inBrowser, inTab } from "./preferences.js";
import { endingOf } from "./reply-view.js";
import { answer, runs } from "./replying.js";
import { editSettings, settingsInWords } from "./settings.js";
import { closeSidebar, coversPage, setSidebarOpen, showConversations, uncoverPage } from "./sidebar.js";
import * as store from "./store.js";
import { Thread } from "./thread.js";

const RECHECK_MS = 3000;
const message = byId("message");
const thread = new Thread({ ask, choose });
let current = blankConversation();
let redrawing = null;
let redrawDelay = 0;

/** A new conversation starts with the models and settings that were last chosen. */
function blankConversation() {
  const { models, settings } = inBrowser.get("choices") ?? {};
  return newConversation(Array.isArray(models) ? models : [], isSettings(settings) ? settings : {});
}

const draftName = () => `draft:${current.turns.length ? current.id : ""}`;

function focusMessage() {
  if (!hasTouchScreen()) message.focus(); // A phone's keyboard would cover the reply.
}

function setDraft(text) {
  message.value = text;
  inTab.set(draftName(), text);
  fitHeight(message);
}

function showComposer() {
  const isRunning = runs.has(current);
  if (!isRunning && document.activeElement === byId("stop")) focusMessage();
  byId("stop").hidden = !isRunning;
  byId("send").hidden = isRunning;
  byId("send").disabled = !message.value.trim() || !server.models?.length;
}

function show() {
  const isDeleted = current.turns.length && !store.conversations.has(current.id);
  // Another tab may have stored a newer version.
  current = isDeleted ? blankConversation() : (store.conversations.get(current.id) ?? current);
  if (isDeleted) showAddress();
  document.title = current.title ? `${current.title} · taut` : "taut";
  showConversations(current);
  showModels(resolveModels(current.models), !current.turns.length);
  setText(byId("active-settings"), settingsInWords(current.settings));
  showComposer();
  thread.show(current);
}

/** Redraw a growing reply. The longer that takes, the less often it is done, since the model needs the CPU. */
function redrawSoon() {
  redrawing ??= setTimeout(() => {
    const start = performance.now();
    thread.showLast();
    [redrawing, redrawDelay] = [null, Math.max(60, 5 * (performance.now() - start))];
  }, redrawDelay);
}

function showAddress() {
  const hash = current.turns.length ? `#${current.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", location.pathname + location.search + hash);
}

function openFromAddress() {
  current = store.conversations.get(location.hash.slice(1)) ?? blankConversation();
  setDraft(inTab.get(draftName()) ?? "");
  show();
  showAddress();
  thread.follow();
  focusMessage();
}

function startNew() {
  if (current.turns.length) history.pushState(null, "", location.pathname + location.search);
  uncoverPage();
  openFromAddress();
}

async function checkServer(options) {
  await refreshModels(options);
  const action = { label: server.error?.code === "invalid_api_key" ? "Enter key" : "Try again", run: checkServer };
  if (!server.error) dismiss("server");
  else if (!options?.isQuiet) notify("server", server.error.message, { action, isError: true });
  show();
}

/** Start a turn after `parent`, and return whether that was possible. */
function ask(parent, prompt) {
  const [conversation, models] = [current, resolveModels(current.models)];
  if (runs.has(conversation)) return false;
  if (!models.length) {
    if (server.models) notify("server", "The server has no models. Get one with taut pull.", { isError: true });
    else checkServer();
    return false;
  }
  answer(conversation, parent, prompt, models, redrawSoon).then(({ replies, settings }) => {
    show();
    const told = replies.map((reply) => `${reply.model}: ${reply.content} ${reply.error ?? endingOf(reply, settings)}`);
    if (conversation === current) announce(told.join("\n"));
  });
  redrawDelay = 0;
  announce("Waiting for the reply.");
  dismiss("deleted");
  show();
  showAddress();
  thread.follow();
  focusMessage();
  return true;
}

/** Show another version of a turn. The focus stays on the button that was used, or else on its twin. */
function choose(index, button) {
  chooseVersion(current, index);
  store.save(current);
  show();
  const view = thread.views.find((each) => each.index === index);
  [view[button], view.previous, view.next].find((each) => !each.disabled).focus();
}

function change(choices) {
  Object.assign(current, choices);
  inBrowser.set("choices", { models: current.models, settings: current.settings });
  store.save(current);
  show();
}

function toggleComparing() {
  const models = resolveModels(current.models).map((model) => model.id);
  if (models.length > 1) return change({ models: models.slice(0, 1) });
  if (server.models?.length > 1) return change({ models: resolveModels([...models, null]).map((model) => model.id) });
  notify("compare", "Comparing needs two models. Get them with taut pull, and run taut serve with no model.");
}

const stop = () => runs.get(current)?.stop();
const openSettings = () => editSettings(current.settings, (settings) => change({ settings }));

function search() {
  setSidebarOpen(true);
  byId("search").select();
}

function shortcutOf(event) {
  const key = event.key?.toLowerCase();
  if (isComposing(event) || event.altKey || document.querySelector("dialog[open]")) return null;
  if (event.ctrlKey || event.metaKey) return (event.shiftKey ? { o: startNew } : { k: search, ",": openSettings })[key];
  if (key === "escape") return coversPage() ? closeSidebar : runs.has(current) && stop;
  if (key === "/" && !event.target.matches("input, textarea, select")) return () => message.focus();
  const editsLast = key === "arrowup" && event.target === message && !message.value && !runs.has(current);
  return editsLast && (() => thread.views.at(-1)?.edit());
}

addEventListener("keydown", (event) => {
  const act = shortcutOf(event);
  if (!act) return;
  event.preventDefault();
  act();
});
addEventListener("hashchange", openFromAddress);
addEventListener("focus", () => checkServer({ mayAsk: false, isQuiet: true }));
addEventListener("beforeunload", (event) => {
  if (runs.size || store.unsaved.size) event.preventDefault();
});

submitOnEnter(message);
message.addEventListener("input", () => {
  inTab.set(draftName(), message.value);
  showComposer();
});
message.form.onsubmit = (event) => {
  event.preventDefault();
  const draft = draftName();
  if (!message.value.trim() || !ask(current.leaf, message.value)) return;
  inTab.set(draft, "");
  setDraft("");
};
for (const picker of pickers) {
  picker.onchange = () => change({ models: pickers.map((each) => each.value).filter(Boolean) });
}
for (const button of document.querySelectorAll("[data-closes]")) {
  button.onclick = () => button.closest("dialog").close();
}
byId("stop").onclick = stop;
byId("new").onclick = startNew;
byId("skip").onclick = () => {
  uncoverPage();
  message.focus();
};
byId("compare").onclick = toggleComparing;
byId("settings").onclick = byId("active-settings").onclick = openSettings;
byId("shortcuts").onclick = () => byId("shortcuts-dialog").showModal();
byId("search").oninput = () => showConversations(current);
byId("forget-key").onclick = () => {
  setKey(null);
  checkServer();
};

await store.load();
store.changes.addEventListener("change", show);
store.changes.addEventListener("copy", showAddress);
openFromAddress();
await checkServer();
// A server that has just been started, or has just got its first model, is noticed without a reload.
setInterval(() => {
  const isWaiting = server.error ? server.error.code !== "invalid_api_key" : !server.models.length;
  if (isWaiting && !document.hidden) checkServer({ mayAsk: false, isQuiet: true });
}, RECHECK_MS);
