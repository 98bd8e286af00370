// Puts the page together, and leaves out each part that has nothing to say.

function showFigures() {
  const { calls, microseconds, peak_live, peak_held, smallest_limit, never_freed, pool } = report;
  const what = pool ? `a snapshot of ${counted(calls, "block")}` : counted(calls, "call");
  document.title = `${report.trace}: gpuarena report`;
  byId("trace").textContent = report.trace;
  byId("about").textContent =
    `${what}${microseconds ? ` over ${duration(microseconds)}` : ""} · gpuarena ${report.gpuarena}` +
    (report.options && !pool ? ` · replayed with ${report.options}` : "");
  const figure = (name, size, detail) => {
    const box = add(byId("figures"), "div");
    add(box, "dt", name);
    add(box, "dd", size === null ? "unknown" : bytes(size), "figure");
    add(box, "dd", size === null ? "see the note below" : detail);
  };
  if (pool) {
    figure("Live", peak_live, "as requested");
    figure("Held", pool.held, `${percent(peak_live, pool.held)} of it live`);
    figure("Waiting", pool.waiting, "freed, and still in use");
    figure("Limit", pool.limit, `${percent(pool.held, pool.limit)} of it held`);
  } else {
    figure("Peak live", peak_live, `at call ${count(report.peak_call)}, ${place(report.peak_line)}`);
    figure("Peak held", peak_held, `${percent(peak_live, peak_held)} of it live at the peak`);
    figure("Smallest limit", smallest_limit, `completes with limit=${smallest_limit / 2 ** 20}MiB`);
    figure("Never freed", total(never_freed, "bytes"), counted(total(never_freed, "blocks"), "block"));
  }
  if (report.peak_pinned) figure(pool ? "Pinned" : "Peak pinned", report.peak_pinned, "host memory, not in the charts");
  report.notes.forEach((note) => add(byId("notes"), "li", note));
}

function showIf(isWanted, id, show) {
  if (isWanted) show(byId(id));
  else byId(id).remove();
}

const atPeak = report.pool ? "Live" : "At the peak";
pickPeak();
rankNames();
showFigures();
showIf(report.pool?.failure, "failure", (element) => (element.textContent = report.pool.failure));
showIf(report.peak_live && !report.pool, "over_time", showTimeline);
showIf(report.peak_live, "live", () => {
  showFlame();
  showLiveSites();
  // Without call stacks, the tables at the peak have the same rows.
  byId("by_site").hidden = !report.has_call_stacks;
  byId("hint").hidden = report.has_call_stacks;
});
showIf(report.growing.length, "growing", showGrowth);
showIf(report.never_freed.rows.length && !report.pool, "never_freed", (section) => showHolders(section, report.never_freed, "block", true));
showIf(report.map.length, "addresses", (section) => {
  section.querySelector("h2").textContent = `${atPeak}, by address`;
  showMap();
});
for (const heading of ["label", "tag", "size", "stream"].filter((heading) => report[`by_${heading}`].rows.length > 1)) {
  const section = Object.assign(add(byId("holders"), "section"), { id: `by_${heading}` });
  add(section, "h2", `${atPeak}, by ${heading}`);
  showHolders(section, report[section.id], heading, false);
}
byId("search").addEventListener("input", (event) => search(event.target.value));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
});
