// List the conversations, and search, rename, export and delete them.

import { byId, element, iconButton, setChildren, setText } from "./dom.js";
import { notify } from "./notices.js";
import { inBrowser } from "./preferences.js";
import { runs } from "./replying.js";
import * as store from "./store.js";
import { exportJson, exportMarkdown, importFile } from "./transfer.js";

const AGES = [
  [0, "Today"],
  [1, "Yesterday"],
  [7, "Last 7 days"],
  [30, "Last 30 days"],
  [Infinity, "Older"],
];
const narrow = matchMedia("(max-width: 800px)");
const headings = new Map(AGES.map(([, name]) => [name, element("h2", {}, name)]));
const rows = new Map();

export const isSidebarOpen = () => !byId("sidebar").hidden;
export const coversPage = () => narrow.matches && isSidebarOpen();

export function setSidebarOpen(isOpen) {
  byId("sidebar").hidden = !isOpen;
  byId("open-sidebar").hidden = isOpen && !narrow.matches;
  byId("main").inert = coversPage();
  byId("shade").hidden = !coversPage();
  if (!narrow.matches) inBrowser.set("hides-sidebar", !isOpen);
}

export function closeSidebar() {
  setSidebarOpen(false);
  byId("open-sidebar").focus();
}

/** On a narrow screen, get out of the way of the conversation. */
export function uncoverPage() {
  if (coversPage()) setSidebarOpen(false);
}

function remove(conversation) {
  runs.get(conversation)?.stop();
  store.remove(conversation);
  uncoverPage();
  const action = { label: "Undo", run: () => store.restore(conversation) };
  notify("deleted", `Deleted “${conversation.title}”`, { action });
  byId("notices").lastChild.querySelector("button").focus();
}

function manage(id) {
  const dialog = byId("conversation-dialog");
  const form = dialog.querySelector("form");
  // Another tab may replace or delete the conversation while the dialog is open.
  const withLatest = (act) => () => {
    dialog.close();
    if (store.conversations.has(id)) act(store.conversations.get(id));
  };
  form.elements.name.value = store.conversations.get(id).title;
  form.onsubmit = withLatest((found) => store.save(Object.assign(found, { title: form.elements.name.value.trim() })));
  byId("export-markdown").onclick = withLatest(exportMarkdown);
  byId("export-json").onclick = withLatest((found) => exportJson(found.title, [found]));
  byId("delete").onclick = withLatest(remove);
  dialog.showModal();
  form.elements.name.select();
}

function rowOf(conversation, current) {
  const { id, title } = conversation;
  if (!rows.has(id)) {
    const link = element("a", { href: `#${id}`, dir: "auto", onclick: uncoverPage });
    rows.set(
      id,
      element("div", { className: "row" }, [link, iconButton("more", "Rename, export or delete", () => manage(id))]),
    );
  }
  const [link, more] = rows.get(id).children;
  setText(link, title || "Untitled");
  link.ariaCurrent = conversation === current ? "page" : null;
  link.classList.toggle("progress", runs.has(conversation));
  more.ariaLabel = `Rename, export or delete ${title}`;
  return rows.get(id);
}

function mentions({ title, turns }, query) {
  const has = (text) => text.toLowerCase().includes(query);
  return has(title) || turns.some(({ prompt, replies }) => has(prompt) || replies.some((reply) => has(reply.content)));
}

export function showConversations(current) {
  const query = byId("search").value.trim().toLowerCase();
  const found = [...store.conversations.values()].filter((conversation) => mentions(conversation, query));
  const midnight = new Date().setHours(0, 0, 0, 0);
  const nodes = new Set();
  for (const conversation of found.sort((a, b) => b.updated - a.updated)) {
    const [, age] = AGES.find(([days]) => conversation.updated >= midnight - days * 86_400_000);
    nodes.add(headings.get(age)).add(rowOf(conversation, current));
  }
  setChildren(byId("conversations"), [...nodes]);
  const why = query ? "No conversation has those words." : "Your conversations are kept in this browser.";
  setText(byId("no-conversations"), found.length ? "" : why);
  byId("export-all").disabled = !store.conversations.size;
}

byId("open-sidebar").onclick = () => {
  setSidebarOpen(true);
  byId("close-sidebar").focus();
};
byId("close-sidebar").onclick = byId("shade").onclick = closeSidebar;
byId("export-all").onclick = () => exportJson("taut conversations", [...store.conversations.values()]);
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = async ({ target }) => {
  if (target.files.length) await importFile(target.files[0]);
  target.value = "";
  uncoverPage();
};
narrow.onchange = () => setSidebarOpen(!narrow.matches && !inBrowser.get("hides-sidebar"));
narrow.onchange();
