// Making elements. The probe's text reaches the page only as text nodes.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const controlPicture = (character) => ({ "\n": "↵", "\t": "⇥" })[character] ?? String.fromCharCode(0x2400 + character.charCodeAt(0));
export const visible = (text) => text.replace(/[\0-\x1f]/g, controlPicture);
export const chips = (tokens) => tokens.map((token) => make("span", { className: "token" }, visible(token)));
export const note = (text) => make("span", { className: "note" }, text);
export const featureLink = (feature, text = feature) => make("a", { href: `#features?feature=${feature}` }, text);
export const rounded = (value, digits = 3) => Number(value.toPrecision(digits));
export const offer = (id, values) => byId(id).append(...values.map((value) => make("option", { value }, value)));
export const someOf = (names, most) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");

export function table(caption, headings, rows) {
  const line = (tag) => (row) => make("tr", {}, ...row.map((each) => make(tag, {}, ...[each].flat())));
  return rows.length ? make("table", {}, make("caption", {}, caption), line("th")(headings), ...rows.map(line("td"))) : "";
}

export function download(address, name) {
  make("a", { href: address, download: name.replace(/[^\p{L}\p{N}.]+/gu, "-") }).click();
}

// Tab stops at one of a group's buttons, and the arrow keys move among them. `across` is the length of a row.
export function moveByArrows(group, across = 1) {
  const buttons = () => [...group.querySelectorAll("button")];
  group.addEventListener("focusin", ({ target }) => stopAt(group, target));
  group.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    buttons()[buttons().indexOf(event.target) + move]?.focus();
  });
}

export function stopAt(group, chosen) {
  const buttons = [...group.querySelectorAll("button")];
  for (const button of buttons) button.tabIndex = button === (chosen ?? buttons[0]) ? 0 : -1;
}
