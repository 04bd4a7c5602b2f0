// The view of several runs: how each one is doing, the settings that differ, and their charts overlaid.

import { REFRESH_MS, get, here, link } from "./api.js";
import { runLabel } from "./chart.js";
import { h, refresh, sentence, table } from "./dom.js";
import { Figures, comparedSections, taskMenu, tasksOf } from "./figures.js";
import * as format from "./format.js";
import { resultCharts, resultTable } from "./results.js";

export function comparisonView(sources) {
  const list = h("div");
  const menu = h("div");
  const [folderCharts, outputCharts] = [new Figures(), new Figures()];
  const [folderTables, outputTables] = [h("div"), h("div")];
  const parts = [list, menu, folderTables, folderCharts.element, outputTables, outputCharts.element];
  return {
    title: "Compare",
    element: h("div", {}, h("h1.unseen", {}, "Compare"), parts),
    async load({ task = "" }) {
      const read = async (about, index) => ({
        about,
        run: index + 1,
        ...(await get("overview", { run: index + 1 })),
      });
      const runs = await Promise.all(sources.map(read));
      const { settings, results } = await get("comparison");
      return () => {
        const [folders, outputs] = ["training", "output"].map((kind) =>
          runs.filter((one) => one.about.kind === kind),
        );
        const points = folders.flatMap((folder) => Object.values(folder.series).flat());
        const outputTasks = Object.keys(results).filter(Boolean);
        refresh(list, h("ul.card.runs", {}, runs.map(runItem)));
        refresh(menu, taskMenu([...new Set([...tasksOf(points), ...outputTasks])]));
        refresh(folderTables, settingsTable("settings", folders, settings.training));
        folderCharts.update(comparedSections(folders, task));
        refresh(
          outputTables,
          settingsTable("options", outputs, settings.output),
          Object.hasOwn(results, task) && resultTable(outputs, results, task),
        );
        outputCharts.update(Object.hasOwn(results, task) ? [resultCharts(outputs, results[task], task)] : []);
        return runs.every((one) => one.complete) ? REFRESH_MS : 0;
      };
    },
  };
}

/** Return the menu that goes to the same view of another run. */
export function runMenu(sources, run) {
  const onchange = (event) => {
    const { view, params } = here();
    const { after, until, offset, ...filters } = view === "group" ? {} : params; // pages are one run's own
    location.hash = link(view && "groups", filters, event.target.value);
  };
  const option = (about, index) =>
    h("option", { value: index + 1, selected: index + 1 === Number(run) }, `${index + 1} · ${about.title}`);
  return h("select", { id: "run-menu", "aria-label": "Run", onchange }, sources.map(option));
}

function runItem({ run, about, series, progress, problems, notices, complete }) {
  const rows = about.kind === "output" && format.count(series.output.at(-1)?.end ?? 0, "row");
  const state = progress ?? (rows && (complete ? `${rows}.` : `Still reading: ${rows} so far…`));
  const problem = ({ text, filter }, index) =>
    h(
      `p.${filter ? "warning" : "bad"}`,
      {},
      sentence(text),
      filter && [
        " ",
        h("a", { id: `problem-${run}-${index}`, href: link("groups", filter, run) }, "Read them"),
      ],
    );
  return h(
    "li",
    {},
    h("a", { id: `run-${run}`, href: link("", {}, run) }, runLabel(run, about.title)),
    h(
      "div",
      {},
      state && h("p.muted", {}, state),
      problems.map(problem),
      notices.map((text) => h("p.warning", {}, text)),
    ),
  );
}

function settingsTable(id, runs, { differing, are_known: areKnown }) {
  if (runs.length < 2) return null;
  const lines = (texts) => (texts.length ? texts.map((text) => h("p", {}, text)) : "–");
  const column = ({ run, about }, index) => ({
    title: runLabel(run, about.title),
    cell: ([, cells]) => (areKnown[index] ? h("div.setting", {}, lines(cells[index])) : "?"),
  });
  const rows = Object.entries(differing);
  const unknown = runs.filter((_, index) => !areKnown[index]).map(({ about }) => about.title);
  const hint = [
    !rows.length && runs.length - unknown.length > 1 && "None of those that were recorded. ",
    unknown.length > 0 && `No settings were recorded for ${unknown.join(", ")}.`,
  ];
  return [
    h("div.heading", {}, h("h2", {}, `${format.capital(id)} that differ`), h("span.muted", {}, hint)),
    rows.length > 0 &&
      h("div.sides", {}, table(id, [{ title: "Name", cell: ([name]) => name }, ...runs.map(column)], rows)),
  ];
}
