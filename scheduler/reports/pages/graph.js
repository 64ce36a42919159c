// The graph folded by layer: a bar for each fold, and the nodes of the one that is chosen.

const DOMAIN_COLOURS = { gpu_compute: "gpu", gpu_transfer: "worker", cpu_host: "host" };

function graphSection(folds, marks) {
  if (!folds.length) return null;
  const [TOP, BOTTOM] = [4, 84];
  const amount = marks.is_measured ? duration : size;
  const weight = (at) => (marks.is_measured ? marks.folds[at].ns : folds[at].total_bytes);
  const indexes = [...folds.keys()];
  const heaviest = most(indexes, weight) || 1;
  const workers = distinct(marks.folds.flatMap((fold) => fold.shares), ([worker]) => worker).filter((worker) => worker !== null);
  const owners = (at) => marks.folds[at].shares.map(([worker, share], _, all) =>
    (all.length > 1 ? `${worker} ${percent(100 * share)}` : worker)).join(", ");
  const pitch = Math.min(WIDTH / folds.length, 120);
  const every = Math.ceil(48 / pitch);
  const detail = h("div", { id: "fold" });
  const choose = (at) => {
    bars.forEach((bar, index) => bar.setAttribute("aria-pressed", index === at));
    const { title, node_count: count, nodes } = folds[at];
    const facts = [counted(count, "node"), amount(weight(at)), owners(at),
      nodes.length < count && `${nodes.length} drawn`];
    const method = marks.is_measured && ". Fused nodes share their dispatch's time by their bytes";
    show(detail,
      h("p", { class: "note" }, h("b", {}, `${capitalised(title)}: `), facts.filter(Boolean).join(", "), method),
      h("div", { class: "scroll" }, foldDrawing(nodes, marks)));
  };
  const bars = folds.map((fold, at) => {
    const height = Math.max(2, ((BOTTOM - TOP - 4) * weight(at)) / heaviest);
    const gap = Math.min(3, pitch / 6);
    const label = fold.title.match(/\d+|before|after|all/)[0];
    return s("g", {
      class: "fold",
      role: "button",
      tabindex: 0,
      "aria-label": fold.title,
      tip: [fold.title, amount(weight(at)), owners(at)],
      onclick: () => choose(at),
      onkeydown: (event) => event.key === "Enter" && choose(at),
    },
    s("rect", { class: "backing", x: at * pitch, y: TOP, width: pitch, height: BOTTOM + 6 - TOP, rx: 2 }),
    marks.folds[at].shares.map(([worker, share], index, all) => s("rect", {
      class: "mark",
      colour: series(workers.indexOf(worker)),
      x: at * pitch + gap / 2,
      y: BOTTOM - height * sum(all.slice(0, index + 1), (each) => each[1]),
      width: pitch - gap,
      height: height * share,
      rx: 1.5,
    })),
    marks.folds[at].is_critical && s("path", { class: "path", d: `M${at * pitch} ${BOTTOM + 4}h${pitch}` }),
    at % every === 0 && (at + 0.5) * pitch < WIDTH - 12 &&
      s("text", { x: Math.max(18, (at + 0.5) * pitch), y: BOTTOM + 20, "text-anchor": "middle" }, label));
  });
  const layers = indexes.filter((at) => folds[at].title.startsWith("layer"));
  choose((layers.length ? layers : indexes).reduce((best, at) => (weight(at) > weight(best) ? at : best)));
  const path = marks.is_measured ? "critical path, by measured time" : "critical path, by depth";
  return section("graph", "Graph",
    `Folded by layer, with bars for ${marks.is_measured ? "time" : "bytes"}. Choose one to see its nodes`,
    chart(s("svg", { viewBox: `0 0 ${WIDTH} ${BOTTOM + 24}` }, bars)),
    legend([...workers.map((worker, index) => [series(index), worker]), ["accent", path]]),
    detail);
}

function foldDrawing(nodes, marks) {
  const [SPINE, ROW, BAR_AT, BAR] = [96, 22, 640, 340];
  const rowOf = new Map(nodes.map((node, row) => [node.id, row]));
  const rank = new Map(marks.critical.map((id, at) => [id, at]));
  const y = (id) => ROW * rowOf.get(id) + 14;
  const weight = (node) => (marks.is_measured ? marks.node_ns[node.id] ?? 0 : node.total_bytes);
  const heaviest = most(nodes, weight) || 1;
  const edge = (from, to) => {
    const bulge = Math.min(SPINE + 20, 16 * (Math.abs(rowOf.get(to) - rowOf.get(from)) - 1) ** 0.8 * 1.3);
    return s("path", {
      class: rank.has(from) && rank.get(to) === rank.get(from) + 1 ? "path" : "edge",
      d: `M${SPINE} ${y(from)}C${SPINE - bulge} ${y(from)} ${SPINE - bulge} ${y(to)} ${SPINE} ${y(to)}`,
    });
  };
  return s("svg", { viewBox: `0 0 ${WIDTH} ${ROW * nodes.length + 6}` },
    nodes.map((node) => node.waits_for.map((from) => edge(from, node.id))),
    nodes.map((node) => {
      const width = Math.max(1, (BAR * weight(node)) / heaviest);
      const colour = DOMAIN_COLOURS[node.domain];
      return s("g", { tip: [node.name, `${node.op} on ${node.domain}`, size(node.total_bytes)] },
        s("circle", { class: "mark", colour: rank.has(node.id) ? "accent" : "unexplained", cx: SPINE, cy: y(node.id), r: 4.5 }),
        s("text", { class: "strong", x: SPINE + 16, y: y(node.id) + 4 }, clipped(node.name, 44)),
        s("text", { x: BAR_AT - 180, y: y(node.id) + 4 }, node.op, node.domain !== "gpu_compute" && ` on ${node.domain}`),
        s("rect", { class: "mark", colour, x: BAR_AT, y: y(node.id) - 5, width, height: 10, rx: 2 }),
        s("text", { x: BAR_AT + width + 8, y: y(node.id) + 4 }, (marks.is_measured ? duration : size)(weight(node))));
    }));
}
