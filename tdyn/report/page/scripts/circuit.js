// A mechanism's circuit as a graph, with earlier components on the left.
import { steps } from "data";
import { byId, make, rounded, table } from "dom";

const NODE = { width: 68, height: 36 }, GAP = { x: 92, y: 22 }, MARGIN = 14;
const INPUTS = { q: "query", k: "key", v: "value", mlp: "MLP input" };
const COLOURS = { q: "#aa4499", k: "#d55e00", v: "#117733", mlp: "#332288" };
const INK = "#1d2733", FAINT = "#8995a1";

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A column has a layer's heads, or its MLP. Every other column is set a little lower, so that long links miss it.
function layOut(nodes) {
  const columns = [...Map.groupBy(nodes, (node) => node.name.replace(/\.H\d+$/, ".H").replace(/MLP.*/, "MLP")).values()];
  const rows = Math.max(...columns.map((column) => column.length)) + 0.5, pitch = NODE.height + GAP.y;
  const places = new Map(columns.flatMap((column, across) => column.map((node, down) => [node.name, {
    x: MARGIN + across * (NODE.width + GAP.x),
    y: MARGIN + pitch * (down + (rows - 0.5 - column.length + (across % 2)) / 2),
  }])));
  return { places, width: 2 * MARGIN + columns.length * (NODE.width + GAP.x) - GAP.x, height: 2 * MARGIN + rows * pitch - GAP.y };
}

function drawNode({ name, features, held }, { x, y }, at) {
  const share = features ? held[at] / features : 0, fill = share > 0.55 ? "white" : INK;
  const box = { x, y, ...NODE, rx: 5, stroke: features ? "#0067a3" : FAINT, fill: `hsl(203 75% ${100 - 68 * share}%)` };
  const line = (text, down, more) => shape("text", { x: x + NODE.width / 2, y: y + down, "text-anchor": "middle", fill, ...more }, text);
  const lines = [line(name, features ? 15 : 22, { "font-weight": 600 }), features ? line(`${held[at]} of ${features}`, 29) : ""];
  return shape("g", { class: "node", "data-name": name }, shape("rect", box), ...lines);
}

function inWords(link, at) {
  if (link.effect[at] === null) return "not patched at this step";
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
    ? "An arrow is a link, as wide as its effect. A dashed one is not confirmed at this step. Move the slider to see them form."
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
