// Builds elements. A string always becomes a text node, so no data is ever parsed as markup.

/** Return an element. `tag` may carry classes, as in "p.muted". An attribute `onclick` adds a listener. */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  return fill(document.createElement(name), classes, attributes, children);
}

/** The same for SVG. */
export function svg(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", name), classes, attributes, children);
}

function fill(element, classes, attributes, children) {
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

/** Give `region` new children, unless they are the same. The focus, scrolling and a selection stay. */
export function refresh(region, ...children) {
  const restoreSelection = rememberSelection(region);
  const next = region.cloneNode();
  next.append(...present(children));
  if (region.isEqualNode(next)) return;

  const focused = region.contains(document.activeElement) && document.activeElement.id;
  const offsets = [...region.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  region.replaceChildren(...next.childNodes);
  region.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(offsets[index] ?? [0, 0])));
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  restoreSelection?.();
}

/** If a selection ends in `region`, return a function that selects the same places in its new children. */
function rememberSelection(region) {
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset } = selection;
  if (selection.isCollapsed || !(region.contains(anchorNode) || region.contains(focusNode))) return null;
  const size = (node) => node.length ?? node.childNodes.length;
  const remember = (node, offset) => {
    const find = finder(region, node);
    const wasAtEnd = offset === size(node);
    return (found = find()) => found && [found, wasAtEnd ? size(found) : Math.min(offset, size(found))];
  };
  const ends = [remember(anchorNode, anchorOffset), remember(focusNode, focusOffset)];
  return () => {
    const places = ends.map((end) => end());
    if (places.every(Boolean)) selection.setBaseAndExtent(...places.flat());
  };
}

/** Return a function that finds what has taken a node's place: by id, or else by its order among its like. */
function finder(region, node) {
  if (node === region || !region.contains(node)) return () => node;
  const { id, nodeName, className } = node;
  if (id) return () => document.getElementById(id);
  const isAlike = (other) => !other.id && other.nodeName === nodeName && other.className === className;
  const index = [...node.parentNode.childNodes].filter(isAlike).indexOf(node);
  const findParent = finder(region, node.parentNode);
  return () => [...(findParent()?.childNodes ?? [])].filter(isAlike)[index];
}

export function onceInView(element, action) {
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    action();
  });
  observer.observe(element);
}

/** Return a sentence of ours, with its `commands` set as code. */
export function sentence(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** Return a red banner. A `command` for a shell follows its text, with a button that copies it. */
export function problemBanner(id, text, command) {
  const code = h("code.scroll", {}, command);
  const onclick = ({ target }) => {
    getSelection().selectAllChildren(code);
    // Unlike `navigator.clipboard`, this works on plain HTTP from another host.
    if (document.execCommand("copy")) target.textContent = "Copied";
  };
  const line = command && h("div.command", {}, code, h("button", { id: `copy-${id}`, onclick }, "Copy"));
  return h("div.banner.bad.problem", { id }, h("p", {}, text), line);
}

export function notices(texts) {
  return texts.filter(Boolean).map((text) => h("p.banner.warning", {}, text));
}

export function badge(text, tone = "plain") {
  return h(`span.badge.${tone}`, {}, text);
}

/** Return a table. A column is {title, cell(row), numeric}. `keyOf` tells a row that may move from the others. */
export function table(id, columns, rows, keyOf) {
  const kind = (column) => (column.numeric ? ".number" : "");
  const head = columns.map((column) => h(`th${kind(column)}`, { scope: "col" }, column.title));
  const line = (row) =>
    h(
      "tr",
      { id: keyOf && `${id}-${keyOf(row)}` },
      columns.map((column) => h(`td${kind(column)}`, { "data-title": column.title }, column.cell(row))),
    );
  const grid = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line)));
  return h("div.card.scroll", { id, tabindex: 0 }, grid);
}

/** Return a labelled menu. `options` is a list of [value, text]. */
export function menu(label, attributes, options) {
  const items = options.map(([value, text]) => h("option", { value }, text));
  return h("label", {}, h("span", {}, label), h("select", attributes, items));
}

/** Return a text with the occurrences of `search` marked. Any white space matches any other. */
export function marked(text, search) {
  if (!search?.trim()) return text;
  const words = search.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(`(${words.replace(/\s+/g, "\\s+")})`, "i");
  const parts = text.split(pattern, 2000); // more marks would be of no use
  const rest = text.slice(parts.join("").length);
  return [...parts.map((part, index) => (index % 2 ? h("mark", {}, part) : part)), rest];
}
