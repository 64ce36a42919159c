// Building blocks. Strings only ever become text nodes, so no name can turn into markup.

const DATA = JSON.parse(document.getElementById("data").textContent);
const WIDTH = 1078;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "colour") node.style.setProperty("--colour", `var(--${value})`);
    else if (name === "style") Object.assign(node.style, value);
    else if (name === "tip") node.dataset.tip = value.filter(Boolean).map(printable).join("\n");
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child || child === 0) node.append(printable(child));
  }
  return node;
}

const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const s = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (node, ...children) => node.replaceChildren(...h("div", {}, children).childNodes);

/** Like `show`, but it keeps what the reader has scrolled, opened, focused or selected. */
function update(slot, ...children) {
  const fresh = h("div", {}, children);
  const selection = getSelection();
  if (fresh.innerHTML === slot.innerHTML || (!selection.isCollapsed && selection.containsNode(slot, true))) return;
  const stateful = () => [...slot.querySelectorAll("button, summary, details, .scroll, .chart")];
  const states = stateful().map((node) =>
    ({ left: node.scrollLeft, top: node.scrollTop, open: node.open, hasFocus: node === document.activeElement }));
  slot.replaceChildren(...fresh.childNodes);
  stateful().slice(0, states.length).forEach((node, at) => {
    node.open = states[at].open;
    node.scrollTo(states[at].left, states[at].top);
    if (states[at].hasFocus) node.focus({ preventScroll: true });
  });
}

function printable(text) {
  return String(text).replace(/[\p{Cc}\p{Bidi_Control}]/gu, (char) =>
    char === "\n" ? "\\n" : `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}\u2026` : text);
const sum = (rows, value) => rows.reduce((total, row) => total + value(row), 0);
const most = (rows, value) => rows.reduce((top, row) => Math.max(top, value(row)), -Infinity);
const least = (rows, value) => -most(rows, (row) => -value(row));
const distinct = (rows, value) => [...new Set(rows.map(value))];
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const series = (index) => `series-${Math.max(0, index) % 6}`;

function figure(value) {
  if (Math.abs(value) >= 100) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(3)));
}

function scaled(value, units) {
  const next = Math.round(Math.abs(value)) >= 1000 && units.length > 1;
  return next ? scaled(value / 1000, units.slice(1)) : `${figure(value)} ${units[0]}`;
}

const duration = (ns) => scaled(Math.round(ns), ["ns", "\u00b5s", "ms", "s"]);
const size = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
const flopRate = (gflops) => scaled(gflops * 1000, ["MFLOP/s", "GFLOP/s", "TFLOP/s"]);
const byteRate = (gbps) => scaled(gbps * 1000, ["MB/s", "GB/s", "TB/s"]);
const percent = (pct) => `${Math.abs(pct) < 9.95 ? Number(pct.toFixed(1)) : Math.round(pct)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const spaced = (name) => name.replaceAll("_", " ");
const layerRange = (layers) => `${layers[0]} to ${layers[1]}`;

function section(id, title, about, ...content) {
  const [text, ...controls] = [about].flat();
  const heading = h("div", { class: "heading" }, h("h2", {}, title), h("p", {}, text), controls);
  return h("section", { id }, heading, content);
}

function masthead(kind, name, about, figures) {
  document.title = `${printable(name)} \u00b7 Lahar`;
  return h("header", {},
    h("div", {}, h("div", { class: "brand" }, kind), h("h1", {}, name), h("p", { class: "soft" }, about)),
    h("div", { class: "figures" },
      figures.filter(Boolean).map(([value, label]) => h("div", {}, h("b", {}, value), h("span", {}, label)))));
}

function meter(share, colour) {
  const width = `${100 * Math.min(1, Math.max(0, share))}%`;
  return h("div", { class: "meter" }, h("div", { colour, style: { width } }));
}

const swatch = (colour) => h("i", { class: colour === "accent" ? "swatch critical" : "swatch", colour });
const legend = (entries) =>
  h("div", { class: "legend" }, entries.map(([colour, label]) => h("span", {}, swatch(colour), label)));
const chart = (svg) => h("div", { class: "chart" }, svg);

/** Buttons of which one is pressed. It calls `choose` at once, with `first`. */
function choices(labels, choose, first = 0) {
  const press = (index) => {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === index));
    choose(index);
  };
  const buttons = labels.map((label, index) => h("button", { onclick: () => press(index) }, label));
  press(first);
  return h("div", { class: "choices" }, buttons);
}

/** A column has a `title` and a `value`, and may have a way to `show` it. Numbers sort downwards. */
function table(columns, rows, { sortBy, limit = 200 } = {}) {
  const body = h("tbody");
  const isNumeric = (column) => !column.isWide && rows.some((row) => typeof column.value(row) === "number");
  const classes = columns.map((column) => (column.isWide ? "wide" : isNumeric(column) ? "number" : undefined));
  const cell = (row, column, at) => {
    const value = column.value(row);
    const shown = value === null || value === undefined ? "\u2013" : column.show ? column.show(value, row) : value;
    const tip = typeof shown === "string" && shown.length > 30 ? [shown] : undefined;
    return h("td", { class: classes[at], tip, "data-title": column.title }, shown);
  };
  const draw = (ordered) =>
    show(body, ordered.slice(0, limit).map((row) => h("tr", {}, columns.map((x, at) => cell(row, x, at)))));
  const sort = (at) => {
    const before = heads[at].getAttribute("aria-sort");
    const descends = before ? before === "ascending" : isNumeric(columns[at]);
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[at].setAttribute("aria-sort", descends ? "descending" : "ascending");
    const value = (row) => columns[at].value(row) ?? (isNumeric(columns[at]) ? -Infinity : "");
    const keyed = rows.map((row) => [value(row), row]);
    keyed.sort(([a], [b]) => (a > b ? 1 : a < b ? -1 : 0) * (descends ? -1 : 1));
    draw(keyed.map(([, row]) => row));
  };
  const heads = columns.map((column, at) => h("th", { class: classes[at] },
    sortBy ? h("button", { onclick: () => sort(at) }, column.title) : column.title));
  if (sortBy) sort(columns.findIndex((column) => column.title === sortBy));
  else draw(rows);
  return [
    h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, heads)), body)),
    rows.length > limit && h("p", { class: "note" }, `The first ${limit} of ${counted(rows.length, "row")}.`),
  ];
}

document.addEventListener("pointermove", (event) => {
  const tip = document.getElementById("tip");
  const text = event.target.closest?.("[data-tip]")?.dataset.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
});
