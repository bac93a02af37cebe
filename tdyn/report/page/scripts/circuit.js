// A mechanism's circuit as a graph, with earlier components on the left.
import { steps } from "data";
import { byId, make, rounded, table } from "dom";

const NODE = { width: 80, height: 36 }, PITCH = { x: 300, y: 56 }, MARGIN = 8;
const INPUTS = { q: "query", k: "key", v: "value", mlp: "MLP input" };
const COLOURS = { q: "#aa4499", k: "#d55e00", v: "#117733", mlp: "#332288" };
const INK = "#1d2733", FAINT = "#8995a1";

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A layer's heads stand in a column. Its other components come half a column on, below all heads, out of their links' way.
function layOut(nodes) {
  const layerOf = ({ name }) => name.split(".")[0], isHead = ({ name }) => name.includes(".H");
  const layers = [...Map.groupBy(nodes, layerOf).values()], places = new Map();
  const headRows = Math.max(...layers.map((layer) => layer.filter(isHead).length));
  const put = (node, across, down) => places.set(node.name, { x: MARGIN + across * PITCH.x, y: MARGIN + down * PITCH.y });
  layers.forEach((layer, across) => {
    const heads = layer.filter(isHead);
    heads.forEach((node, down) => put(node, across, ((down + 0.5) * headRows) / heads.length - 0.5));
    layer.filter((node) => !isHead(node)).forEach((node, down) => put(node, across + 0.5, headRows + down));
  });
  const furthest = (axis) => Math.max(...[...places.values()].map((place) => place[axis])) + MARGIN;
  return { places, width: furthest("x") + NODE.width, height: furthest("y") + NODE.height };
}

function drawNode({ name, features, held }, { x, y }, at) {
  const share = features ? held[at] / features : 0, fill = share > 0.55 ? "white" : INK;
  const box = { x, y, ...NODE, rx: 5, stroke: features ? "#0067a3" : FAINT, fill: `hsl(203 75% ${100 - 68 * share}%)` };
  const line = (text, down, more) => shape("text", { x: x + NODE.width / 2, y: y + down, "text-anchor": "middle", fill, ...more }, text);
  const lines = [line(name, features ? 15 : 22, { "font-weight": 600 }), features ? line(`${held[at]} of ${features}`, 29) : ""];
  return shape("g", { class: "node", "data-name": name }, shape("rect", box), ...lines);
}

function inWords(link, at) {
  if (link.effect[at] === null) return "not tested at this step";
  const [effect, low, high] = [link.effect, link.low, link.high].map((values) => rounded(values[at], 2));
  return `${effect} (${low} to ${high})${link.confirmed[at] ? "" : ", not confirmed"}`;
}

// Links that share an end are spread along its side.
function drawLink(link, links, places, largest, at) {
  const end = (side, across) => {
    const sharing = links.filter((each) => each[side] === link[side]), { x, y } = places.get(link[side]);
    sharing.sort((a, b) => places.get(a.source).y + places.get(a.target).y - places.get(b.source).y - places.get(b.target).y);
    return { x: x + across, y: y + (NODE.height * (sharing.indexOf(link) + 1)) / (sharing.length + 1) };
  };
  const from = end("source", NODE.width), to = end("target", -6), middle = (from.x + to.x) / 2;
  const confirmed = link.confirmed[at], colour = confirmed ? COLOURS[link.via] : FAINT;
  const path = shape("path", {
    d: `M${from.x},${from.y} C${middle},${from.y} ${middle},${to.y} ${to.x},${to.y}`,
    fill: "none", stroke: colour, opacity: 0.65, "stroke-dasharray": confirmed ? "none" : "3 3",
    "stroke-width": confirmed ? 1 + (6 * link.effect[at]) / largest : 1,
  });
  const head = shape("path", { d: `M${to.x},${to.y - 4} l6,4 l-6,4 z`, fill: colour });
  const title = shape("title", {}, `${link.source} into the ${INPUTS[link.via]} of ${link.target}: ${inWords(link, at)}`);
  return shape("g", { class: "link", "data-name": `${link.source} ${link.target} ${link.via}` }, title, path, head);
}

function explain({ links, sought, leftOut }) {
  const ofLinks = links.length
    ? "An arrow is a link, as wide as its effect. A dashed one was not confirmed, or not tested, at this step. Move the slider to see them form."
    : sought ? "No link of it is confirmed at the last step, which does not show that it has none." : "Links were not sought.";
  const omitted = leftOut ? ` ${leftOut} more of its components are left out.` : "";
  return `A box says how many of the mechanism's features that component holds.${omitted} ${ofLinks}`;
}

function linkTable(links, at) {
  const input = ({ via }) => [make("span", { className: "swatch", style: `color: ${COLOURS[via]}` }), INPUTS[via]];
  const rows = links.map((link) => [link.source, link.target, input(link), inWords(link, at)]);
  const caption = `On ${links[0]?.task}. Each effect is of all that the source writes, in this mechanism or not.`;
  return table(caption, ["Source", "Target", "Input", "Effect"], rows);
}

export function showCircuit(circuit, at) {
  const { nodes, links } = circuit, { places, width, height } = layOut(nodes);
  const largest = Math.max(...links.flatMap((link) => link.effect));
  // Links lie over the nodes, so that one which only passes a node is not taken to end there.
  byId("circuit").replaceChildren(
    shape("svg", { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": "The circuit, as in the table below" },
      ...nodes.map((node) => drawNode(node, places.get(node.name), at)),
      ...links.map((link) => drawLink(link, links, places, largest, at))));
  byId("circuit-step").textContent = steps[at];
  byId("circuit-note").textContent = explain(circuit);
  byId("circuit-links").replaceChildren(linkTable(links, at));
}
