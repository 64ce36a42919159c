// report.html, and the page of `lahar analyze`, which has no timings.

function placementSection({ stages, clocks }) {
  const clock = (kind, stage) => clocks.find((x) => x.clock === kind && x.worker === stage.worker);
  const within = (found) => `\u00b1${duration(found.uncertainty_ns)}`;
  return stages.length > 0 && section("placement", "Placement", "A worker's clock is set against the scheduler's, and a GPU's against its worker's",
    table([
      { title: "Stage", value: (x) => String(x.stage) },
      { title: "Worker", value: (x) => x.worker },
      { title: "Device", value: (x) => x.device },
      { title: "Layers", value: (x) => x.layers, show: layerRange },
      { title: "Weights", value: (x) => x.weight_bytes, show: size },
      { title: "Bandwidth", value: (x) => x.hardware.bandwidth_gbps || null, show: byteRate },
      { title: "Clock offset", value: (x) => clock("worker", x), show: (x) => `${duration(x.offset_ns)} ${within(x)}` },
      { title: "GPU clock", value: (x) => clock("gpu", x), show: within },
    ], stages));
}

function measuredReport(report) {
  const { phases, stages } = report;
  const names = Object.keys(phases);
  const main = phases[names.at(-1)];
  const workers = counted(distinct(stages, (stage) => stage.worker).length, "worker");
  const about = stages.length > 0 && `${workers} on ${distinct(stages, (stage) => stage.device).join(", ")}`;
  const head = masthead("Lahar report", report.name, about, [
    ...["decode", "prefill"].map((name) => phases[name]?.tokens_per_s && [figure(phases[name].tokens_per_s), `${name} tokens/s`]),
    main?.gaps && [duration(main.gaps.p50_ns), "median step"],
    main?.gaps && [duration(main.gaps.p99_ns), "slowest 1%"],
  ]);
  if (!main) return [head, section("findings", "No step ran", ""), placementSection(report)];
  const [holder, speed] = [h("div"), h("span", { class: "soft" })];
  const picker = choices(names.map(capitalised), (index) => {
    const phase = phases[names[index]];
    show(speed, phase.speed);
    show(holder,
      breakdownSection(phase),
      timelineSection(phase, report.clock_accuracy),
      rooflineSection(phase, stages),
      hotspotsSection(phase),
      graphSection(report.folds, phase.marks));
  }, names.length - 1);
  return [head, findingsSection(report), h("nav", {}, picker, speed), holder, placementSection(report)];
}

function staticReport({ name, facts, hotspots, folds, marks }) {
  return [
    masthead("Lahar analysis", name, "Estimated from the graph, without running it", []),
    section("facts", "Summary", "",
      h("dl", { class: "facts" }, facts.map(([label, fact]) => [h("dt", {}, label), h("dd", {}, fact)]))),
    hotspots.length > 0 && section("hotspots", "Hotspots", "The nodes that move the most bytes",
      table([
        { title: "Node", value: (x) => x.name },
        { title: "Op", value: (x) => x.op },
        { title: "Bytes", value: (x) => x.total_bytes, show: size },
        { title: "Operations", value: (x) => x.flops, show: figure },
        { title: "At full bandwidth", value: (x) => x.estimated_bandwidth_time_us, show: (us) => duration(us * 1000) },
        { title: "Bound by", value: (x) => x.bottleneck, show: spaced },
      ], hotspots, { sortBy: "Bytes" })),
    graphSection(folds, marks),
  ];
}

show(document.querySelector("main"), DATA.phases ? measuredReport(DATA) : staticReport(DATA));
