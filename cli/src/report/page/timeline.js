// Memory over the calls. The large blocks lie on each other, oldest lowest, so each block's life is a band.

const AXIS = { left: 68, top: 16, bottom: 22 };
const FEWEST_CALLS_SHOWN = 8;

function showTimeline() {
  const canvas = byId("timeline");
  const view = { from: charted.start, to: charted.end };
  const span = () => view.to - view.from;
  const plotWidth = () => Math.max(1, canvas.clientWidth - AXIS.left);
  const callAt = (x) => view.from + ((x - AXIS.left) * span()) / plotWidth();
  const xOf = (call) => AXIS.left + ((call - view.from) * plotWidth()) / span();
  const pointAt = (call) => clamp(Math.floor((call - charted.start) / report.history.stride), 0, points.live.length - 1);
  const when = (point) => (report.microseconds ? ` · ${duration(points.microseconds[point])}` : "");
  const bands = document.createElement("canvas");
  const [starts, ends, sizes, lifeSites, lines] = [0, 1, 2, 3, 4].map((at) => Float64Array.from(lives.blocks, (life) => life[at]));
  let [chosen, drag, isStale, plot] = [-1, null, true, null];
  let blockAt = () => -1;

  /** Returns the fullest point in each column of pixels. */
  function columnPoints(width) {
    return Array.from({ length: width }, (_, column) => {
      const [from, to] = [column, column + 1].map((edge) => view.from + (edge * span()) / width);
      let fullest = pointAt(from);
      for (let at = fullest + 1, end = pointAt(to); at < end; at++) if (points.live[at] > points.live[fullest]) fullest = at;
      return fullest;
    });
  }

  /** Paints the bands pixel by pixel, which takes the same time at any zoom. */
  function paintBands(width, height) {
    const columns = columnPoints(width);
    const moments = Float64Array.from(columns, (point) => points.moments[point]);
    const most = columns.reduce((most, at) => Math.max(most, points.live[at], report.held[at] ?? 0), 4);
    const owners = new Int32Array(width * height).fill(-1);
    const [stacked, scale] = [new Float64Array(width), height / most];
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    // A pixel's bytes are red, green, blue and opacity. Neighbours differ in opacity, so that equal colours stay apart.
    const pixel = (hex, opacity) => new Uint32Array(Uint8Array.of(...hex.match(/\w\w/g).map((pair) => parseInt(pair, 16)), opacity).buffer)[0];
    const shades = PALETTE.map((hex) => [pixel(hex, 255), pixel(hex, 200), pixel(hex, 45)]);
    const [rest, marked] = [pixel(colour("rest"), state.query ? 70 : 255), pixel(colour("ink"), 255)];
    const fill = (column, from, to, value, owner) => {
      for (let row = height - Math.round(to * scale), end = height - Math.round(from * scale); row < end; row++) {
        pixels[row * width + column] = value;
        owners[row * width + column] = owner;
      }
    };
    for (let block = 0; block < starts.length && starts[block] <= moments[width - 1]; block++) {
      if (ends[block] <= moments[0]) continue;
      const [site, size, end] = [lifeSites[block], sizes[block], ends[block]];
      const value = block === chosen ? marked : shades[paletteIndex(sites[site].name)][state.siteMatches[site] ? block % 2 : 2];
      for (let column = indexFrom(moments, starts[block]); column < width && moments[column] < end; column++) {
        fill(column, stacked[column], (stacked[column] += size), value, block);
      }
    }
    columns.forEach((point, column) => fill(column, stacked[column], points.live[point], rest, -1));
    Object.assign(bands, { width, height }).getContext("2d").putImageData(image, 0, 0);
    blockAt = (x, y) => owners[Math.floor(y - AXIS.top) * width + Math.floor(x - AXIS.left)] ?? -1;
    return { columns, most };
  }

  function draw(pen, width, height) {
    const [bottom, innerWidth, innerHeight] = [height - AXIS.bottom, plotWidth(), height - AXIS.bottom - AXIS.top];
    const key = `${width} ${colour("ink")}`;
    if (isStale || plot.key !== key) plot = { ...paintBands(innerWidth, innerHeight), key };
    isStale = false;
    const y = (size) => bottom - (innerHeight * size) / plot.most;
    const label = (text, atX, atY, textAlign) => Object.assign(pen, { textAlign, fillStyle: colour("quiet") }).fillText(text, atX, atY);
    for (let size = 0; size <= plot.most; size += 2 ** Math.ceil(Math.log2(plot.most / 6))) {
      Object.assign(pen, { fillStyle: colour("rule") }).fillRect(AXIS.left, Math.round(y(size)), width, 1);
      label(bytes(size), AXIS.left - 8, y(size) + 4, "right");
    }
    const ticks = width < 700 ? 1 : Math.min(4, Math.floor(span()));
    for (let tick = 0; tick <= ticks; tick++) {
      const call = Math.round(view.from + (span() * tick) / ticks);
      const align = tick === 0 ? "left" : tick < ticks ? "center" : "right";
      label(`call ${count(call)}${when(pointAt(call - 1))}`, clamp(xOf(call), AXIS.left, width), height - 4, align);
    }
    Object.assign(pen, { imageSmoothingEnabled: false }).drawImage(bands, AXIS.left, AXIS.top);
    pen.beginPath();
    plot.columns.forEach((at, column) => at < report.held.length && pen.lineTo(AXIS.left + column, y(report.held[at])));
    Object.assign(pen, { strokeStyle: colour("held"), lineWidth: 2 }).stroke();
    const cursor = xOf(pickedMoment() - 0.5);
    if (cursor >= AXIS.left && cursor <= width) {
      Object.assign(pen, { fillStyle: colour("ink") }).fillRect(Math.min(cursor, width - 1) - 1, 2, 2, bottom - 2);
      label(pickedMoment() === report.peak_call ? "  peak  " : "", cursor, 11, cursor > width - 60 ? "right" : "left");
    }
    if (drag?.isMoved) Object.assign(pen, { fillStyle: "#2f6fde40" }).fillRect(drag.from, 0, drag.to - drag.from, bottom);
    return (x, atY) => {
      const [point, block] = [plot.columns[Math.floor(x - AXIS.left)], blockAt(x, atY)];
      if (point === undefined) return "";
      const holding = point < report.held.length ? `\nheld ${bytes(report.held[point])}` : "";
      const about = block < 0 ? "" : `\n\n${siteName(lifeSites[block])}\n${lifeText(block)}`;
      return `call ${count(points.moments[point])}${when(point)}\nlive ${bytes(points.live[point])}${holding}${about}`;
    };
  }

  function lifeText(block) {
    const end = ends[block] > report.calls ? "never freed" : `freed at call ${count(ends[block])}`;
    return `${bytes(sizes[block])}, allocated at call ${count(starts[block])} (${place(lines[block])}), ${end}`;
  }

  const redraw = chart(canvas, draw);
  let isQueued = false;
  function refresh(areBandsStale) {
    isStale ||= areBandsStale;
    if (!isQueued) requestAnimationFrame(() => ((isQueued = false), redraw()));
    isQueued = true;
  }

  function show(from, calls) {
    calls = Math.min(Math.max(calls, FEWEST_CALLS_SHOWN * report.history.stride), charted.end - charted.start);
    view.from = clamp(from, charted.start, charted.end - calls);
    view.to = view.from + calls;
    const range = `${Math.round(view.from)}..${Math.round(view.to)}`;
    const isThinned = shares.moments.length < charted.end - charted.start || lives.left_out;
    byId("shown").textContent = isThinned ? `This trace is thinned out. For more detail here, run gpuarena report with --calls ${range}.` : "";
    canvas.dataset.calls = range;
    refresh(true);
  }

  function zoom(factor, around = clamp(pickedMoment(), view.from, view.to)) {
    show(around - (around - view.from) / factor, span() / factor);
  }

  function choose(block) {
    chosen = block;
    byId("block").hidden = block < 0;
    byId("block").textContent = block < 0 ? "" : `${lifeText(block)}\n${stackText(lifeSites[block])}`;
    refresh(true);
  }

  function chooseNext(step) {
    const isCandidate = (block) => starts[block] <= pickedMoment() && pickedMoment() < ends[block] && state.siteMatches[lifeSites[block]];
    let block = (chosen < 0 && step < 0 ? starts.length : chosen) + step;
    while (block >= 0 && block < starts.length && !isCandidate(block)) block += step;
    choose(block < starts.length ? block : -1);
  }

  function move(direction, event) {
    const [before, calls] = [state.picked, span() / (event.shiftKey ? 10 : 200)];
    pickNear(pickedMoment() + direction * calls);
    if (state.picked === before) pick(before + direction);
  }

  const actions = {
    ArrowLeft: (event) => move(-1, event),
    ArrowRight: (event) => move(1, event),
    ArrowUp: () => chooseNext(1),
    ArrowDown: () => chooseNext(-1),
    Escape: () => choose(-1),
    Home: () => pick(0),
    End: () => pick(Infinity),
    PageUp: () => show(view.from - span() / 2, span()),
    PageDown: () => show(view.from + span() / 2, span()),
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
    0: () => show(0, Infinity),
    p: pickPeak,
  };
  onKeys(canvas, actions);
  document.querySelectorAll("button[data-key]").forEach((button) => button.addEventListener("click", actions[button.dataset.key]));

  const xIn = (event) => clamp(event.clientX - canvas.getBoundingClientRect().left, AXIS.left, canvas.clientWidth - 1);
  canvas.addEventListener("pointerdown", (event) => (drag = event.button ? null : { from: xIn(event) }));
  addEventListener("pointercancel", () => (drag = null));
  addEventListener("pointermove", (event) => {
    if (!drag) return;
    Object.assign(drag, { to: xIn(event), isMoved: Math.abs(xIn(event) - drag.from) > 4 });
    refresh(false);
  });
  addEventListener("pointerup", (event) => {
    if (drag?.isMoved) {
      show(callAt(Math.min(drag.from, drag.to)), Math.abs(callAt(drag.to) - callAt(drag.from)));
    } else if (drag) {
      pickNear(points.moments[plot.columns[Math.floor(drag.from - AXIS.left)]]);
      choose(blockAt(drag.from, event.clientY - canvas.getBoundingClientRect().top));
    }
    drag = null;
  });
  const onWheel = (event) => {
    // A plain wheel scrolls the page, until the chart has the focus.
    const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!isSideways && !event.ctrlKey && document.activeElement !== canvas) return;
    event.preventDefault();
    if (isSideways) show(view.from + (event.deltaX * span()) / plotWidth(), span());
    else zoom(2 ** (-event.deltaY / (event.deltaMode ? 10 : 250)), callAt(xIn(event)));
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });

  listeners.search.push(() => refresh(true));
  listeners.pick.push(() => {
    if (pickedMoment() < view.from || pickedMoment() > view.to) show(pickedMoment() - span() / 2, span());
    refresh(false);
  });
  byId("left_out").hidden = !lives.left_out;
  show(0, Infinity);
}
