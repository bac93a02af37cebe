// The run's data, which is unpacked a part at a time.
import { byId } from "dom";

function unpacked(name) {
  const bytes = Uint8Array.from(atob(byId(`part-${name}`).textContent), (each) => each.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

export const hasPart = (name) => byId(`part-${name}`) !== null;
export const part = (name) => unpacked(name).json();

export function once(work) {
  let result;
  return () => (result ??= work());
}

export const { steps, allSteps, shard, grid, features, tasks, series } = await part("overview");
export const everyFeature = [...features.rate.keys()];

export async function detailsOf(wanted) {
  const numbers = [...new Set(wanted.map((feature) => Math.floor(feature / shard)))];
  const shards = new Map(await Promise.all(numbers.map(async (each) => [each, await part(`features-${each}`)])));
  return wanted.map((feature) => shards.get(Math.floor(feature / shard))[feature % shard]);
}

// The features that a component holds at the shown step with this index, the strongest first.
export async function heldBy(component, at) {
  const switches = new Uint8Array(await unpacked(`switches-${component}`).arrayBuffer());
  const width = switches.length / steps.length, bits = new Uint8Array(width);
  for (let place = 0; place < (at + 1) * width; place++) bits[place % width] ^= switches[place];
  const strongest = (await part(`strongest-${component}`))[at];
  return [...new Set([...strongest, ...everyFeature])].filter((each) => bits[each >> 3] & (128 >> (each & 7)));
}

export const allEvents = once(async () => {
  const { feature, step, kind, components, at } = await part("events");
  return feature.map((_, row) =>
    ({ feature: feature[row], step: step[row], kind: kind[row], components: components[row], at: at[row] }));
});
