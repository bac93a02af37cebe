// One feature.
import { allSteps, detailsOf, everyFeature, features, grid, part, steps } from "data";
import { byId, chips, featureLink, make, note, rounded, someOf, table, visible } from "dom";
import { showFigure } from "figures";

const WHOLE_FEATURE_KINDS = ["innate", "birth", "split", "merge", "death"];
let open = null;

export function summaryOf(feature) {
  const kinds = features.events[feature].filter((kind) => WHOLE_FEATURE_KINDS.includes(kind));
  return [features.domain[feature], ...kinds, features.verdict[feature]].filter(Boolean);
}

export function contextLine([value, tokens, shades, attended]) {
  const shaded = (token, at) => shades[at] === "0" ? visible(token)
    : make("mark", { style: `background: rgb(255 170 0 / ${10 + 7 * shades[at]}%)` }, visible(token));
  const attention = attended ? [make("i", {}, `  ${attended[0]} attends ${attended[1]} back, to`), ...chips([attended[2]])] : [];
  return make("div", { className: "context" }, note(value), ...tokens.map(shaded), ...attention);
}

function eventRow([step, kind, components, related, evidence, ...recurs]) {
  const links = related.flatMap((each) => [" ", featureLink(each, `#${each}`)]);
  const under = ["second seed", "half", "double"].filter((_, at) => recurs[at]);
  return [step, [kind, ...links], someOf(components, 6), evidence, under.join(", ")];
}

function showTables(own) {
  const titled = (title, rows, total) => title + (total > rows.length ? `: ${rows.length} of ${total}` : "");
  const ablations = own.ablations.map(([task, step, component, effect, low, high, verdict]) =>
    [task, step, component, `${effect} (${low} to ${high})`, verdict]);
  byId("feature-tables").replaceChildren(
    table(titled("Lineage", own.events, own.totals[1]), ["Step", "Event", "Components", "Evidence", "Recurs"], own.events.map(eventRow)),
    table(titled("Exact ablations, largest first", ablations, own.totals[0]), ["Task", "Step", "Component", "Effect", "Verdict"], ablations),
  );
}

function showPlots(feature, own, strength, use) {
  const x = steps.map(String), text = own.held.map((row) => [...row].map((held) => (held === "1" ? "•" : "")));
  Object.assign(strength.data[0], { x, y: own.components.map((each) => grid.components[each]), z: own.strength, text });
  strength.layout.height = Math.max(150 + 17 * own.components.length, 260);
  if (own.components.length < grid.components.length) {
    strength.layout.title.text += ` (${own.components.length} strongest components)`;
  }
  const [bars, ...lines] = use.data;
  use.data = [{ ...bars, x, y: own.presence }, ...Object.entries(own.effects).map(([task, y]) => ({ ...lines[task], x, y }))];
  for (const [name, figure] of Object.entries({ strength, use })) {
    figure.layout.title.text = `Feature ${feature}. ${figure.layout.title.text}`;
    showFigure(byId(`feature-${name}`), figure, `feature-${feature}-${name}`);
  }
}

// `asked` is text, as the address has it, or undefined if there is nothing to show.
export async function showFeature(asked, isCurrent) {
  if (asked === open) return;
  const feature = Number(asked), exists = /^\d+$/.test(asked) && feature < everyFeature.length;
  const parts = exists && await Promise.all([detailsOf([feature]), part("figure-feature_strength"), part("figure-feature_use")]);
  if (!isCurrent()) return;
  open = asked;
  byId("feature").hidden = asked === undefined;
  byId("feature-detail").hidden = !exists;
  byId("feature-name").textContent = exists ? `Feature ${feature}`
    : `There is no feature ${asked}: they are 0 to ${everyFeature.length - 1}`;
  if (!exists) return;
  const [[own], strength, use] = parts, { fate } = own, promotes = features.promotes[feature];
  const rate = `fires on ${rounded(100 * features.rate[feature], 2)}% of tokens`;
  const into = Number.isInteger(fate?.into) ? [" ", featureLink(fate.into, `feature ${fate.into}`), "."] : [];
  byId("feature-about").textContent = [rate, ...summaryOf(feature)].join(" · ");
  byId("feature-fate").replaceChildren(...(fate ? [fate.text, ...into] : []));
  byId("feature-label").textContent = own.label ?? "";
  byId("feature-verdict").textContent = own.verdict;
  byId("contexts").replaceChildren(...own.contexts.map(contextLine));
  byId("promotes").replaceChildren(...(promotes.length ? [`At step ${allSteps.at(-1)} it promotes`, ...chips(promotes)] : []));
  byId("feature-plots").hidden = Boolean(fate?.empty);
  showPlots(feature, own, strength, use);
  showTables(own);
}
