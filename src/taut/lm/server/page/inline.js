// Render the Markdown within a paragraph, in one pass, so that the time is linear in the text whatever it holds.

import { element } from "./dom.js";

const MOST_OPEN = 16; // This bounds both the search for an opening mark and the depth of the nodes.
const MOST_MARKS = 2_000; // The rest of a paragraph is plain. A browser is slow to fill one with more nodes.
const SCHEMES = ["http:", "https:", "mailto:"];
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|\$\$|<(?:https?|mailto):[^\s<>]+>|\bhttps?:\/\/(?=\w)/g;
const DESTINATION = /\(<?((?:[^\s()<>]|\([^\s()]*\))*)>?(?: +"[^"\n]{0,300}")?\)/y;
const ADDRESS = /(?:[^\s<>()[\]`"*，。、）]|\([^\s()]*\))+/y;
const FORMULA_ENDS = { "\\(": "\\)", "\\[": "\\]", $$: "$$" };

/** Make an element, and join the neighbouring strings among its parts. */
function wrap(tag, properties, parts) {
  const joined = [];
  for (const part of parts) {
    if (typeof part === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += part;
    else joined.push(part);
  }
  return element(tag, properties, joined);
}

/** Return a link, or null unless the address is absolute and has a safe scheme. */
function link(address, parts) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!SCHEMES.includes(url.protocol)) return null;
  return wrap("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, parts);
}

function matchAt(pattern, text, index) {
  pattern.lastIndex = index;
  return pattern.exec(text);
}

const isSpace = (letter) => !letter || /\s/.test(letter);
const isInWord = (letter) => /[\p{L}\p{N}]/u.test(letter ?? "");
const isOperand = (letter) => /[A-Za-z\d)(]/.test(letter ?? "");

class Reader {
  parts = [];
  open = []; // These marks may yet be closed. Each has its place among the parts.
  missing = new Set(); // These closing marks do not occur in the rest of the text.
  at = 0;

  constructor(text) {
    this.text = text;
    for (let found, count = 0; count < MOST_MARKS && (found = matchAt(MARK, text, this.at)); count++) {
      this.parts.push(text.slice(this.at, found.index));
      this.at = found.index + found[0].length;
      this.parts.push(this.read(found[0], found.index));
    }
    this.parts.push(text.slice(this.at));
  }

  /** Return what a mark stands for, and move past any text that belongs to it. */
  read(mark, start) {
    if (Object.hasOwn(FORMULA_ENDS, mark)) return this.formula(mark, start);
    if (mark[0] === "\\") return mark[1];
    if (mark[0] === "`") return this.code(mark);
    if (mark[0] === "<") return link(mark.slice(1, -1), [mark.slice(1, -1)]) ?? mark;
    if (mark[0] === "h") return this.address(mark, start);
    if (mark === "]") return this.closeLink();
    return mark.endsWith("[") ? this.keepOpen(mark) : this.emphasis(mark, start);
  }

  keepOpen(mark) {
    if (this.open.push({ mark, place: this.parts.length }) > MOST_OPEN) this.open.shift();
    return mark;
  }

  /** TeX is shown as it was written, since Markdown would eat its backslashes and underscores. */
  formula(mark, start) {
    const closing = FORMULA_ENDS[mark];
    const end = this.missing.has(closing) ? -1 : this.text.indexOf(closing, this.at);
    if (end < 0) {
      this.missing.add(closing);
      return mark;
    }
    this.at = end + closing.length;
    return element("span", { className: "formula" }, this.text.slice(start, this.at));
  }

  code(mark) {
    const runs = /`+/g;
    runs.lastIndex = this.at;
    for (let run; !this.missing.has(mark) && (run = runs.exec(this.text));) {
      if (run[0] !== mark) continue;
      const code = this.text.slice(this.at, run.index);
      this.at = runs.lastIndex;
      return element("code", {}, code.trim() && code[0] === " " && code.endsWith(" ") ? code.slice(1, -1) : code);
    }
    this.missing.add(mark);
    return mark;
  }

  address(mark, start) {
    let address = matchAt(ADDRESS, this.text, start)[0];
    while (".,:;!?'_~".includes(address.at(-1))) address = address.slice(0, -1);
    this.at = Math.max(this.at, start + address.length);
    return link(address, [address]) ?? this.text.slice(start, this.at);
  }

  closeLink() {
    const index = this.open.findLastIndex(({ mark }) => mark.endsWith("["));
    if (index < 0) return "]";
    const [{ mark, place }] = this.open.splice(index, 1);
    const destination = matchAt(DESTINATION, this.text, this.at);
    const made = destination && link(destination[1], []);
    if (!made) return "]";
    this.at += destination[0].length;
    this.open.length = index;
    const label = wrap("span", {}, this.parts.splice(place).slice(1));
    // A click on a link within the label would go somewhere other than this link's address.
    for (const inner of label.querySelectorAll("a")) inner.replaceWith(inner.textContent);
    // An image is only linked to. Fetching it would let a reply send the conversation to another host.
    made.append(mark === "![" ? "Image: " : "", label.textContent ? label : destination[1]);
    return made;
  }

  emphasis(mark, start) {
    const [before, after] = [this.text[start - 1], this.text[this.at]];
    if (mark[0] === "~" ? mark.length !== 2 : mark.length > 3) return mark;
    if (mark[0] === "_" && isInWord(before) && isInWord(after)) return mark;
    if (mark[0] === "*" && /[\dA-Za-z)]/.test(before ?? "") && (mark === "*" ? isOperand(after) : /\d/.test(after))) {
      return mark; // This is arithmetic, as in 2*x or x**2.
    }
    const opensOnly = /\p{P}/u.test(before) && isInWord(after) && !this.open.some((open) => open.mark === mark);
    while (mark && !isSpace(before) && !opensOnly) {
      const index = this.open.findLastIndex((open) => open.mark[0] === mark[0]);
      if (index < 0) break;
      const opening = this.open[index];
      const used = Math.min(2, mark.length, opening.mark.length);
      const node = wrap(mark[0] === "~" ? "del" : ["em", "strong"][used - 1], {}, this.parts.splice(opening.place + 1));
      [mark, opening.mark] = [mark.slice(used), opening.mark.slice(used)];
      this.parts[opening.place] = opening.mark;
      this.parts.push(node);
      this.open.length = opening.mark ? index + 1 : index;
    }
    return mark && !isSpace(after) && !(mark[0] === "_" && isInWord(before)) ? this.keepOpen(mark) : mark;
  }
}

export const renderInline = (tag, text, properties = {}) => wrap(tag, properties, new Reader(text).parts);
