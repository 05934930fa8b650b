// Build the page from nodes. No string is ever parsed as markup, and the Content-Security-Policy forbids that too.

export const byId = (id) => document.getElementById(id);

/** Make an element. A property with a hyphen in its name is an attribute, and a child that is a string is text. */
export function element(tag, properties = {}, children = []) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) node.setAttribute(name, value);
    else node[name] = value;
  }
  for (const child of [children].flat()) if (child) node.append(child);
  return node;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("aria-hidden", "true");
  use.setAttribute("href", `#icon-${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  return element(
    "button",
    { type: "button", className: "icon", title: label, "aria-label": label, onclick },
    icon(name),
  );
}

/** Set a node's text, and hide the node if there is none. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

/** Give a node these children. Those that it has already stay in place, with their focus and selection. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Whether a key belongs to an input method. Safari ends a composition before the key, and leaves only the code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Fit a text area's height to its text. */
export function fitHeight(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
}

export const hasTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Make a text area submit its form on Enter. A phone has no Shift+Enter, so there Enter starts a new line. */
export function submitOnEnter(area) {
  area.addEventListener("input", () => fitHeight(area));
  area.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (hasTouchScreen() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
