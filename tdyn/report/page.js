// The probe's text reaches the page only as text nodes.
"use strict";
(async () => {
  const PAGE = 100;
  const FILTERS = ["search", "component", "domain", "event", "verdict"];
  const byId = (id) => document.getElementById(id);

  function make(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function unpacked(name) {
    const bytes = Uint8Array.from(atob(byId(`part-${name}`).textContent), (each) => each.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
  }

  const { steps, shard, grid, features, tasks } = await unpacked("overview").json();
  // Plotly's own choice of buttons has one that uploads the chart.
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
  const draw = (place, { data, layout }) => Plotly.react(place, data, layout, options);
  const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  const chips = (tokens) => tokens.map((token) => make("span", { className: "token" }, visible(token)));
  const note = (text) => make("span", { className: "note" }, text);
  let listed = [], chosen = null, listing = 0, drawChosen = null;

  const whenNear = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      whenNear.unobserve(target);
      unpacked(`figure-${target.dataset.figure}`).json().then((figure) => draw(target, figure));
    }
  }, { rootMargin: "200px" });

  // The grid

  const cells = grid.components.map((name) => make("button", { title: name, onclick: () => chooseComponent(name) }));

  function buildGrid() {
    const places = grid.components.map((name) => name.split("."));
    const [layers, columns] = [0, 1].map((part) => [...new Set(places.map((place) => place[part]))]);
    const cell = (name) => make("td", {}, cells[grid.components.indexOf(name)] ?? "");
    byId("grid").append(
      make("tr", {}, ...["", ...columns].map((column) => make("th", {}, column))),
      ...layers.map((layer) => make("tr", {}, make("th", {}, layer), ...columns.map((each) => cell(`${layer}.${each}`)))),
    );
  }

  function paintGrid() {
    const measure = grid.measures[byId("measure").value], at = byId("step").value;
    const most = measure.flat().reduce((a, b) => Math.max(a, b), 1e-9);
    const digits = measure.flat().every((value) => Number.isInteger(value ?? 0)) ? 0 : 2;
    byId("step-name").value = steps[at];
    measure[at].forEach((value, index) => {
      const share = Math.max(value, 0) / most;
      cells[index].textContent = value === null ? "–" : Number(value.toFixed(digits)).toFixed(digits);
      cells[index].style.cssText = `background: hsl(203 75% ${96 - 66 * share}%); color: ${share > 0.6 ? "white" : "inherit"}`;
      cells[index].ariaPressed = grid.components[index] === byId("component").value;
    });
  }

  async function chooseComponent(name) {
    byId("component").value = byId("component").value === name ? "" : name;
    chosen = null;
    await refresh();
    byId("count").scrollIntoView({ block: "nearest" });
  }

  // The list of features

  async function heldBy(component, at) {
    const switches = new Uint8Array(await unpacked(`switches-${component}`).arrayBuffer());
    const width = switches.length / steps.length, bits = new Uint8Array(width);
    for (let place = 0; place < (at + 1) * width; place++) bits[place % width] ^= switches[place];
    const strongest = (await unpacked(`strongest-${component}`).json())[at];
    return [...new Set([...strongest, ...features.rate.keys()])].filter((each) => bits[each >> 3] & (128 >> (each & 7)));
  }

  function searched(candidates, query) {
    if (/^#\d+$/.test(query)) return candidates.filter((each) => each === Number(query.slice(1)));
    const tests = [(token) => token.trim().toLowerCase() === query, (token) => token.toLowerCase().includes(query)];
    const found = [features.tokens, features.promotes].flatMap((tokens) =>
      tests.flatMap((test) => candidates.filter((each) => tokens[each].some(test))));
    return [...new Set(found)];
  }

  async function listFeatures() {
    const [search, component, domain, event, verdict] = FILTERS.map((id) => byId(id).value);
    const at = Number(byId("step").value), turn = ++listing, query = search.trim().toLowerCase();
    const candidates = component ? await heldBy(grid.components.indexOf(component), at) : [...features.rate.keys()];
    if (turn !== listing) return;
    listed = (query ? searched(candidates, query) : candidates).filter((each) =>
      (!domain || features.domain[each] === domain) &&
      (!event || features.events[each].includes(event)) &&
      (!verdict || features.verdict[each] === verdict));
    const where = component ? ` in ${component} at step ${steps[at]}` : "";
    byId("count").textContent = `${listed.length.toLocaleString("en")} feature(s)${where}`;
    byId("list").replaceChildren();
    listMore();
  }

  function summaryOf(each) {
    const kinds = features.events[each].filter((kind) => ["innate", "birth", "split", "merge", "death"].includes(kind));
    return [features.domain[each], ...kinds, features.verdict[each].replace("undecided", "")].filter(Boolean);
  }

  function listMore() {
    const list = byId("list");
    for (const each of listed.slice(list.children.length, list.children.length + PAGE)) {
      const properties = { value: each, ariaPressed: each === chosen, onclick: () => showFeature(each) };
      const label = [make("b", {}, each), ...chips(features.tokens[each]), note(summaryOf(each).join(" · "))];
      list.append(make("li", {}, make("button", properties, ...label)));
    }
    byId("more").hidden = list.children.length >= listed.length;
  }

  function exportList() {
    // A spreadsheet would run a cell that starts like a formula.
    const cell = (value) => `"${String(value).replace(/^\s*[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
    const names = Object.keys(features);
    const text = (value) => (Array.isArray(value) ? JSON.stringify(value) : value);
    const rows = [["feature", ...names], ...listed.map((each) => [each, ...names.map((name) => text(features[name][each]))])];
    const file = new Blob(["\ufeff", rows.map((row) => row.map(cell).join(",")).join("\r\n")], { type: "text/csv" });
    make("a", { href: URL.createObjectURL(file), download: "features.csv" }).click();
  }

  // One feature

  function contextLine([value, tokens, shades, attended]) {
    const shaded = (token, at) => shades[at] === "0" ? visible(token)
      : make("mark", { style: `background: rgb(255 170 0 / ${10 + 7 * shades[at]}%)` }, visible(token));
    return make("div", { className: "context" }, note(value), ...tokens.map(shaded),
      ...(attended ? [note(` ${attended[0]} attends ${attended[1]} back, to`), ...chips([attended[2]])] : []));
  }

  function table(title, total, headings, rows) {
    const line = (tag) => (row) => make("tr", {}, ...row.map((each) => make(tag, {}, ...[each].flat())));
    const caption = make("caption", {}, title, total > rows.length ? `: ${rows.length} of ${total}` : "");
    return rows.length ? make("table", {}, caption, line("th")(headings), ...rows.map(line("td"))) : "";
  }

  function eventRow([step, kind, components, related, evidence, ...recurs]) {
    const links = related.flatMap((each) => [" ", make("a", { href: `#features?feature=${each}` }, `#${each}`)]);
    const under = ["second seed", "half", "double"].filter((_, at) => recurs[at]);
    const named = components.slice(0, 6).join(", ") + (components.length > 6 ? ` and ${components.length - 6} more` : "");
    return [step, [kind, ...links], named, evidence, under.join(", ")];
  }

  async function drawFeature(feature, own) {
    const [strength, use] = await Promise.all(["strength", "use"].map((name) => unpacked(`figure-feature_${name}`).json()));
    if (feature !== chosen) return;
    const x = steps.map(String), text = own.held.map((row) => [...row].map((held) => (held === "1" ? "•" : "")));
    Object.assign(strength.data[0], { x, y: own.components.map((each) => grid.components[each]), z: own.strength, text });
    strength.layout.height = Math.max(150 + 17 * own.components.length, 260);
    if (own.components.length < grid.components.length) {
      strength.layout.title.text += ` (${own.components.length} strongest components)`;
    }
    const [bars, ...lines] = use.data;
    use.data = [{ ...bars, x, y: own.presence }, ...Object.entries(own.effects).map(([task, y]) => ({ ...lines[task], x, y }))];
    for (const [id, figure] of [["feature-strength", strength], ["feature-use", use]]) {
      byId(id).style.height = `${figure.layout.height}px`;
      await draw(byId(id), figure);
    }
  }

  async function showFeature(feature) {
    chosen = feature;
    for (const button of byId("list").querySelectorAll("button")) button.ariaPressed = Number(button.value) === feature;
    byId("feature").hidden = feature === undefined;
    if (feature === undefined) return;
    const own = (await unpacked(`features-${Math.floor(feature / shard)}`).json())[feature % shard];
    if (feature !== chosen) return;
    const rate = `fires on ${Number((100 * features.rate[feature]).toPrecision(2))}% of tokens`, promotes = features.promotes[feature];
    byId("feature-name").textContent = `Feature ${feature}`;
    byId("feature-about").textContent = [rate, ...summaryOf(feature)].join(" · ");
    byId("feature-label").textContent = own.label ?? "";
    byId("contexts").replaceChildren(...own.contexts.map(contextLine));
    byId("promotes").replaceChildren(...(promotes.length ? [`At step ${steps.at(-1)} it promotes`, ...chips(promotes)] : []));
    const ablations = own.ablations.map(([task, step, component, effect, low, high, verdict]) =>
      [task, step, component, `${effect} (${low} to ${high})`, verdict]);
    byId("feature-tables").replaceChildren(
      table("Lineage", own.totals[1], ["Step", "Event", "Components", "Evidence", "Recurs"], own.events.map(eventRow)),
      table("Exact ablations, largest first", own.totals[0], ["Task", "Step", "Component", "Effect (95% interval)", "Verdict"], ablations),
    );
    whenFeatureNear.disconnect();
    drawChosen = () => drawFeature(feature, own);
    whenFeatureNear.observe(byId("feature"));
  }

  const whenFeatureNear = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    whenFeatureNear.disconnect();
    drawChosen();
  }, { rootMargin: "200px" });

  // Controls and links

  function showTask() {
    for (const each of document.querySelectorAll("[data-task]")) each.hidden = each.dataset.task !== byId("task").value;
  }

  async function refresh(feature) {
    paintGrid();
    showTask();
    await listFeatures();
    if (feature !== undefined || !listed.includes(chosen)) await showFeature(feature ?? listed[0]);
  }

  async function follow(link) {
    const [section, query] = link.slice(1).split("?"), asked = new URLSearchParams(query);
    if (query) {
      for (const id of FILTERS) byId(id).value = asked.get(id) ?? "";
      chosen = null;
    }
    if (asked.has("step")) byId("step").value = steps.findIndex((step) => step >= Number(asked.get("step")));
    const task = asked.get("task"), measure = `Ablation: ${task}`;
    if (tasks.includes(task)) byId("task").value = task;
    if (measure in grid.measures) byId("measure").value = measure;
    const feature = Number(asked.get("feature") ?? NaN);
    await refresh(feature in features.rate ? feature : undefined);
    const rows = [...document.querySelectorAll("[data-mechanism]")];
    for (const row of rows) row.ariaCurrent = row.dataset.mechanism === asked.get("mechanism");
    byId(section)?.scrollIntoView();
    rows.find((row) => row.ariaCurrent === "true")?.scrollIntoView({ block: "nearest" });
  }

  const offer = (id, values) => byId(id).append(...values.map((value) => make("option", { value }, value)));
  const distinct = (values) => [...new Set(values.flat())].filter(Boolean).sort();
  offer("measure", Object.keys(grid.measures));
  offer("component", grid.components);
  offer("domain", distinct(features.domain));
  offer("event", distinct(features.events));
  offer("verdict", distinct(features.verdict));
  buildGrid();
  for (const id of [...FILTERS, "measure", "step", "task"]) byId(id)?.addEventListener("input", () => refresh());
  byId("more").onclick = listMore;
  byId("export").onclick = exportList;
  addEventListener("hashchange", () => follow(location.hash));
  addEventListener("click", ({ target }) => target.hash && target.hash === location.hash && follow(target.hash));
  await follow(location.hash);
  for (const place of document.querySelectorAll("[data-figure]")) whenNear.observe(place);
  document.body.dataset.ready = "";
})();
