// A flame graph of what is live at the picked moment, with callers above what they call.

const FLAME_ROW = 20;
const NARROWEST_BOX = 0.003;
const MOST_BOXES = 1500;

/** Returns the nodes of the call tree, each after its parent. A node's `sites` end there. */
function callTree(hasLibraries) {
  const node = (parent, frame) => ({ parent, frame, children: new Map(), sites: [], depth: parent ? parent.depth + 1 : 0 });
  const nodes = [node(null, -1)];
  sites.forEach((site, number) => {
    const isShown = (frame) => hasLibraries || libraryFrames.has(site.name) || !libraryFrames.has(frame);
    const step = (parent, frame) => {
      if (!parent.children.has(frame)) parent.children.set(frame, nodes[nodes.push(node(parent, frame)) - 1]);
      return parent.children.get(frame);
    };
    site.frames.filter(isShown).reduceRight(step, nodes[0]).sites.push(number);
  });
  return nodes;
}

function showFlame() {
  const [graph, libraries] = [byId("flame"), byId("libraries")];
  const nodeOf = new WeakMap();
  let [nodes, top, focused, rows] = [];
  const name = (node) => (node.parent ? frames[node.frame] : "all");
  const amount = (node) => `${bytes(node.bytes)} in ${counted(node.blocks, "block")}, ${percent(node.bytes, nodes[0].bytes)}`;

  function weigh() {
    for (const node of nodes) node.bytes = node.blocks = node.matching = 0;
    for (let at = nodes.length - 1; at >= 0; at--) {
      const node = nodes[at];
      for (const site of node.sites) {
        node.bytes += state.siteBytes[site];
        node.blocks += state.siteBlocks[site];
        node.matching += state.siteMatches[site] && state.siteBlocks[site];
      }
      if (!node.parent) continue;
      node.parent.bytes += node.bytes;
      node.parent.blocks += node.blocks;
      node.parent.matching += node.matching;
    }
  }

  function box(node, left, width) {
    const text = node.parent ? brief(node.frame) : "all";
    const element = add(graph, "button", width > 0.015 ? `${text} · ${bytes(node.bytes)}` : "");
    element.classList.toggle("match", Boolean(state.query && node.parent && state.frameMatches[node.frame]));
    element.classList.toggle("dim", !node.matching);
    Object.assign(element, { tabIndex: -1, ariaLabel: `${text}, ${amount(node)}` });
    Object.assign(element.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${FLAME_ROW * node.depth}px` });
    if (ranks.has(node.frame)) element.style.background = PALETTE[paletteIndex(node.frame)];
    nodeOf.set(element, Object.assign(node, { element }));
    (rows[node.depth] ??= []).push(node);
  }

  function draw() {
    const hadFocus = graph.contains(document.activeElement);
    while (top.parent && !top.blocks) top = top.parent;
    graph.replaceChildren();
    rows = [];
    for (let caller = top.parent; caller; caller = caller.parent) box(caller, 0, 1);
    // Row by row, so that the bound on boxes cuts off the deepest.
    const queue = [[top, 0]];
    for (let [node, left] of queue) {
      box(node, left, node.bytes / top.bytes || 1);
      const wide = [...node.children.values()].filter((child) => child.blocks && child.bytes >= NARROWEST_BOX * top.bytes);
      for (const child of wide.sort((a, b) => b.bytes - a.bytes).slice(0, MOST_BOXES - queue.length)) {
        queue.push([child, left]);
        left += child.bytes / top.bytes;
      }
    }
    graph.style.height = `${FLAME_ROW * rows.length}px`;
    focused = focused.element?.isConnected ? focused : top;
    focused.element.tabIndex = 0;
    if (hadFocus) focused.element.focus();
  }

  function focus(node) {
    if (!node) return;
    focused.element.tabIndex = -1;
    focused = node;
    Object.assign(node.element, { tabIndex: 0 }).focus();
  }

  function zoom(node) {
    top = focused = node;
    draw();
  }

  function rebuild() {
    nodes = callTree(libraries.checked);
    weigh();
    zoom(nodes[0]);
  }

  const beside = (step) => rows[focused.depth][rows[focused.depth].indexOf(focused) + step];
  onKeys(graph, {
    ArrowLeft: () => focus(beside(-1)),
    ArrowRight: () => focus(beside(1)),
    ArrowUp: () => focus(focused.parent),
    ArrowDown: () => focus(rows[focused.depth + 1]?.find((node) => node.parent === focused)),
    Escape: () => zoom(nodes[0]),
  });
  const describe = (node) => node && `${name(node)}\n${amount(node)}`;
  graph.addEventListener("click", ({ target }) => nodeOf.has(target) && zoom(nodeOf.get(target)));
  graph.addEventListener("focusin", ({ target }) => (byId("frame").textContent = describe(nodeOf.get(target))));
  graph.addEventListener("focusout", () => (byId("frame").textContent = ""));
  showTips(graph, (x, y, target) => describe(nodeOf.get(target)));
  libraries.addEventListener("change", rebuild);
  libraries.parentElement.hidden = !libraryFrames.size;
  [listeners.pick, listeners.search].forEach((list) => list.push(() => (weigh(), draw())));
  rebuild();
}
