// Call the server that this page came from, and put its failures in words.

import { askForKey, currentKey } from "./api-key.js";

const ROOT = new URL("..", import.meta.url); // Behind a proxy, this may be a sub-path.
const CUT_OFF = "The connection broke before the reply was complete. Check that taut serve is still running.";

export class ServerError extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

async function refusalOf(response) {
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") return new ServerError(error.message, error.code);
  const status = `${response.status} ${response.statusText}`.trim();
  return new ServerError(`The server answered with the status ${status}. Check taut serve, and any proxy before it.`);
}

async function call(path, { body, signal, mayAsk = true }) {
  for (;;) {
    const key = currentKey();
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(body && { "Content-Type": "application/json" }),
    };
    const options = { method: body ? "POST" : "GET", headers, body, signal, cache: "no-store" };
    const response = await fetch(new URL(path, ROOT), options).catch(() => {
      throw new ServerError("The server cannot be reached. Check that taut serve is running.");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await refusalOf(response);
    if (key === currentKey() && !(mayAsk && (await askForKey()))) {
      throw new ServerError("This server needs an API key. Try again to enter it.", "invalid_api_key");
    }
  }
}

export async function listModels(options) {
  const listed = await (await call("v1/models", options)).json().catch(() => null);
  if (!Array.isArray(listed?.data)) throw new ServerError("The server's list of models is not valid. Check any proxy.");
  return listed.data;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(CUT_OFF);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}

/** Start a reply. Return its chunks, and the names of the request's fields that the server says have no effect. */
export async function stream(path, request, signal) {
  const text = (_, value) => (typeof value === "string" ? value.replace(/\p{Surrogate}/gu, "\uFFFD") : value);
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }, text);
  const response = await call(path, { body, signal });
  return { chunks: chunksOf(response), ignored: response.headers.get("Taut-Ignored")?.split(", ") ?? [] };
}
