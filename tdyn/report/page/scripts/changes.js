// The features that change most between two chosen checkpoints.
import { choose } from "address";
import { once, part } from "data";
import { byId, chips, featureLink, rounded, someOf, table } from "dom";

const HEADINGS = ["Feature", "Change", "Fires where", "Components", "Strength", "Promotes before", "Promotes after"];
const allChanges = once(() => part("changes"));
let shownPair;

const row = (change) => [
  featureLink(change.feature), rounded(change.change), change.label, someOf(change.components, 3),
  `${rounded(change.strength_before, 2)} → ${rounded(change.strength_after, 2)}`,
  chips(change.promotes_before.slice(0, 3)), chips(change.promotes_after.slice(0, 3)),
];

export function buildChanges() {
  for (const id of ["before", "after"]) {
    byId(id)?.addEventListener("input", ({ target }) => choose("changes", { [id]: target.value, finding: "" }));
  }
}

export async function showChanges(chosen, isCurrent) {
  if (!byId("before")) return;
  const offered = [...byId("before").options].map((option) => option.value);
  const [before, after] = [chosen.before ?? offered[0], chosen.after ?? offered.at(-1)], pair = `${before}-${after}`;
  const changes = (await allChanges())[pair];
  if (!isCurrent() || pair === shownPair) return;
  [shownPair, byId("before").value, byId("after").value] = [pair, before, after];
  const caption = `From step ${before} to ${after}. Strength is summed over components.`;
  byId("changed").replaceChildren(!changes ? "Choose two of the steps offered, the earlier one first."
    : table(caption, HEADINGS, changes.map(row)) || "No feature changes beyond the drift.");
}
