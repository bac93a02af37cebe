// Plots. A legend and the buttons that save it are the page's own, so the keyboard reaches them before it is drawn.
import { series } from "data";
import { download, make } from "dom";

const OPTIONS = { responsive: true, displayModeBar: false };
// Three pixels to one give over 300 dots an inch across a printed page.
const SCALES = { svg: 1, png: 3 };
const LEAST_SAVED_WIDTH = 900;
const DASHES = { dash: "dashed", dot: "dotted" };
const shown = new WeakMap();

// Plotly takes markup, so the names of traces come escaped.
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'", "&amp;": "&" };
const unescaped = (name) => name.replace(/&(lt|gt|quot|#x27|amp);/g, (entity) => ENTITIES[entity]);

async function draw(place) {
  const own = shown.get(place), { data, layout } = own.figure, plot = place.querySelector(".plot");
  own.drawn = true;
  await Plotly.react(plot, data.map((trace) => ({ ...trace })), { ...layout, showlegend: false }, OPTIONS);
  own.afterDrawing?.(plot, own.figure);
}

const whenNear = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    whenNear.unobserve(target);
    draw(target);
  }
}, { rootMargin: "200px" });

function legendButton(place, trace) {
  const colour = trace.line?.color ?? trace.marker?.color;
  const style = `border-top-color: ${colour}; border-top-style: ${DASHES[trace.line?.dash] ?? "solid"}`;
  const button = make("button", { ariaPressed: true }, make("span", { className: "swatch", style }), unescaped(trace.name));
  button.onclick = () => {
    button.ariaPressed = trace.visible = trace.visible === false;
    draw(place);
  };
  return button;
}

function saveButton(place, format) {
  async function save() {
    const { figure: { data, layout }, name } = shown.get(place);
    const size = { width: Math.max(place.clientWidth, LEAST_SAVED_WIDTH), height: layout.height, scale: SCALES[format] };
    download(await Plotly.toImage({ data, layout }, { format, ...size }), `${series}-${name}.${format}`);
  }
  return make("button", { className: "save", onclick: save }, `Save ${format.toUpperCase()}`);
}

// `name` is that of the saved file. The plot is drawn when it comes near the screen.
export function showFigure(place, figure, name, afterDrawing) {
  shown.set(place, { figure, name, afterDrawing });
  if (!place.firstChild) place.append(make("div", { className: "plot" }), make("figcaption", {}));
  place.firstChild.style.height = `${figure.layout.height}px`;
  const named = figure.data.filter((trace) => trace.name && trace.showlegend !== false);
  const buttons = Object.keys(SCALES).map((format) => saveButton(place, format));
  place.lastChild.replaceChildren(...named.map((trace) => legendButton(place, trace)), ...buttons);
  whenNear.unobserve(place);
  whenNear.observe(place);
}

// Shade the checkpoints between two indices, or none.
export function shade(place, span) {
  const own = shown.get(place), band = { type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, line: { width: 0 } };
  const shapes = span ? [{ ...band, x0: span[0], x1: span[1], fillcolor: "rgba(230, 159, 0, 0.2)" }] : [];
  if (JSON.stringify(shapes) === JSON.stringify(own.shapes ?? [])) return;
  own.shapes = shapes;
  own.figure.layout.shapes = structuredClone(shapes);
  if (own.drawn) draw(place);
}
