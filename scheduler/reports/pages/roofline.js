// Each dispatch against its device's measured ceilings, and the table of hotspots.

const KERNELS_COLOURED = 6;

function rooflineSection(phase, stages) {
  const rows = phase.dispatches.filter((row) => row.achieved_gbps && row.achieved_gflops && row.peak_gbps);
  if (!rows.length) return null;
  const holder = h("div");
  const workers = distinct(stages, (stage) => stage.worker).filter((x) => rows.some((row) => row.worker === x));
  const names = workers.length ? workers : distinct(rows, (row) => row.worker);
  const picker = choices(names.map((name) => clipped(name, 24)), (index) =>
    show(holder, roofline(rows.filter((row) => row.worker === names[index]), phase.kernels)));
  const about = "A dot is a dispatch, sized by its time. The roof is what probes measured on the device";
  return section("roofline", "Roofline", [about, names.length > 1 && picker], holder);
}

function roofline(rows, kernels) {
  const [LEFT, RIGHT, TOP, BOTTOM] = [92, WIDTH - 10, 12, 300];
  const intensity = (row) => row.achieved_gflops / row.achieved_gbps;
  const bandwidth = rows[0].peak_gbps;
  const peaks = distinct(rows, (row) => row.peak_gflops).filter(Boolean).sort((a, b) => b - a);
  const decades = (values) => [
    Math.floor(least(values, Math.log10) - 0.1), Math.ceil(most(values, Math.log10) + 0.15)];
  const across = decades([...rows.map(intensity), ...peaks.map((peak) => (2 * peak) / bandwidth)]);
  const roofAt = (at, peak = peaks[0]) => Math.min(at * bandwidth, peak ?? Infinity);
  const up = decades([...rows.map((row) => row.achieved_gflops), roofAt(10 ** across[0]), roofAt(10 ** across[1])]);
  const place = (value, [low, high], from, to) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const x = (value) => place(value, across, LEFT, RIGHT);
  const y = (value) => place(value, up, BOTTOM, TOP);
  const ticks = ([low, high]) => Array.from({ length: high - low + 1 }, (_, n) => 10 ** (low + n));
  const named = kernels.map((row) => row.kernel).filter((name) => rows.some((row) => row.kernel === name));
  const colour = (name) => (named.indexOf(name) < KERNELS_COLOURED ? series(named.indexOf(name)) : "unexplained");
  const longest = most(rows, (row) => row.mean_ns);
  const [first, last] = across.map((power) => 10 ** power);
  const roof = (peak) => [first, peak ? peak / bandwidth : last, last].filter((at) => at >= first)
    .map((at) => `${x(at)},${y(roofAt(at, peak))}`).join(" ");
  const slope = (Math.atan2(y(10) - y(1), x(10) - x(1)) * 180) / Math.PI;
  const svg = s("svg", { viewBox: `0 0 ${WIDTH} ${BOTTOM + 38}`, role: "img", "aria-label": "Roofline" },
    ticks(across).map((at) => [
      s("path", { class: "grid", d: `M${x(at)} ${TOP}V${BOTTOM}` }),
      s("text", { x: x(at), y: BOTTOM + 15, "text-anchor": at === last ? "end" : "middle" }, figure(at)),
    ]),
    ticks(up).map((at) => [
      s("path", { class: "grid", d: `M${LEFT} ${y(at)}H${RIGHT}` }),
      s("text", { x: LEFT - 8, y: y(at) + 4, "text-anchor": "end" }, flopRate(at)),
    ]),
    s("text", { x: (LEFT + RIGHT) / 2, y: BOTTOM + 34, "text-anchor": "middle" }, "operations per byte"),
    (peaks.length ? peaks : [undefined]).map((peak) => [
      s("polyline", { class: "roof", points: roof(peak) }),
      peak && s("text", { class: "strong", x: RIGHT - 6, y: y(peak) - 5, "text-anchor": "end" }, flopRate(peak)),
    ]),
    s("text", { class: "strong", x: 14, y: -6, transform: `translate(${LEFT} ${y(roofAt(first))}) rotate(${slope})` },
      byteRate(bandwidth)),
    rows.map((row) => s("circle", {
      class: "dot",
      colour: colour(row.kernel),
      cx: x(intensity(row)),
      cy: y(row.achieved_gflops),
      r: 3.5 + 8 * Math.sqrt(row.mean_ns / longest),
      tip: [row.kernel, clipped(row.nodes.join(", "), 200),
        `${duration(row.mean_ns)}, ${byteRate(row.achieved_gbps)}, ${flopRate(row.achieved_gflops)}`],
    })));
  const entries = named.slice(0, KERNELS_COLOURED).map((name) => [colour(name), name]);
  return [chart(svg), legend(named.length > KERNELS_COLOURED ? [...entries, ["unexplained", "others"]] : entries)];
}

function hotspotsSection(phase) {
  if (!phase.dispatches.length) return null;
  const against = (key, rate) => (value, row) =>
    [rate(value), h("span", { class: "soft" }, row[key] === null ? "" : row[key] > 100 ? " cached" : ` ${percent(row[key])}`)];
  const total = sum(phase.kernels, (row) => row.typical_ns_per_step) || 1;
  const share = { title: "Share", value: (row) => (100 * row.typical_ns_per_step) / total, show: percent };
  const rates = [
    { title: "Memory", value: (row) => row.achieved_gbps, show: against("bandwidth_pct", byteRate) },
    { title: "Arithmetic", value: (row) => row.achieved_gflops, show: against("compute_pct", flopRate) },
  ];
  const kernel = { title: "Kernel", value: (row) => row.kernel };
  const limit = (kind, row) => [spaced(kind), row.static_bottleneck && row.static_bottleneck !== kind &&
    h("span", { class: "soft" }, ` (${spaced(row.static_bottleneck)})`)];
  const nodes = (_, row) => h("span", { tip: row.nodes.slice(0, 24) },
    clipped(row.nodes.at(-1) ?? "", 24), row.nodes.length > 1 && h("span", { class: "soft" }, ` +${row.nodes.length - 1}`));
  const views = [
    () => table([
      kernel,
      { title: "Calls a step", value: (row) => row.dispatches_per_step, show: figure },
      { title: "Time a step", value: (row) => row.typical_ns_per_step, show: duration },
      share, ...rates,
    ], phase.kernels, { sortBy: "Share" }),
    () => table([
      kernel,
      { title: "Nodes", value: (row) => row.nodes.at(-1), show: nodes },
      { title: "Worker", value: (row) => row.worker },
      { title: "p50", value: (row) => row.p50_ns, show: duration },
      { title: "p99", value: (row) => row.p99_ns, show: duration },
      share, ...rates,
      { title: "Bound by (estimate)", value: (row) => row.bottleneck, show: limit },
    ], phase.dispatches, { sortBy: "Share" }),
  ];
  const holder = h("div");
  const picker = choices(["By kernel", "By dispatch"], (index) => show(holder, views[index]()));
  return section("hotspots", "Hotspots", ["Medians, from the steps that timed each kernel. Grey shares are of the device's limits", picker], holder);
}
