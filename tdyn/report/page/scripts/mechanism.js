// The mechanism or learned phrase that is open.
import { choose, follow, stepIndex } from "address";
import { showCircuit } from "circuit";
import { detailsOf, features, hasPart, part } from "data";
import { byId, chips, featureLink, make } from "dom";
import { contextLine } from "feature";
import { showFigure } from "figures";

const FEATURES_SHOWN = 6, CONTEXTS_SHOWN = 2;
let open = {};

// The picture's rows, and their names, open what they show.
export function linkRows(plot, { layout }) {
  const openRow = (row) => follow(`#mechanisms?mechanism=${layout.meta[row]}`);
  plot.removeAllListeners("plotly_click");
  plot.on("plotly_click", ({ points: [point] }) => point.data.yaxis === "y" && openRow(point.y));
  plot.onclick = ({ target }) => {
    const tick = target.closest(".yaxislayer-above .ytick");
    if (tick) openRow([...tick.parentElement.querySelectorAll(".ytick")].indexOf(tick));
  };
}

function featureEntry(feature, own) {
  const promotes = features.promotes[feature].slice(0, 3);
  const about = [featureLink(feature, `Feature ${feature}`), `. ${own.label ?? "No view describes it."}`];
  const promoted = promotes.length ? [" In the end it promotes", ...chips(promotes)] : [];
  return make("div", {}, ...about, ...promoted, ...own.contexts.slice(0, CONTEXTS_SHOWN).map(contextLine));
}

async function load(key) {
  if (!hasPart(`mechanism-${key}`)) return { key };
  const mechanism = await part(`mechanism-${key}`);
  const details = await detailsOf(mechanism.features.slice(0, FEATURES_SHOWN));
  return { key, mechanism, details, course: mechanism.circuit && await part(`figure-mechanism-${key}`) };
}

function fill({ key, mechanism, details, course }) {
  byId("mechanism").value = key;
  byId("mechanism-detail").hidden = !mechanism;
  byId("mechanism-name").textContent = mechanism ? `The ${mechanism.name}` : `There is no mechanism ${key}`;
  if (!mechanism) return;
  const facts = Object.entries(mechanism.facts).map(([name, fact]) => make("tr", {}, make("th", {}, name), make("td", {}, fact)));
  byId("mechanism-facts").replaceChildren(...facts);
  byId("mechanism-features").replaceChildren(...details.map((own, rank) => featureEntry(mechanism.features[rank], own)));
  byId("mechanism-all").href = `#features?among=${key}`;
  byId("circuit-pane").hidden = !course;
  if (course) showFigure(byId("mechanism-course"), course, `mechanism-${key}`);
}

export function buildMechanisms() {
  byId("mechanism")?.addEventListener("input", ({ target }) => choose("mechanisms", { mechanism: target.value, finding: "" }));
}

export async function showMechanism(chosen, isCurrent) {
  if (!byId("mechanism")) return;
  const key = chosen.mechanism ?? byId("mechanism").options[0].value;
  if (key !== open.key) {
    const loaded = await load(key);
    if (!isCurrent()) return;
    fill(open = loaded);
  }
  if (open.mechanism?.circuit) showCircuit(open.mechanism.circuit, stepIndex(chosen));
}
