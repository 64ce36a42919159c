// The findings, and the parts of a gap between tokens.

const FINDINGS_OPEN = 4;

function findingsSection(timing, isFolded = true) {
  const item = (finding, index) => h("li", { "data-kind": finding.kind },
    h("div", { class: "rank" }, index + 1),
    h("div", {}, h("h3", {}, finding.title), h("p", { class: "soft" }, finding.advice)),
    finding.share_pct > 0 && h("div", { class: "stake" },
      h("b", {}, percent(finding.share_pct)), ` of ${finding.phase}`,
      meter(finding.share_pct / 100),
      h("span", { class: "soft" }, `${duration(finding.at_stake_ns)} over the run`)));
  const items = timing.findings.map(item);
  const rest = isFolded ? items.slice(FINDINGS_OPEN) : [];
  return section("findings", "Findings", "Most time first. Times in the text are for one step",
    timing.headline && h("p", { class: "headline" }, timing.headline),
    items.length ? h("ol", { class: "findings" }, items.slice(0, FINDINGS_OPEN)) : h("p", {}, timing.no_findings),
    rest.length > 0 && h("details", {}, h("summary", {}, `${rest.length} more`), h("ol", { class: "findings" }, rest)),
    timing.caveats.map((text) => h("p", { class: "warning" }, text)));
}

function breakdownSection(phase) {
  const { gaps } = phase;
  if (!gaps) return null;
  const parts = gaps.parts.map((part, at) => ({ ...part, label: gaps.labels[at] }));
  const rows = gaps.rows.map(([kind, label, ns]) => ({ kind, label, ns_per_gap: ns, share_pct: (100 * ns) / gaps.mean_ns }));
  const stack = (list, value) => h("div", { class: "stack" },
    list.filter((part) => value(part) > 0).map((part) => h("div", {
      class: part.kind,
      colour: part.kind,
      style: { flexGrow: value(part) },
      tip: [part.label, duration(value(part))],
    }, value(part) >= 0.12 * sum(list, value) && part.label)));
  const hidden = parts.filter((part) => part.hidden_ns_per_gap > 0);
  hidden.sort((a, b) => b.hidden_ns_per_gap - a.hidden_ns_per_gap);
  const hiddenNames = hidden.slice(0, 4).map((part) => `${part.label} ${duration(part.hidden_ns_per_gap)}`);
  return section("breakdown", "Critical path", gaps.lengths,
    stack(rows, (part) => part.ns_per_gap),
    table([
      { title: "Part", value: (x) => x.label, show: (label, x) => [swatch(x.kind), label] },
      { title: "Time a step", value: (x) => x.ns_per_gap, show: duration },
      { title: "Share", value: (x) => x.share_pct, show: percent },
      { title: "", isWide: true, value: (x) => x.share_pct, show: (pct, x) => meter(pct / 100, x.kind) },
    ], rows),
    hidden.length > 0 && h("p", { class: "note" },
      h("b", {}, `Other work, done meanwhile: ${duration(sum(hidden, (part) => part.hidden_ns_per_gap))} a step. `),
      `It delayed nothing. The largest parts: ${hiddenNames.join(", ")}.`),
    h("p", { class: "note" }, phase.accuracy.join(" ")));
}
