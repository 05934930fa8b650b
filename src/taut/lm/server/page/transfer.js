// Export conversations to files, and import them.

import { newId, problemWith, turnsTo } from "./conversation.js";
import { counted, element } from "./dom.js";
import { notify } from "./notices.js";
import * as store from "./store.js";

const FORMAT = "taut-conversations";

function download(title, suffix, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  const name =
    title
      .replace(/[^\p{L}\p{N}]+/gu, " ")
      .trim()
      .slice(0, 60)
      .replaceAll(" ", "-") || "conversation";
  element("a", { href, download: name + suffix }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function exportJson(title, conversations) {
  download(title, ".json", "application/json", `${JSON.stringify({ format: FORMAT, conversations }, null, 1)}\n`);
}

export function exportMarkdown(conversation) {
  const quoted = (text) => text && text.replace(/^/gm, "> ");
  const ofReply = (reply) => [`## ${reply.model}`, quoted(reply.reasoning), reply.content];
  const ofTurn = (turn) => ["## You", turn.prompt, ...turn.replies.flatMap(ofReply)];
  const { title, settings } = conversation;
  const system = settings.system ? ["## System prompt", settings.system] : [];
  const parts = [`# ${title}`, ...system, ...turnsTo(conversation).flatMap(ofTurn)];
  download(title, ".md", "text/markdown", `${parts.filter(Boolean).join("\n\n")}\n`);
}

async function read(file) {
  let found;
  try {
    found = JSON.parse(await file.text());
  } catch {
    throw new Error("It is not JSON. Choose a file that this page exported as JSON.");
  }
  if (found?.format !== FORMAT || !Array.isArray(found.conversations)) {
    throw new Error("It holds no taut conversations. Choose a file that this page exported as JSON.");
  }
  const bad = found.conversations.findIndex(problemWith);
  if (bad >= 0) throw new Error(`Its conversation ${bad + 1} ${problemWith(found.conversations[bad])}.`);
  return found.conversations;
}

/** Add a file's conversations. None replaces one that is here: it is skipped if it is the same, or else added. */
export async function importFile(file) {
  let found;
  try {
    found = await read(file);
  } catch (error) {
    notify("import", `Nothing was imported from ${file.name}. ${error.message}`, { isError: true });
    return;
  }
  const isHere = ({ id, turns }) => JSON.stringify(store.conversations.get(id)?.turns) === JSON.stringify(turns);
  const added = found.filter((conversation) => !isHere(conversation));
  await Promise.all(
    added.map((each) => store.save(store.conversations.has(each.id) ? { ...each, id: newId() } : each)),
  );
  const skipped = added.length < found.length ? `, and skipped ${found.length - added.length} already here` : "";
  notify("import", `Imported ${counted(added.length, "conversation")}${skipped}.`);
}
