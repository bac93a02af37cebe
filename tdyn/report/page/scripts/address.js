// Every choice is kept in the address, as #section?key=value, so that it can be shared and Back undoes it.
import { steps } from "data";

export const FILTERS = ["search", "component", "domain", "event", "verdict", "among"];
// A link with choices of its own clears its section's others, which could hide what it leads to.
const SECTION_KEYS = { features: [...FILTERS, "feature"], timeline: ["since", "until"] };

function parse(hash) {
  const [, section, query] = hash.match(/^#?([^?]*)\??(.*)$/);
  return { section, chosen: Object.fromEntries(new URLSearchParams(query)) };
}

export const current = () => parse(location.hash);

// The index of the first shown step that is not before the chosen one. By default it is the last.
export const stepIndex = ({ step }) => (steps.findIndex((each) => each >= Number(step)) + steps.length) % steps.length;

let onChange;

function go(section, chosen, { replace = false, arrive = false }) {
  const query = new URLSearchParams(Object.entries(chosen).filter(([, value]) => (value ?? "") !== ""));
  const hash = `#${section}${query.size ? `?${query}` : ""}`;
  if (replace || hash === location.hash) history.replaceState(null, "", hash);
  else {
    history.replaceState({ scrollY }, "");
    history.pushState(null, "", hash);
  }
  return onChange(arrive);
}

// With `replace`, Back does not stop here: that suits typing and sliding.
export function choose(section, changes, options = {}) {
  const { section: before, chosen } = current();
  if (options.arrive || (section && section !== before)) delete chosen.finding;
  return go(section ?? before, { ...chosen, ...changes }, options);
}

export function follow(hash) {
  const { section, chosen } = parse(hash);
  const cleared = Object.keys(chosen).length ? (SECTION_KEYS[section] ?? []) : [];
  return choose(section, { ...Object.fromEntries(cleared.map((key) => [key, ""])), ...chosen }, { arrive: true });
}

// `show` draws the page for the address. It is told whether to go to the address's section too.
export function watch(show) {
  onChange = show;
  history.scrollRestoration = "manual";
  addEventListener("popstate", async ({ state }) => {
    await show(true);
    if (state) scrollTo(0, state.scrollY);
  });
  addEventListener("click", (event) => {
    const hash = event.target.closest("a")?.getAttribute("href");
    if (!hash?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    follow(hash);
  });
  return show(location.hash !== "");
}
