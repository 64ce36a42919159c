// Steps on one timeline, with a lane for each worker's CPU, GPU and outgoing messages.

const KIND_NAMES = {
  gpu: "GPU kernels", gpu_idle: "GPU idle", host: "NumPy", worker: "host work", queue: "queue",
  mask: "grammar", wire: "wire", scheduler: "scheduler", client: "client", setup: "setup",
};
const STEPS_IN_VIEW = 5;

function timelineSection(phase, about, hasControls = true) {
  if (!phase.excerpts.length) return null;
  const holder = h("div");
  let view;
  const picker = choices(phase.excerpts.map((excerpt) => excerpt.title), (index) => {
    view = timeline(phase.excerpts[index]);
    show(holder, view.nodes);
  });
  const zoom = (label, name, factor) => h("button", { "aria-label": name, onclick: () => view.zoom(factor) }, label);
  const pan = (label, name, views) => h("button", { "aria-label": name, onclick: () => view.pan(views) }, label);
  const zooms = h("div", { class: "choices" },
    pan("\u2190", "Earlier", -0.8), pan("\u2192", "Later", 0.8), zoom("\u2212", "Zoom out", 2), zoom("+", "Zoom in", 0.5));
  return section("timeline", "Timeline", hasControls ? [about, picker, zooms] : about, holder);
}

function timeline({ lanes, spans, results }) {
  const [LEFT, TOP, ROW] = [150, 22, 24];
  const height = TOP + ROW * lanes.length + 20;
  const rowOf = new Map(lanes.map((lane, row) => [JSON.stringify(lane), row]));
  const top = (span) => TOP + ROW * rowOf.get(JSON.stringify(span.lane));
  const last = results.at(-1).at_ns;
  let start = results.length > STEPS_IN_VIEW ? results.at(-1 - STEPS_IN_VIEW).at_ns : 0;
  let length = Math.max(1, (last - start) * 1.02);
  const x = (ns) => Math.min(WIDTH, Math.max(LEFT, LEFT + ((ns - start) / length) * (WIDTH - LEFT)));
  const moving = s("g");

  function draw() {
    start = Math.max(0, Math.min(start, last * 1.02 - length));
    const isSeen = (from, to) => to >= start && from <= start + length;
    const power = 10 ** Math.floor(Math.log10(length / 8));
    const tick = power * [1, 2, 5, 10].find((factor) => factor * power >= length / 8);
    const seen = spans.filter((span) => isSeen(span.start_ns, span.end_ns));
    const path = seen.filter((span) => span.is_critical).sort((a, b) => a.start_ns - b.start_ns)
      .map((span) => `${x(span.start_ns)},${top(span) + 21} ${x(span.end_ns)},${top(span) + 21}`);
    let labelled = -Infinity;
    show(moving,
      Array.from({ length: Math.ceil(length / tick) }, (_, n) => [
        s("path", { class: "grid", d: `M${x(start + n * tick)} ${TOP - 4}V${height - 20}` }),
        x(start + n * tick) < WIDTH - 56 && s("text", { x: x(start + n * tick), y: 12 }, n ? `+${duration(n * tick)}` : "0"),
      ]),
      seen.map((span) => s("rect", {
        class: span.is_critical ? "mark" : "mark faint",
        colour: span.kind,
        x: x(span.start_ns),
        y: top(span) + 4,
        width: Math.max(1, x(span.end_ns) - x(span.start_ns) - 0.7),
        height: 15,
        rx: 2,
        tip: [span.label, `${duration(span.end_ns - span.start_ns)} in step ${span.step}`,
          span.is_critical ? "On the critical path" : "Off the critical path"],
      })),
      s("polyline", { class: "path", points: path.join(" "), style: { strokeWidth: 1.2, pointerEvents: "none" } }),
      results.filter((result) => isSeen(result.at_ns, result.at_ns)).map((result) => {
        const hasRoom = x(result.at_ns) - labelled > 120 && x(result.at_ns) > LEFT + 20;
        if (hasRoom) labelled = x(result.at_ns);
        const gap = result.gap_ns === null ? "" : `: ${duration(result.gap_ns)}`;
        return [
          s("path", { class: "result", d: `M${x(result.at_ns)} ${TOP}V${height - 4}` }),
          hasRoom && s("text", { x: x(result.at_ns) - 4, y: height - 5, "text-anchor": "end" }, `step ${result.step}${gap}`),
        ];
      }));
  }

  function zoom(factor, share = 0.5) {
    const next = Math.min(last * 1.02, Math.max(1000, length * factor));
    start += (length - next) * share;
    length = next;
    draw();
  }

  function pan(views) {
    start += views * length;
    draw();
  }

  const scale = () => WIDTH / svg.getBoundingClientRect().width;
  const workers = distinct(lanes, ([worker]) => worker);
  const svg = s("svg", {
    class: "draggable",
    viewBox: `0 0 ${WIDTH} ${height}`,
    role: "img",
    "aria-label": "Timeline of steps",
    onpointermove: (event) => {
      // A finger scrolls the chart itself, which is wider than a phone.
      if (event.buttons === 1 && event.pointerType === "mouse") pan((-event.movementX * scale()) / (WIDTH - LEFT));
    },
    onwheel: (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      const at = (event.clientX - svg.getBoundingClientRect().left) * scale();
      zoom(event.deltaY > 0 ? 1.25 : 0.8, (at - LEFT) / (WIDTH - LEFT));
    },
  },
  lanes.map(([worker, kind], row) => [
    workers.indexOf(worker) % 2 === 1 && s("rect", { class: "band", y: TOP + ROW * row, width: WIDTH, height: ROW }),
    lanes[row - 1]?.[0] !== worker &&
      s("text", { class: "strong", x: 6, y: TOP + ROW * row + 16, tip: [worker] }, clipped(worker || "scheduler", 15)),
    s("text", { x: LEFT - 8, y: TOP + ROW * row + 16, "text-anchor": "end" }, kind),
  ]), moving);
  draw();
  const kinds = Object.entries(KIND_NAMES).filter(([kind]) => spans.some((span) => span.kind === kind));
  return { zoom, pan, nodes: [chart(svg), legend([...kinds, ["accent", "critical path"]])] };
}
