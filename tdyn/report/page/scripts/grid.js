// The grid of layers and heads at the slider's checkpoint.
import { choose, follow, stepIndex } from "address";
import { grid } from "data";
import { byId, make, moveByArrows, offer, stopAt } from "dom";

const measures = Object.keys(grid.measures);
const cells = grid.components.map((name) => make("button", { title: name, onclick: () => listFeaturesOf(name) }));

// The list must have what the cell counts.
function listFeaturesOf(component) {
  const event = byId("measure").value === "Births" ? "birth" : "";
  return follow(`#features?${new URLSearchParams({ component, event })}`);
}

export function buildGrid() {
  const places = grid.components.map((name) => name.split("."));
  const [layers, columns] = [0, 1].map((part) => [...new Set(places.map((place) => place[part]))]);
  const cell = (name) => make("td", {}, cells[grid.components.indexOf(name)] ?? "");
  byId("grid").append(
    make("tr", {}, ...["", ...columns].map((column) => make("th", {}, column))),
    ...layers.map((layer) => make("tr", {}, make("th", {}, layer), ...columns.map((each) => cell(`${layer}.${each}`)))),
  );
  moveByArrows(byId("grid"), columns.length);
  stopAt(byId("grid"));
  offer("measure", measures);
  byId("measure").oninput = ({ target }) => choose("model", { measure: target.value });
}

export function showGrid(chosen) {
  byId("measure").value = measures.includes(chosen.measure) ? chosen.measure : measures[0];
  const measure = grid.measures[byId("measure").value];
  const most = measure.flat().reduce((a, b) => Math.max(a, b), 1e-9);
  const digits = measure.flat().every((value) => Number.isInteger(value ?? 0)) ? 0 : 2;
  measure[stepIndex(chosen)].forEach((value, index) => {
    const share = Math.max(value, 0) / most;
    cells[index].textContent = value === null ? "–" : Number(value.toFixed(digits)).toFixed(digits);
    cells[index].style.cssText = `background: hsl(203 75% ${96 - 66 * share}%); color: ${share > 0.6 ? "white" : "inherit"}`;
    cells[index].ariaPressed = grid.components[index] === chosen.component;
  });
}
