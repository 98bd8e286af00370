// The blocks at the peak, by address.

function showMap() {
  const nameOf = (cell) => sites[cell.site].name;
  const names = [...new Set(report.map.map(nameOf))].sort((a, b) => ranks.get(a) - ranks.get(b));
  const hasColour = (name) => ranks.get(name) < PALETTE.length;
  const colourOf = (name) => (hasColour(name) ? PALETTE[paletteIndex(name)] : colour("rest"));
  for (const name of [...names.filter(hasColour), ...(names.every(hasColour) ? [] : [null])]) {
    const entry = add(byId("legend"), "span");
    add(entry, "span", "", "key").style.background = colourOf(name);
    entry.append(name === null ? "other" : brief(name));
  }

  function draw(pen, width, height) {
    const rows = 8;
    const rowHeight = height / rows;
    const scale = (rows * width) / (report.map.at(-1).offset + report.map.at(-1).length);
    const paint = (start, end, fillStyle, globalAlpha) => {
      Object.assign(pen, { fillStyle, globalAlpha });
      for (let row = Math.floor(start / width); row * width < end; row++) {
        pen.fillRect(start - row * width, row * rowHeight, end - start, rowHeight - 3);
      }
    };
    const colours = new Map(names.map((name) => [name, colourOf(name)]));
    paint(0, rows * width, colour("panel"), 1);
    for (const cell of report.map) {
      const [start, length] = [cell.offset * scale, cell.length * scale];
      paint(start, start + (length > 4 ? length - 1 : length), colours.get(nameOf(cell)), state.siteMatches[cell.site] ? 1 : 0.18);
    }
    return (atX, atY) => {
      const offset = (Math.floor(atY / rowHeight) * width + atX) / scale;
      const cell = report.map.findLast((other) => other.offset <= offset);
      if (!cell || offset > cell.offset + cell.length + 1 / scale) return "";
      const what = `${bytes(cell.bytes)}${cell.blocks > 1 ? ` in ${counted(cell.blocks, "block")}` : ""}`;
      return `${siteName(cell.site)}\n${what} at ${cell.address}\n${place(cell.line)}`;
    };
  }

  listeners.search.push(chart(byId("map"), draw));
}
