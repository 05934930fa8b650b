// Ask the models for a turn's replies, and fill them in as they arrive.

import { stream } from "./api.js";
import { addTurn, historyOf, newReply, SAMPLING } from "./conversation.js";
import { refreshModels, server } from "./models.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 2000;
const MOST_CONTINUED_TOKENS = 256; // A base model seldom stops by itself.
// A comparison leaves nothing to the models' own defaults, which may differ.
const COMPARED = { temperature: 0, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1 };
const EFFORTS = { on: "medium", off: "none" };

export const runs = new Map(); // A conversation has an entry while it is being answered.
export const phases = new WeakMap(); // So does a reply: "queued", "loading", "reading" or "writing".

function messagesOf(system, exchanges) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { prompt, content } of exchanges) {
    // Many templates refuse two messages in a row from the user, so one that got no answer joins the next.
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${prompt}`;
    else messages.push({ role: "user", content: prompt });
    if (content) messages.push({ role: "assistant", content });
  }
  return messages;
}

/** Start a chat completion. A model with no chat template continues the conversation's plain text instead. */
async function start(reply, settings, exchanges, signal) {
  const request = { model: reply.model, ...Object.fromEntries(SAMPLING.map((name) => [name, settings[name]])) };
  try {
    const chat = { messages: messagesOf(settings.system, exchanges), reasoning_effort: EFFORTS[settings.reasoning] };
    return await stream("v1/chat/completions", { ...request, ...chat }, signal);
  } catch (error) {
    if (error.code !== "no_chat_template") throw error;
  }
  reply.plain = true;
  const texts = [settings.system, ...exchanges.map(({ prompt, content = "" }) => prompt + content)];
  const text = { prompt: texts.filter(Boolean).join("\n"), max_tokens: settings.max_tokens ?? MOST_CONTINUED_TOKENS };
  return stream("v1/completions", { ...request, ...text }, signal);
}

async function fill(reply, settings, exchanges, signal, show) {
  const enter = (phase) => {
    phases.set(reply, phase);
    show();
  };
  try {
    signal.throwIfAborted();
    await refreshModels({ signal, mayAsk: false });
    enter(server.models.find((model) => model.id === reply.model)?.taut?.loaded === false ? "loading" : "reading");
    const { chunks, ignored } = await start(reply, settings, exchanges, signal);
    if (ignored.length) reply.ignored = ignored;
    enter("reading");
    let firstAt;
    for await (const { choices, timings } of chunks) {
      const [{ delta = {}, text, finish_reason: finish } = {}] = choices;
      firstAt ??= performance.now();
      if (delta.reasoning_content) reply.reasoning_ms = Math.round(performance.now() - firstAt);
      reply.reasoning += delta.reasoning_content ?? "";
      reply.content += delta.content ?? text ?? "";
      reply.finish ??= finish ?? null;
      if (timings) reply.timings = timings;
      enter("writing");
    }
  } catch (error) {
    const advice = error.code === "context_length_exceeded" ? " Edit your message, or start a new chat." : "";
    if (!reply.finish && !signal.aborted) reply.error = error.message + advice;
    reply.finish ??= signal.aborted ? "stopped" : "error";
  }
  phases.delete(reply);
  show();
}

/** Add a turn after `parent`, and resolve to it once it is answered. `show` is called whenever it changes. */
export async function answer(conversation, parent, prompt, models, show) {
  const compares = models.length > 1;
  const shared = compares && { ...COMPARED, seed: crypto.getRandomValues(new Uint16Array(1))[0] };
  const turn = { parent, prompt, settings: { ...shared, ...conversation.settings }, replies: models.map(newReply) };
  conversation.models = models.map((model) => model.id);
  addTurn(conversation, turn);
  for (const reply of turn.replies) phases.set(reply, "queued");

  // Replies that run at once slow each other. So those of a comparison run one by one, and beside no other.
  const earlier = [...runs.values()].filter((run) => compares || run.compares).map((run) => run.done);
  const stopper = new AbortController();
  const stopped = new Promise((resolve) => stopper.signal.addEventListener("abort", resolve));
  let saving = null;
  const changed = () => {
    show();
    saving ??= setTimeout(() => {
      saving = null;
      store.save(conversation);
    }, SAVE_EVERY_MS);
  };
  const fillAll = async () => {
    await Promise.race([Promise.all(earlier), stopped]);
    for (const [column, reply] of turn.replies.entries()) {
      await fill(reply, turn.settings, [...historyOf(conversation, turn, column), { prompt }], stopper.signal, changed);
    }
  };
  const run = { compares, stop: () => stopper.abort(), done: fillAll() };
  runs.set(conversation, run);
  store.beingWritten.add(conversation);
  store.save(conversation);
  await run.done;
  clearTimeout(saving);
  runs.delete(conversation);
  store.beingWritten.delete(conversation);
  store.save(conversation);
  return turn;
}
