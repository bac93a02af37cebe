// The list of features, its filters, and saving it.
import { FILTERS, choose } from "address";
import { everyFeature, features, grid, heldBy, series, steps } from "data";
import { byId, chips, download, make, moveByArrows, note, offer, stopAt } from "dom";
import { showFeature, summaryOf } from "feature";
import { select } from "search";

const PAGE = 100;
const CONTROLS = FILTERS.filter(byId);
const HINT = " The search looks at each feature's usual tokens, the words highlighted in its contexts, and what it promotes.";
let selection, selected;

function listMore() {
  const list = byId("list"), start = list.children.length;
  for (const feature of selection.listed.slice(start, start + PAGE)) {
    const label = [make("b", {}, feature), ...chips(features.tokens[feature]), note(summaryOf(feature).join(" · "))];
    list.append(make("li", {}, make("button", { value: feature, tabIndex: -1, onclick: () => open(feature) }, ...label)));
  }
  byId("more").hidden = list.children.length >= selection.listed.length;
  return list.children[start]?.firstChild;
}

async function open(feature) {
  await choose("features", { feature });
  const { top } = byId("feature").getBoundingClientRect();
  if (top < byId("slider").getBoundingClientRect().bottom || top > innerHeight / 2) byId("feature").scrollIntoView();
}

function describe({ listed, events, where }, chosen) {
  const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
  const text = counted(listed.length, "feature") + (events ? ` with ${counted(events.length, `${chosen.event} event`)}` : "");
  return `${text}${where}.${chosen.search && !listed.length ? HINT : ""}`;
}

// A row is an event if the list is of events, and otherwise a feature with the components that hold it at the step.
async function savedRows() {
  const { listed, events, at, component } = selection;
  if (events) return events;
  const holders = everyFeature.map(() => []);
  for (const index of component < 0 ? grid.components.keys() : [component]) {
    for (const feature of await heldBy(index, at)) holders[feature].push(index);
  }
  return listed.map((feature) => ({ feature, step: steps[at], components: holders[feature] }));
}

async function saveList() {
  // A spreadsheet would run a cell that starts like a formula.
  const cell = (value) => `"${String(value).replace(/^\s*[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  const names = Object.keys(features);
  const text = (value) => (Array.isArray(value) ? JSON.stringify(value) : value);
  const rows = (await savedRows()).map(({ feature, step, components }) =>
    [feature, step, components.map((each) => grid.components[each]), ...names.map((name) => features[name][feature])]);
  const lines = [["feature", "step", "components", ...names], ...rows].map((row) => row.map(text).map(cell).join(","));
  download(URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n")], { type: "text/csv" })), `${series}-features.csv`);
}

export function buildList() {
  const distinct = (values) => [...new Set(values.flat())].filter(Boolean).sort();
  offer("component", grid.components);
  offer("domain", distinct(features.domain));
  offer("event", distinct(features.events));
  offer("verdict", distinct(features.verdict));
  for (const id of CONTROLS) {
    byId(id).oninput = ({ target }) => choose("features", { [id]: target.value, feature: "" }, { replace: id === "search" });
  }
  byId("clear").onclick = () => choose("features", Object.fromEntries(FILTERS.map((key) => [key, ""])));
  byId("more").onclick = () => listMore().focus();
  byId("export").onclick = saveList;
  moveByArrows(byId("list"));
}

export async function showList(chosen, isCurrent) {
  for (const id of CONTROLS) if (byId(id).value !== (chosen[id] ?? "")) byId(id).value = chosen[id] ?? "";
  const asked = JSON.stringify([...FILTERS, "step"].map((key) => chosen[key]));
  if (asked !== selected) {
    const found = await select(chosen);
    if (!isCurrent()) return;
    [selection, selected] = [found, asked];
    byId("count").textContent = describe(selection, chosen);
    byId("list").replaceChildren();
    listMore();
  }
  const feature = chosen.feature ?? selection.listed[0]?.toString(), buttons = [...byId("list").querySelectorAll("button")];
  for (const button of buttons) button.ariaPressed = button.value === feature;
  stopAt(byId("list"), buttons.find((button) => button.value === feature));
  await showFeature(feature, isCurrent);
}
