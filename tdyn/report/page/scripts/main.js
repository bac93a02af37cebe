// Sets the page up, and draws it for whatever the address has chosen.
import { choose, current, stepIndex, watch } from "address";
import { buildChanges, showChanges } from "changes";
import { allSteps, part, steps, tasks } from "data";
import { byId } from "dom";
import { shade, showFigure } from "figures";
import { buildGrid, showGrid } from "grid";
import { buildList, showList } from "list";
import { buildMechanisms, linkRows, showMechanism } from "mechanism";

const all = (selector) => [...document.querySelectorAll(selector)];
let latestTurn = 0;

function showControls(chosen) {
  byId("step").value = stepIndex(chosen);
  byId("step").ariaValueText = byId("step-name").value = steps[stepIndex(chosen)];
  const task = tasks.includes(chosen.task) ? chosen.task : tasks[0];
  if (task) byId("task").value = task;
  for (const each of all("[data-task]")) each.hidden = each.dataset.task !== task;
  for (const each of all("[data-finding]")) each.hidden = each.dataset.finding !== chosen.finding;
  const span = [chosen.since, chosen.until].map((step) => allSteps.indexOf(Number(step)));
  for (const place of all("#timeline [data-figure]")) shade(place, span.includes(-1) ? null : span);
}

// The focus goes there too, so that the next Tab goes on from where the reader now is.
function arriveAt(section, chosen) {
  const place = all("section").find((each) => each.id === section) ?? byId("findings");
  const opened = section === "features" && chosen.feature && "#feature-name";
  const target = ["[data-finding]:not([hidden])", opened, "h1, h2"].map((each) => each && place.querySelector(each)).find(Boolean);
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

async function show(arrive) {
  const { section, chosen } = current(), turn = ++latestTurn, isCurrent = () => turn === latestTurn;
  delete document.body.dataset.ready;
  showControls(chosen);
  showGrid(chosen);
  await Promise.all([showMechanism, showChanges, showList].map((each) => each(chosen, isCurrent)));
  if (!isCurrent()) return;
  if (arrive) arriveAt(section, chosen);
  document.body.dataset.ready = "";
}

async function buildFigure(place) {
  const name = place.dataset.figure, task = name.startsWith("task-") && place.closest("[data-task]").dataset.task;
  showFigure(place, await part(`figure-${name}`), task ? `effects-${task}` : name, name === "mechanisms" ? linkRows : undefined);
}

// The bar wraps on a narrow screen, and nothing that is scrolled to may lie under it.
const bar = document.querySelector("nav");
const measureBar = () => document.documentElement.style.setProperty("--bar", `${bar.offsetHeight}px`);
measureBar();
new ResizeObserver(measureBar).observe(bar);

buildGrid();
buildList();
buildMechanisms();
buildChanges();
byId("step").oninput = ({ target }) => choose(null, { step: steps[target.value] }, { replace: true });
byId("task")?.addEventListener("input", ({ target }) => choose("use", { task: target.value, finding: "" }));
await Promise.all(all("[data-figure]").map(buildFigure));
await watch(show);
