// Colour the comments, strings, numbers and keywords of code. One loose grammar serves a whole family of languages.

import { element } from "./dom.js";

const MOST_LETTERS = 30_000;
const KEYWORDS = new Set(
  `and as assert async await begin break case catch class const continue def default defer del delete do done elif else
  end enum esac except export extends false False fi finally fn for from func function if impl implements import in
  include interface is lambda let local loop match mut namespace new nil None not null nullptr or package pass private
  protected pub public raise return self static struct switch template then this throw trait true True try typedef
  typeof undefined use using var void while with yield bool char double float int long auto`.split(/\s+/),
);
const SQL_KEYWORDS = new Set(
  `select from where group by order having limit join left right inner outer on as and or not null in is insert into
  values update set delete create table drop alter primary key distinct union with case when then else
  end`.split(/\s+/),
);

// Each of these also matches when it is never closed, so that none is tried twice on the same text.
const quoted = (mark) => String.raw`${mark}(?:\\.|[^${mark}\\\n])*${mark}?`;
const between = (opening, closing) => `${opening}[^]*?(?:${closing}|$)`;
const STRINGS = `${quoted('"')}|${quoted("'")}`;
const C_COMMENTS = `//.*|${between("/\\*", "\\*/")}`;

function family(names, comment, string, isKeyword = (word) => KEYWORDS.has(word)) {
  const pattern = new RegExp(String.raw`(${comment})|(${string})|(\d[\w.]*)|[A-Za-z_]\w*`, "g");
  return names.split(" ").map((name) => [name, { pattern, isKeyword }]);
}

const LANGUAGES = new Map([
  ...family(
    "python py toml r ruby rb julia perl",
    "#.*",
    `${between('"""', '"""')}|${between("'''", "'''")}|${STRINGS}`,
  ),
  ...family("bash sh shell zsh powershell dockerfile makefile cmake yaml yml", "\\B#.*", STRINGS),
  ...family("javascript js jsx typescript ts tsx go", C_COMMENTS, `${STRINGS}|${between("`", "`")}`),
  ...family("c cpp c++ cuda java kotlin swift csharp cs c# php scala dart zig json jsonc", C_COMMENTS, STRINGS),
  ...family("rust rs", C_COMMENTS, `${quoted('"')}|'\\\\?.'`),
  ...family("css", between("/\\*", "\\*/"), STRINGS, () => false),
  ...family("html xml svg", between("<!--", "-->"), quoted('"'), (_, before) => before === "<" || before === "/"),
  ...family("sql", "--.*", STRINGS, (word) => SQL_KEYWORDS.has(word.toLowerCase())),
]);

/** Return the code as strings and coloured nodes. */
export function highlight(code, name) {
  const language = LANGUAGES.get(name.toLowerCase());
  if (!language || code.length > MOST_LETTERS) return [code];
  const parts = [];
  let at = 0;
  for (const found of code.matchAll(language.pattern)) {
    const [text, comment, string, number] = found;
    const isKeyword = language.isKeyword(text, code[found.index - 1]);
    const kind = comment ? "comment" : string ? "string" : number ? "number" : isKeyword && "keyword";
    if (!kind) continue;
    parts.push(code.slice(at, found.index), element("span", { className: kind }, text));
    at = found.index + text.length;
  }
  return [...parts, code.slice(at)];
}
