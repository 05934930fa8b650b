// Render a reply's Markdown as nodes. HTML in it stays text. The rules are looser than CommonMark's where models are.

import { copyButton } from "./clipboard.js";
import { element, setChildren } from "./dom.js";
import { highlight } from "./highlight.js";
import { renderInline } from "./inline.js";

const MOST_DEPTH = 10;
// The rest of a longer reply is plain text, which bounds the number of nodes.
const MOST_LETTERS = 100_000;
const MOST_LINES = 5_000;
const MOST_COLUMNS = 50;

const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^ {0,3}(#{1,6})(?: (.*)|$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const TASK = /^\[([ xX])\] /;
const FORMULA_ENDS = new Map([
  ["$$", "$$"],
  ["\\[", "\\]"],
]);

const isBlank = (line) => !line?.trim();
const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
const dedent = (line, most) => line.slice(most && line[0] === "\t" ? 1 : Math.min(most, /^ */.exec(line)[0].length));
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));

/** Return the index of the first line from `start` on that fails the test. */
function skip(lines, start, holds) {
  while (start < lines.length && holds(lines[start], start)) start++;
  return start;
}

function codeBlock(code, language) {
  const head = element("figcaption", {}, [element("span", {}, language), copyButton("Copy code", () => code)]);
  return element("figure", {}, [head, element("pre", {}, element("code", {}, highlight(code, language)))]);
}

// Each reader looks at the lines from `at` on. If they begin its kind of block, it returns where the block ends, and a
// function that builds it.

function fencedCode(lines, at) {
  const [, indent, fence, info] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && !line.replaceAll(fence[0], "").trim();
  const end = skip(lines, at + 1, (line) => indentOf(line) > indent.length + 3 || !closes(line));
  const code = () => lines.slice(at + 1, end).map((line) => dedent(line, indent.length));
  return { end: end + 1, build: () => codeBlock(code().join("\n"), info.trim().split(" ", 1)[0].slice(0, 30)) };
}

function indentedCode(lines, at, depth) {
  if (depth || indentOf(lines[at]) < 4) return null;
  const end = skip(lines, at, (line) => isBlank(line) || indentOf(line) >= 4);
  const code = () => lines.slice(at, end).map((line) => dedent(line, 4));
  return { end, build: () => codeBlock(code().join("\n").trimEnd(), "") };
}

function formula(lines, at) {
  const closing = FORMULA_ENDS.get(lines[at].trim());
  if (!closing) return null;
  const end = skip(lines, at + 1, (line) => !isBlank(line) && !line.includes(closing)) + 1;
  return { end, build: () => element("p", { className: "formula" }, lines.slice(at, end).join("\n")) };
}

