// Find where two replies first differ, mark that word in each, and say so.

import { counted, element } from "./dom.js";

const words = new Intl.Segmenter(undefined, { granularity: "word" });

/** Return the text nodes of a rendered reply, and their text, in which a line break ends each block. */
function textOf(root) {
  const [walker, pieces] = [document.createTreeWalker(root, NodeFilter.SHOW_TEXT), []];
  let [text, lastBlock] = ["", null];
  while (walker.nextNode()) {
    const block = walker.currentNode.parentElement.closest("p, pre, td, th, h1, h2, h3, h4, h5, h6");
    if (!block) continue;
    if (lastBlock && block !== lastBlock) text += "\n";
    pieces.push({ node: walker.currentNode, start: text.length });
    [text, lastBlock] = [text + walker.currentNode.data, block];
  }
  return { text, pieces };
}

/** Mark the first word or sign from `start` on, if there is one. */
function markWord({ text, pieces }, start) {
  const skipped = text.slice(start).search(/\S/);
  if (skipped < 0) return;
  const { index, segment } = words.segment(text).containing(start + skipped);
  const { node, start: offset } = pieces.findLast((piece) => piece.start <= index);
  const range = new Range();
  range.setStart(node, Math.min(node.length, index - offset));
  range.setEnd(node, Math.min(node.length, index - offset + segment.length));
  range.surroundContents(element("mark", { title: "The first difference" }));
}

/** Mark the first difference. Return how many words come before it, or null if the texts look the same. */
function markDifference(roots) {
  const sides = roots.map(textOf);
  const [left, right] = sides.map((side) => side.text);
  if (left === right) return null;
  let same = 0;
  while (left[same] === right[same]) same++;
  const start = Math.min(...[left, right].map((text) => words.segment(text).containing(same)?.index ?? same));
  for (const side of sides) markWord(side, start);
  let count = 0;
  for (const { isWordLike } of words.segment(left.slice(0, start))) count += isWordLike;
  return count;
}

/** Compare the views of two replies that have ended. */
export function describeDifference(views) {
  const [left, right] = views.map((view) => view.reply);
  const sentences = [];
  for (const [part, subject] of [
    ["reasoning", "Their reasoning differs"],
    ["content", "The answers differ"],
  ]) {
    const [short, long] = [left, right].sort((a, b) => a[part].length - b[part].length);
    if (short[part] === long[part] || (short.finish !== "stop" && long[part].startsWith(short[part]))) continue;
    const count = markDifference(views.map((view) => view[part].node));
    const place =
      count === null ? "only in formatting" : count ? `after ${counted(count, "word")}` : "from the first word";
    sentences.push(`${subject} ${place}.`);
  }
  if (sentences.length) return sentences.join(" ");
  const isWhole = left.finish === "stop" && right.finish === "stop";
  return isWhole ? "The answers are identical." : "The answers are the same as far as both go.";
}
