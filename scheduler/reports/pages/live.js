// The page of a running service. It holds no data of its own, and asks for some every few seconds.

const POLL_MS = 2000;
const PATIENCE_MS = 4000;
const RATE_SECONDS = 3;
const KEY = "lahar-api-key";

let chosenPhase = "decode";

const authorised = () => (sessionStorage.getItem(KEY) ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {});
const clockTime = (seconds) => new Date(1000 * seconds).toLocaleTimeString();

function throughputSection({ generated, processed }) {
  const peak = Math.max(1, ...generated);
  return section("throughput", "Tokens a second", `Generated, over the last minute. The most was ${figure(Math.max(...generated))}`,
    h("div", { class: "bars", role: "img", "aria-label": "Tokens a second" }, generated.map((count, at) => h("div", {
      class: count ? "filled" : undefined,
      style: { height: `${(100 * count) / peak}%` },
      tip: [`${generated.length - at} s ago`, `${figure(count)} generated, ${figure(processed[at])} processed`],
    }))));
}

function eventsSection(events) {
  return events.length > 0 && section("events", "Events", "The latest first",
    h("ul", { class: "events scroll" }, [...events].reverse().map((event) => h("li", { "data-kind": event.kind },
      h("span", { class: "soft" }, clockTime(event.time)), h("b", {}, capitalised(event.kind)), h("span", {}, event.text)))));
}

function requestsSection(requests) {
  const time = (title, key) => ({ title, value: (x) => x[key] * 1e6, show: duration });
  const pause = (ns, x) => (ns ? `${duration(ns)} (${counted(x.preemptions, "preemption")}, ${counted(x.moves, "move")})` : "none");
  return requests.length > 0 && section("requests", "Requests", "The latest first", table([
    { title: "Ended", value: (x) => `${clockTime(x.time)} ${x.outcome}` },
    time("Preparing", "prepare_ms"),
    time("Queue", "queue_ms"),
    { title: "Cached tokens", value: (x) => x.cache_n, show: figure },
    { title: "New tokens", value: (x) => x.prompt_n, show: figure },
    time("Prefill", "prompt_ms"),
    { title: "Answer's tokens", value: (x) => x.predicted_n, show: figure },
    time("Decode", "predicted_ms"),
    { ...time("Paused", "paused_ms"), show: pause },
  ], [...requests].reverse()));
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

function header({ model, ready, cluster: { serving, workers }, timing }) {
  const rate = (counts) => figure(sum(counts.slice(-RATE_SECONDS), (count) => count) / RATE_SECONDS);
  return masthead("Lahar live", model, `${ready ? "Serving" : "Not ready"}, with ${counted(workers.length, "worker")}`, [
    timing && [rate(timing.generated), "generated tokens/s"],
    timing && [rate(timing.processed), "tokens/s with prompts"],
    serving && [figure(serving.running), "running"],
    serving && [figure(serving.waiting), "waiting"],
    serving?.kv_tokens && [percent((100 * serving.kv_tokens_used) / serving.kv_tokens), "KV cache used"],
  ]);
}

/** The content of each slot below the chat box. */
function sections({ cluster, requests, dropped_events: dropped, timing }) {
  const hasSteps = timing && Object.keys(timing.phases).length > 0;
  const waiting = cluster.serving?.running || cluster.serving?.waiting
    ? section("findings", "Waiting for steps", "A request is under way, and none has finished on these workers")
    : section("findings", "No steps yet", "Send a request to see where its time goes");
  return [
    dropped > 0 && h("p", { class: "warning" }, `The timing log has dropped ${counted(dropped, "event")}.`),
    timing && throughputSection(timing),
    hasSteps ? findingsSection(timing, false) : waiting,
    eventsSection(cluster.events),
    workersSection(cluster),
    requestsSection(requests),
    hasSteps && phaseSections(timing),
  ];
}

function keyForm(wasRefused) {
  const input = h("input", { type: "password", "aria-label": "API key", autocomplete: "off", required: "" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, input.value.replace(/[^!-~]/g, ""));
    refresh();
  };
  return [
    masthead("Lahar live", "This service needs its API key", "It is kept in this tab only", []),
    section("key", "API key", wasRefused ? "That key was refused" : "",
      h("form", { onsubmit: submit }, input, h("button", {}, "Open"))),
  ];
}

const main = document.querySelector("main");
const banner = h("p", { id: "offline", role: "alert", hidden: "" });
const [head, chat, slots] = [h("div"), chatSection(() => latest), []];
let latest;
let answeredAt;

function showAnswer(body) {
  [latest, answeredAt, banner.hidden] = [body, Date.now(), true];
  if (!head.isConnected) show(main, banner, head, chat, slots);
  update(head, header(body));
  sections(body).forEach((content, at) => update((slots[at] ??= main.appendChild(h("div"))), content));
}

/** The header must not go on saying that it serves. */
function showSilence(error) {
  const since = answeredAt ? ` since ${clockTime(answeredAt / 1000)}, so this page is out of date` : "";
  show(banner, `The service has not answered${since}. ${error.name === "TimeoutError" ? "" : error.message}`);
  banner.hidden = false;
  if (!banner.isConnected) main.prepend(banner);
  if (latest) show(head, masthead("Lahar live", latest.model, "No answer", []));
}

async function refresh() {
  try {
    if (!document.hidden) {
      const response = await fetch("live", { headers: authorised(), signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status === 401) {
        show(main, keyForm(sessionStorage.getItem(KEY) !== null));
        sessionStorage.removeItem(KEY);
        return;
      }
      const body = await response.json();
      if (!response.ok) throw new Error(body.error.message);
      showAnswer(body);
    }
  } catch (error) {
    showSilence(error);
  }
  setTimeout(refresh, POLL_MS);
}

refresh();