function heading(lines, at) {
  const [, marks, text = ""] = HEADING.exec(lines[at]) ?? [];
  return (
    marks && { end: at + 1, build: () => renderInline(`h${marks.length}`, text.replace(/ #+$/, ""), { dir: "auto" }) }
  );
}

function rule(lines, at) {
  return isRule(lines[at]) && { end: at + 1, build: () => element("hr") };
}

function quote(lines, at, depth) {
  if (depth >= MOST_DEPTH || !QUOTE.test(lines[at])) return null;
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => element("blockquote", {}, buildBlocks(inner(), depth + 1)) };
}

function listItem([first, ...rest], depth) {
  const task = TASK.exec(first);
  const text = task ? `${task[1] === " " ? "☐" : "☑"} ${first.slice(task[0].length)}` : first;
  return element("li", {}, buildBlocks([text, ...rest], depth + 1));
}

function list(lines, at, depth) {
  const first = depth < MOST_DEPTH && ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  let [end, indent, width, isFenced] = [at, 0, 0, false];
  for (; end < lines.length; end++) {
    const line = lines[end];
    const isInside = items.length && (isFenced || isBlank(line) || indentOf(line) >= indent + 2);
    const item = !isInside && !isRule(line) && ITEM.exec(line);
    if (item && !item[2] === !first[2]) {
      [indent, width] = [indentOf(line), item[0].length];
      items.push([line.slice(width)]);
    } else if (isInside) {
      items.at(-1).push(dedent(line, width));
    } else {
      break;
    }
    if (FENCE.test(items.at(-1).at(-1))) isFenced = !isFenced; // Models often fail to indent an item's code.
  }
  const [tag, properties] = first[2] ? ["ol", { start: Number(first[2]) }] : ["ul", {}];
  const build = () =>
    element(
      tag,
      { ...properties, dir: "auto" },
      items.map((item) => listItem(item, depth)),
    );
  return { end, build };
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  const inner = cells.slice(cells[0] ? 0 : 1, cells.at(-1) ? undefined : -1);
  if (inner.length > MOST_COLUMNS) inner.push(inner.splice(MOST_COLUMNS - 1).join("|"));
  return inner.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cellsOf(lines[at + 1]);
  if (!rules.length || !rules.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const alignments = rules.map((cell) => (cell.endsWith(":") ? (cell[0] === ":" ? "center" : "right") : ""));
  const cell = (tag) => (text, column) => renderInline(tag, text, { className: alignments[column] ?? "" });
  const row = (tag) => (line) => element("tr", {}, cellsOf(line).map(cell(tag)));
  const head = () => element("thead", {}, row("th")(lines[at]));
  const body = () => element("tbody", {}, lines.slice(at + 2, end).map(row("td")));
  return { end, build: () => element("div", { className: "table" }, element("table", {}, [head(), body()])) };
}

const INTERRUPTING = [fencedCode, formula, heading, rule, quote, list, table];

function paragraph(lines, at, depth) {
  const isUnderline = (line) => /^(?:={3,}|-{3,})$/.test(line?.trim());
  const goesOn = (line, index) =>
    !isBlank(line) && !isUnderline(line) && !INTERRUPTING.some((read) => read(lines, index, depth));
  const end = skip(lines, at + 1, goesOn);
  const isHeading = end === at + 1 && isUnderline(lines[end]);
  const tag = isHeading ? (lines[end].includes("=") ? "h1" : "h2") : "p";
  const text = () => lines.slice(at, end).map((line) => line.trim());
  return { end: isHeading ? end + 1 : end, build: () => renderInline(tag, text().join("\n"), { dir: "auto" }) };
}

const READERS = [fencedCode, rule, list, indentedCode, formula, heading, quote, table, paragraph];

function* blocksOf(lines, depth) {
  for (let at = 0; (at = skip(lines, at, isBlank)) < lines.length;) {
    let block;
    READERS.find((read) => (block = read(lines, at, depth)));
    yield { start: at, ...block };
    at = block.end;
  }
}

const buildBlocks = (lines, depth) => Array.from(blocksOf(lines, depth), (block) => block.build());

/** This shows a text that may grow. It builds only the blocks that have changed. */
export class Markdown {
  node = element("div", { className: "markdown" });
  #text = "";
  #blocks = [];

  show(text, isPlain = false) {
    if (text === this.#text) return;
    this.#text = text;
    const lines = isPlain ? [] : text.slice(0, MOST_LETTERS).split("\n", MOST_LINES);
    const rest = text.slice(lines.join("\n").length);
    const clean = lines.map((line) => (line.endsWith("\r") ? line.slice(0, -1) : line));
    this.#blocks = Array.from(blocksOf(clean, 0), ({ start, end, build }, index) => {
      const source = clean.slice(start, end).join("\n");
      return source === this.#blocks[index]?.source ? this.#blocks[index] : { source, node: build() };
    });
    const nodes = this.#blocks.map((block) => block.node);
    setChildren(this.node, rest ? [...nodes, element("p", { dir: "auto" }, rest)] : nodes);
  }
}
