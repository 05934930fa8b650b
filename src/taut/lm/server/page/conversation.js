// Define a conversation as it is stored and exported. docs/chat-page.md describes the format.
//
// The turns form a tree, since an edit or a retry adds a version of a turn and keeps the old one. Each turn names its
// parent by index, and `leaf` is the last turn on show. A turn has one reply for each column.

export const VERSION = 1;
export const SAMPLING = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed"];
const MOST_TITLE_LETTERS = 80;

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join("");

export function newConversation(models, settings) {
  const head = { version: VERSION, id: newId(), revision: 0, title: "", updated: Date.now() };
  return { ...head, models, settings, turns: [], leaf: null };
}

export function newReply({ id, taut }) {
  return { model: id, bytes: taut?.bytes ?? null, kl: taut?.kl ?? null, content: "", reasoning: "", finish: null };
}

/** Return the indices of the turns that lead to `leaf`, in order. */
export function pathTo(conversation, leaf = conversation.leaf) {
  const path = [];
  for (let index = leaf; index !== null; index = conversation.turns[index].parent) path.push(index);
  return path.reverse();
}

export const turnsTo = (conversation, leaf) => pathTo(conversation, leaf).map((index) => conversation.turns[index]);

export function childrenOf(conversation, parent) {
  return [...conversation.turns.keys()].filter((index) => conversation.turns[index].parent === parent);
}

/** Show this version of a turn, with the newest turns that follow it. */
export function chooseVersion(conversation, index) {
  for (let next = index; next !== undefined; next = childrenOf(conversation, next).at(-1)) conversation.leaf = next;
}

function titleOf(prompt) {
  const letters = [...prompt.trim().slice(0, 500).replace(/\s+/g, " ")];
  const start = letters.slice(0, MOST_TITLE_LETTERS).join("");
  return letters.length > MOST_TITLE_LETTERS ? `${start.replace(/ \S{0,15}$/, "")}…` : start;
}

/** Add a turn and show it. It takes the place of a last attempt at the same prompt that gave nothing. */
export function addTurn(conversation, turn) {
  const { turns, leaf } = conversation;
  const last = turns[leaf];
  const isRepeat = last?.parent === turn.parent && last.prompt === turn.prompt;
  if (isRepeat && last.replies.every((reply) => !reply.content && !reply.reasoning)) turns[leaf] = turn;
  else conversation.leaf = turns.push(turn) - 1;
  conversation.title ||= titleOf(turn.prompt);
  conversation.updated = Date.now();
}

/** Return the prompts and replies that one column has seen before a turn. Failed turns are left out. */
export function historyOf(conversation, turn, column) {
  return turnsTo(conversation, turn.parent)
    .map(({ prompt, replies }) => ({ prompt, reply: replies[column] ?? replies[0] }))
    .filter(({ reply }) => reply.content || reply.finish !== "error")
    .map(({ prompt, reply }) => ({ prompt, content: reply.content }));
}

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null;
const optional = (test, value) => value === undefined || value === null || test(value);
const isListOf = (test, value) => Array.isArray(value) && value.every(test);
const isIndexBelow = (end, value) => Number.isInteger(value) && value >= 0 && value < end;

export const isSettings = (settings) =>
  isObject(settings) &&
  [settings.system, settings.reasoning].every((value) => optional(isText, value)) &&
  SAMPLING.every((name) => optional(Number.isFinite, settings[name]));

const isReply = (reply) =>
  isObject(reply) &&
  [reply.model, reply.content, reply.reasoning].every(isText) &&
  [reply.finish, reply.error].every((value) => optional(isText, value)) &&
  [reply.bytes, reply.kl, reply.reasoning_ms].every((value) => optional(Number.isFinite, value)) &&
  optional((names) => isListOf(isText, names), reply.ignored) &&
  optional((timings) => Object.values(timings).every((value) => optional(Number.isFinite, value)), reply.timings);

const isTurn = (turn, index) =>
  isObject(turn) &&
  (turn.parent === null || isIndexBelow(index, turn.parent)) &&
  isText(turn.prompt) &&
  isSettings(turn.settings) &&
  isListOf(isReply, turn.replies) &&
  [1, 2].includes(turn.replies.length);

/** Say why a stored or imported conversation cannot be read, or return null if it can. */
export function problemWith(found) {
  if (found?.version > VERSION) {
    return `has the format version ${found.version}, and this page reads version ${VERSION}. Upgrade taut`;
  }
  const isSound =
    found?.version === VERSION &&
    isText(found.id) &&
    /^[\w-]+$/.test(found.id) &&
    isText(found.title) &&
    [found.revision, found.updated].every(Number.isFinite) &&
    isListOf(isText, found.models) &&
    isSettings(found.settings) &&
    isListOf(isTurn, found.turns) &&
    isIndexBelow(found.turns.length, found.leaf);
  return isSound ? null : "is damaged";
}
