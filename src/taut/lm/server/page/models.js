// List the server's models, and describe them.

import { listModels } from "./api.js";
import KL_MEANINGS from "./kl-meanings.js"; // The server writes this module, so that the words are the command line's.

/** `models` is null until the server has first answered. */
export const server = { models: null, error: null };

export async function refreshModels(options = {}) {
  try {
    Object.assign(server, { models: await listModels(options), error: null });
  } catch (error) {
    if (!options.signal?.aborted) server.error = error;
  }
}

/** Return one model for each column: the one that is named if the server has it, or else the likeliest other. */
export function resolveModels(names) {
  const models = server.models ?? [];
  const named = (name) => models.find((model) => model.id === name);
  const first = named(names[0]) ?? models.find((model) => model.taut?.loaded) ?? models[0];
  const others = models.filter((model) => model !== first);
  const sibling = others.find((model) => model.taut?.source && model.taut.source === first.taut?.source);
  return [first, names.length > 1 && (named(names[1]) ?? sibling ?? others[0])].filter(Boolean);
}

export function sizeInWords(bytes) {
  if (bytes >= 999.5e6) return `${(bytes / 1e9).toFixed(2)} GB`;
  return `${(bytes / 1e6).toFixed(bytes < 10e6 ? 1 : 0)} MB`;
}

export const klInFigures = (kl) => `KL ${Number(kl.toPrecision(2))}`;
export const klInWords = (kl) => KL_MEANINGS.find(({ most }) => most === null || kl <= most).words;

export function factsOf({ bytes, kl } = {}) {
  return [Number.isFinite(bytes) && sizeInWords(bytes), Number.isFinite(kl) && klInFigures(kl)].filter(Boolean);
}
