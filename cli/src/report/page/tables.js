// The tables. The search filters their rows, and a row opens to show its call stack.

const MOST_SITE_ROWS = 100;
const allRows = (table) => (table.rest ? [...table.rows, { ...table.rest, site: undefined }] : table.rows);
const total = (table, field) => allRows(table).reduce((sum, row) => sum + row[field], 0);

/** Replaces the table in `section`. A row has a `name`, a `share`, its other `cells`, and perhaps a `site` to open. */
function fillTable(section, headings, rows) {
  section.querySelector(".rows")?.remove();
  const box = Object.assign(add(section, "div", "", "rows"), { tabIndex: 0, role: "group", ariaLabel: section.querySelector("h2").textContent });
  if (!rows.length) return add(box, "p", state.query ? "Nothing matches the search." : "No blocks.", "quiet");
  const table = add(box, "table");
  const head = add(table, "tr");
  headings.forEach((heading) => add(head, "th", heading));
  for (const { name, share, site, cells } of rows) {
    const row = add(table, "tr");
    const first = add(row, "td", "", name ? "" : "quiet");
    first.style.setProperty("--share", share);
    if (report.has_call_stacks && sites[site]?.frames.length > 1) {
      const details = add(first, "details");
      add(details, "summary", name);
      details.addEventListener("toggle", () => add(details, "pre", stackText(site)), { once: true });
    } else {
      first.append(name || `no ${headings[0]}`);
    }
    cells.forEach((cell) => add(row, "td").append(cell));
  }
}

function keepFilled(events, fill) {
  events.forEach((list) => list.push(fill));
  fill();
}

/** `hasSites` says that the blocks of a row have one site. */
function showHolders(section, table, heading, hasSites) {
  const whole = total(table, "bytes");
  const rowOf = ({ name, bytes: size, blocks, line, site }) => {
    const share = percent(size, whole);
    return { name, share, site: hasSites && site, cells: [bytes(size), share, count(blocks), line ? count(line) : "earlier"] };
  };
  const isShown = (holder) => matches(holder.name) || (hasSites && state.siteMatches[holder.site]);
  const headings = [heading, "size", "share", "blocks", `largest at ${report.place_name}`];
  keepFilled([listeners.search], () => fillTable(section, headings, allRows(table).filter(isShown).map(rowOf)));
}

/** Sums the sites by name, and opens each name to its largest stack. */
function showLiveSites() {
  keepFilled([listeners.pick, listeners.search], () => {
    const sums = new Map();
    let [whole, matching] = [0, 0];
    sites.forEach(({ name }, site) => {
      const size = state.siteBytes[site];
      whole += size;
      if (!state.siteBlocks[site] || !state.siteMatches[site]) return;
      matching += size;
      const sum = sums.get(name) ?? sums.set(name, { size: 0, blocks: 0, site }).get(name);
      Object.assign(sum, { size: sum.size + size, blocks: sum.blocks + state.siteBlocks[site] });
      if (size > state.siteBytes[sum.site]) sum.site = site;
    });
    const rows = [...sums.values()].sort((a, b) => b.size - a.size).slice(0, MOST_SITE_ROWS).map(({ size, blocks, site }) => {
      const share = percent(size, whole);
      return { name: frames[sites[site].name], share, site, cells: [bytes(size), share, count(blocks)] };
    });
    fillTable(byId("by_site"), ["site", "size", "share", "blocks"], rows);
    const moment = pickedMoment() === report.peak_call ? "the peak" : pickedMoment() === report.calls ? "the end" : "";
    const when = report.pool ? "" : ` at call ${count(pickedMoment())}${moment && `, ${moment}`}`;
    byId("moment").textContent = `Live${when}: ${bytes(whole)}`;
    byId("found").textContent = state.query ? `${bytes(matching)} of the live memory matches, ${percent(matching, whole)}` : "";
  });
}

function showGrowth() {
  const rowOf = ({ site, floors, bytes: size }) => {
    const [bars, most] = [add(document.createDocumentFragment(), "span", "", "bars"), Math.max(...floors)];
    floors.forEach((floor) => (add(bars, "span").style.height = percent(floor, most)));
    const share = percent(size, report.growing[0].bytes);
    return { name: frames[sites[site].name], share, site, cells: [bars, bytes(size), bytes(floors.at(-1))] };
  };
  const rows = () => report.growing.filter(({ site }) => state.siteMatches[site]).map(rowOf);
  keepFilled([listeners.search], () => fillTable(byId("growing"), ["site", "least held", "grew by", "to"], rows()));
}
