// Formats and helpers for the other scripts. A trace's text only ever becomes text nodes, never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const count = new Intl.NumberFormat("en-US").format;
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const clamp = (number, least, most) => Math.max(least, Math.min(number, most));
const place = (line) => (line ? `${report.place_name} ${count(line)}` : "before the recording");

function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${Number((size / 1024 ** power).toFixed(2))} ${units[power]}`;
}

function duration(microseconds) {
  return microseconds < 1e6 ? `${(microseconds / 1e3).toFixed(1)} ms` : `${(microseconds / 1e6).toFixed(2)} s`;
}

/** Returns the index of the first number in `sorted` that is at least `wanted`, or else the last index. */
function indexFrom(sorted, wanted) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

/** Runs the action for a key, if there is one, in place of what the browser would do. */
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

function showTips(element, describe) {
  const tip = byId("tip");
  element.addEventListener("pointerleave", () => (tip.hidden = true));
  element.addEventListener("pointermove", (event) => {
    const box = element.getBoundingClientRect();
    tip.textContent = describe(event.clientX - box.left, event.clientY - box.top, event.target) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 10)}px`;
  });
}

/** Keeps `canvas` drawn at its size, and returns a function that redraws it. `draw` returns the source of its tips. */
function chart(canvas, draw) {
  let describe;
  const redraw = () => {
    const { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    describe = draw(pen, width, height);
  };
  redraw();
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  showTips(canvas, (x, y) => describe(x, y));
  return redraw;
}
