// What the user has picked and searched for, and what each site holds at that moment.

const { frames, sites } = report;
const { calls: charted, points, shares, lives } = report.history;
const libraryFrames = new Set(report.library_frames);

const state = {
  /** An index into `shares.moments`. */
  picked: -1,
  query: "",
  frameMatches: frames.map(() => true),
  siteMatches: sites.map(() => true),
  siteBytes: new Float64Array(sites.length),
  siteBlocks: new Float64Array(sites.length),
};
const listeners = { pick: [], search: [] };

function pick(index) {
  index = clamp(index, 0, shares.moments.length - 1);
  const [from, to] = [state.picked, index].map((at) => shares.ends[at] ?? 0);
  const sign = Math.sign(to - from);
  for (let change = Math.min(from, to); change < Math.max(from, to); change++) {
    state.siteBytes[shares.sites[change]] += sign * shares.bytes[change];
    state.siteBlocks[shares.sites[change]] += sign * shares.blocks[change];
  }
  state.picked = index;
  listeners.pick.forEach((listener) => listener());
}

function pickNear(moment) {
  const next = indexFrom(shares.moments, moment);
  pick(next - Number(moment - shares.moments[next - 1] < shares.moments[next] - moment));
}

function pickPeak() {
  const fullest = points.live.reduce((best, live, at) => (live > points.live[best] ? at : best), 0);
  pickNear(report.pool ? charted.end : (points.moments[fullest] ?? 0));
}

const pickedMoment = () => shares.moments[state.picked];
const matches = (text) => text.toLowerCase().includes(state.query);

function search(query) {
  state.query = query.trim().toLowerCase();
  state.frameMatches = frames.map(matches);
  state.siteMatches = sites.map((site) => site.frames.some((frame) => state.frameMatches[frame]));
  listeners.search.forEach((listener) => listener());
}

/** Returns a frame without the folders of its file. */
const brief = (frame) => frames[frame].replace(/ \([^()]*[/\\]([^/\\]*\))$/, " ($1");
const siteName = (site) => brief(sites[site].name);
const stackText = (site) => sites[site].frames.map((frame) => frames[frame]).join("\n");

/** Dark text is readable on each of these. The names that hold most at the peak get different ones. */
const PALETTE = ["#7fb0f5", "#f2b950", "#5fc9a4", "#e3a0c6", "#b5a6ee", "#f29a76", "#a9cf6b", "#74cfe0", "#d9c39a"];
const ranks = new Map();

function rankNames() {
  const sums = new Map();
  sites.forEach(({ name }, site) => sums.set(name, (sums.get(name) ?? 0) + state.siteBytes[site]));
  [...sums.keys()].sort((a, b) => sums.get(b) - sums.get(a)).forEach((name, rank) => ranks.set(name, rank));
}

const paletteIndex = (name) => ranks.get(name) % PALETTE.length;
