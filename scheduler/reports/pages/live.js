// The page of a running service. It holds no data of its own, and asks for some every few seconds.

const POLL_MS = 2000;
const RATE_SECONDS = 3;
const KEY = "lahar-api-key";

let chosenPhase = "decode";

function throughputSection({ generated, processed }) {
  const [LEFT, TOP, BOTTOM] = [52, 8, 78];
  const peak = Math.max(1, ...generated);
  const pitch = (WIDTH - LEFT) / generated.length;
  return section("throughput", "Tokens a second", "Generated, over the last minute",
    s("svg", { class: "spark", viewBox: `0 0 ${WIDTH} ${BOTTOM + 6}`, role: "img", "aria-label": "Tokens a second" },
      [[TOP, peak], [BOTTOM, 0]].map(([y, value]) => [
        s("path", { class: "grid", d: `M${LEFT} ${y}H${WIDTH}` }),
        s("text", { x: LEFT - 8, y: y + 4, "text-anchor": "end" }, figure(value)),
      ]),
      generated.map((count, at) => s("rect", {
        class: "mark",
        colour: "gpu",
        x: LEFT + at * pitch + 1.5,
        y: BOTTOM - ((BOTTOM - TOP) * count) / peak,
        width: pitch - 3,
        height: ((BOTTOM - TOP) * count) / peak,
        rx: 2,
        tip: [`${generated.length - at} s ago`, `${figure(count)} generated, ${figure(processed[at])} processed`],
      }))));
}

function workersSection({ workers, links }) {
  const layerCount = most(workers, (worker) => (worker.layers ? worker.layers[1] + 1 : 1));
  const layerBar = ([first, last], worker) => h("div", { class: "meter" }, h("div", {
    colour: series(workers.indexOf(worker)),
    style: { marginLeft: `${(100 * first) / layerCount}%`, width: `${(100 * (last + 1 - first)) / layerCount}%` },
  }));
  return [
    section("workers", "Workers", workers.length ? "" : "None has joined", workers.length > 0 && table([
      { title: "Worker", value: (x) => x.name },
      { title: "Device", value: (x) => x.device },
      { title: "Memory", value: (x) => x.used_bytes, show: (used, x) => `${size(used)} of ${size(x.memory_bytes)}` },
      { title: "Layers", value: (x) => x.layers, show: layerRange },
      { title: "", isWide: true, value: (x) => x.layers ?? x.unused, show: (value, x) => (x.layers ? layerBar(value, x) : value) },
    ], workers)),
    links.length > 0 && section("links", "Links", "As the workers measured them", table([
      { title: "From", value: (x) => x.source },
      { title: "To", value: (x) => x.target ?? "scheduler" },
      { title: "Latency", value: (x) => x.latency_ns, show: duration },
      { title: "Bandwidth", value: (x) => x.bytes_per_s, show: (rate) => `${size(rate)}/s` },
      { title: "Address", value: (x) => x.address ?? x.problem },
    ], links)),
  ];
}

function phaseSections({ phases, clock_accuracy: accuracy }) {
  const names = Object.keys(phases);
  const holder = h("div");
  const picker = choices(names.map(capitalised), (index) => {
    const phase = phases[names[index]];
    show(holder, breakdownSection(phase), timelineSection(phase, accuracy, false));
  }, Math.max(0, names.indexOf(chosenPhase)));
  [...picker.children].forEach((button, index) => button.addEventListener("click", () => (chosenPhase = names[index])));
  return [h("nav", {}, picker, h("span", { class: "soft" }, "From the latest steps")), holder];
}

function livePage({ model, ready, cluster, dropped_events: dropped, timing }) {
  const rate = (counts) => figure(sum(counts.slice(-RATE_SECONDS), (count) => count) / RATE_SECONDS);
  const { serving } = cluster;
  const hasSteps = timing && Object.keys(timing.phases).length > 0;
  return [
    masthead("Lahar live", model, `${ready ? "Serving" : "Not ready"}, with ${counted(cluster.workers.length, "worker")}`, [
      timing && [rate(timing.generated), "generated tokens/s"],
      timing && [rate(timing.processed), "tokens/s with prompts"],
      serving && [figure(serving.running), "running"],
      serving && [figure(serving.waiting), "waiting"],
      serving?.kv_tokens && [percent((100 * serving.kv_tokens_used) / serving.kv_tokens), "KV cache used"],
    ]),
    dropped > 0 && h("p", { class: "warning" }, `The timing log has dropped ${counted(dropped, "event")}.`),
    timing && throughputSection(timing),
    workersSection(cluster),
    hasSteps ? [findingsSection(timing, false), phaseSections(timing)]
      : section("findings", "No steps yet", "Send a request to see where its time goes"),
  ];
}

function keyForm(wasRefused) {
  const input = h("input", { type: "password", "aria-label": "API key", autocomplete: "off", required: "", pattern: "[!-~]+" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, input.value);
    refresh();
  };
  return [
    masthead("Lahar live", "This service needs its API key", "It is kept in this tab only", []),
    section("key", "API key", wasRefused ? "That key was refused" : "",
      h("form", { onsubmit: submit }, input, h("button", {}, "Open"))),
  ];
}

async function refresh() {
  const main = document.querySelector("main");
  const key = sessionStorage.getItem(KEY);
  try {
    if (!document.hidden) {
      const response = await fetch("live", { headers: key ? { Authorization: `Bearer ${key}` } : {} });
      if (response.status === 401) {
        sessionStorage.removeItem(KEY);
        show(main, keyForm(key !== null));
        return;
      }
      const body = await response.json();
      if (!response.ok) throw new Error(body.error.message);
      show(main, livePage(body));
    }
  } catch (error) {
    document.getElementById("offline")?.remove();
    main.prepend(h("p", { id: "offline", class: "warning" }, `The service is not answering: ${error.message}`));
  }
  setTimeout(refresh, POLL_MS);
}

refresh();
