// The view of several runs: their charts overlaid, and the settings in which they differ.

import { here, link } from "./api.js";
import { h } from "./dom.js";

export function comparisonView(sources) {
  const item = (about, index) => h("li", {}, h("a", { href: link("", {}, index + 1) }, about.title));
  return { title: "Compare", element: h("ol", {}, sources.map(item)), load: async () => () => null };
}

/** Return the menu that goes to the same view of another run. */
export function runMenu(sources, run) {
  const onchange = (event) => {
    const { view, params } = here();
    location.hash = link(view && "groups", view === "groups" ? params : {}, event.target.value);
  };
  const option = (about, index) =>
    h("option", { value: index + 1, selected: index + 1 === Number(run) }, `${index + 1} · ${about.title}`);
  return h("select", { id: "run-menu", "aria-label": "Run", onchange }, sources.map(option));
}
