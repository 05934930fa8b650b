// Keep the conversations in IndexedDB, one record for each, and follow what other tabs do to them.

import { newId, problemWith } from "./conversation.js";
import { counted } from "./dom.js";
import { dismiss, notify } from "./notices.js";

const TABLE = "conversations";

export const conversations = new Map();
export const changes = new EventTarget();
export const beingWritten = new Set(); // Another tab's version must not replace one of these while its reply runs.
export const unsaved = new Set();

const removed = new WeakSet();
const otherTabs = new BroadcastChannel("taut");
const changed = () => changes.dispatchEvent(new Event("change"));
let queue = Promise.resolve();
let database;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("taut", 1);
  request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "id" });
  const opened = await resultOf(request);
  opened.onclose = () => (database = null); // The user has cleared the site's data.
  return opened;
}

/** Run `work` in one transaction, and return its result once that is committed. */
async function transact(mode, work) {
  database ??= await open();
  const transaction = database.transaction(TABLE, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  return (await Promise.all([work(transaction.objectStore(TABLE)), committed]))[0];
}

/** Do one thing after another, so that each sees the revision that the last one left. */
function inOrder(work) {
  queue = queue.then(work).catch(report).then(changed);
  return queue;
}

function report(error) {
  const text =
    error?.name === "QuotaExceededError"
      ? "This browser's storage is full, so the conversation was not saved. Export it, or delete others to make room."
      : `This browser does not let the page save conversations (${error?.message}). Export any that you want to keep.`;
  notify("storage", text, { isError: true });
}

export function load() {
  return inOrder(async () => {
    const records = await transact("readonly", (table) => resultOf(table.getAll()));
    for (const record of records) if (!problemWith(record)) conversations.set(record.id, record);
    const problems = records.map(problemWith).filter(Boolean);
    if (problems.length) {
      const count = counted(problems.length, "stored conversation");
      notify("unreadable", `${count} cannot be shown, and will be left as found. The first ${problems[0]}.`);
    }
  });
}

/** Write a conversation. If another tab has changed it meanwhile, both are kept, and this one becomes a copy. */
async function write(conversation) {
  const { theirs, head } = await transact("readwrite", async (table) => {
    const stored = await resultOf(table.get(conversation.id));
    const theirs = stored && stored.revision !== conversation.revision ? stored : null;
    const copy = theirs && { id: newId(), title: `${conversation.title} (copy)` };
    const head = { revision: conversation.revision + 1, ...copy };
    table.put({ ...conversation, ...head });
    return { theirs, head };
  });
  if (theirs) {
    if (problemWith(theirs)) conversations.delete(theirs.id);
    else conversations.set(theirs.id, theirs);
    notify("copied", "Another tab changed this conversation at the same time, so this one goes on as a copy.");
  }
  Object.assign(conversation, head);
  if (!removed.has(conversation)) conversations.set(conversation.id, conversation);
  if (theirs) changes.dispatchEvent(new Event("copy"));
  otherTabs.postMessage(conversation.id);
}

export function save(conversation) {
  if (removed.has(conversation) || !conversation.turns.length) return queue;
  conversations.set(conversation.id, conversation);
  unsaved.add(conversation);
  return inOrder(async () => {
    await write(conversation);
    unsaved.delete(conversation);
    if (!unsaved.size) dismiss("storage");
  });
}

export async function remove(conversation) {
  removed.add(conversation);
  unsaved.delete(conversation);
  conversations.delete(conversation.id);
  changed();
  await inOrder(async () => {
    await transact("readwrite", (table) => table.delete(conversation.id));
    otherTabs.postMessage(conversation.id);
    if (!unsaved.size) dismiss("storage");
  });
  for (const waiting of [...unsaved]) save(waiting); // There may be room for it now.
}

export function restore(conversation) {
  removed.delete(conversation);
  return save(conversation);
}

otherTabs.onmessage = ({ data: id }) =>
  inOrder(async () => {
    const record = await transact("readonly", (table) => resultOf(table.get(id)));
    const own = conversations.get(id);
    if (beingWritten.has(own) || unsaved.has(own)) return;
    if (problemWith(record)) conversations.delete(id);
    else conversations.set(id, record);
  });
