// Which features the filters and the search leave.
import { stepIndex } from "address";
import { allEvents, everyFeature, features, grid, hasPart, heldBy, once, part, shard, steps } from "data";

// A highlighted token may be part of a word, and a reader searches for the whole.
function highlightedWords([, tokens, shades]) {
  const shadeAt = tokens.flatMap((token, at) => Array(token.length).fill(shades[at]));
  const words = [...tokens.join("").matchAll(/\S+/g)];
  const isLit = (word) => shadeAt.slice(word.index, word.index + word[0].length).some((shade) => shade !== "0");
  return words.filter(isLit).map((word) => word[0]);
}

// The contexts are most of the file, so they are opened only for a search, and only their words are kept.
const wordsOfFeatures = once(async () => {
  const words = [];
  for (let number = 0; number * shard < everyFeature.length; number++) {
    for (const own of await part(`features-${number}`)) words.push([...new Set(own.contexts.flatMap(highlightedWords))]);
  }
  return words;
});

async function searched(candidates, query) {
  if (/^#\d+$/.test(query)) return candidates.filter((each) => each === Number(query.slice(1)));
  const tests = [(token) => token.trim().toLowerCase() === query, (token) => token.toLowerCase().includes(query)];
  const found = [features.tokens, await wordsOfFeatures(), features.promotes].flatMap((tokens) =>
    tests.flatMap((test) => candidates.filter((each) => tokens[each].some(test))));
  return [...new Set(found)];
}

// With a component, an event must be in that component and at the slider's step, as the grid counts them.
export async function select(chosen) {
  const at = stepIndex(chosen), component = grid.components.indexOf(chosen.component);
  let listed = everyFeature, events = null, where = component < 0 ? "" : ` in ${chosen.component} at step ${steps[at]}`;
  if (chosen.event) {
    const isHere = (event) => component < 0 || (event.at === at && event.components.includes(component));
    events = (await allEvents()).filter((event) => event.kind === chosen.event && isHere(event));
    listed = [...new Set(events.map((event) => event.feature))].sort((a, b) => a - b);
  } else if (component >= 0) listed = await heldBy(component, at);
  if (hasPart(`mechanism-${chosen.among}`)) {
    const mechanism = await part(`mechanism-${chosen.among}`), left = new Set(listed);
    listed = mechanism.features.filter((each) => left.has(each));
    where += `, of the ${mechanism.name}`;
  }
  const query = (chosen.search ?? "").trim().toLowerCase();
  listed = (query ? await searched(listed, query) : listed).filter((each) =>
    (!chosen.domain || features.domain[each] === chosen.domain) &&
    (!chosen.verdict || features.verdict[each] === chosen.verdict));
  const kept = new Set(listed);
  return { listed, events: events?.filter((event) => kept.has(event.feature)), where, at, component };
}
