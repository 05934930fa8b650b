import { element, icon, iconButton } from "./dom.js";
import { announce, notify } from "./notices.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine, a browser offers only the older command, which copies the selection.
  const focused = document.activeElement;
  const area = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(area);
  area.select();
  const isCopied = document.execCommand("copy");
  area.remove();
  focused?.focus();
  if (!isCopied) throw new Error("The command was refused.");
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    try {
      await copy(getText());
    } catch {
      notify("copy", "The browser did not allow copying. Select the text and copy it yourself.", { isError: true });
      return;
    }
    announce("Copied.");
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}
