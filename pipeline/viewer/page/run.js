// The view of the whole run: what is wrong, its metrics, and for a live run its stages and workers.

import { REFRESH_MS, get, link } from "./api.js";
import { h, notices, refresh, sentence } from "./dom.js";
import { Figures, runSections, taskMenu, tasksOf } from "./figures.js";
import { diagnosis, failureList, flow, workerTable } from "./fleet.js";
import * as format from "./format.js";

const LATEST_FAILURES = { problem: "failed", limit: 8 };
const NO_FIGURES = {
  live: "No job has ended in this run. Start workers and submit jobs, or choose another `--run`.",
  output: "The file has no rows yet. They appear here as `rollstream run` writes them.",
  training: "No step has ended yet. The charts appear here after the first.",
};
const NO_HISTORY =
  "No metrics are kept yet. They appear as jobs leave their last stage, unless the workers have `--history-mib 0`.";

export function runView(about) {
  const figures = new Figures();
  const above = h("div");
  const hint = h("div");
  const below = h("div");
  return {
    title: "Run",
    element: h("div", {}, h("h1.unseen", {}, "Run"), above, hint, figures.element, below),
    async load({ task }) {
      const overview = await get("overview");
      const { status } = overview;
      const failures = status && (await get("groups", LATEST_FAILURES));
      return () => {
        const hasFigures = figures.update(runSections(about, overview.series, task));
        const hasWorked = Object.values(status?.stages ?? {}).some((stage) => stage.finished + stage.failed);
        refresh(
          above,
          status && diagnosis(status),
          problems(overview, hasFigures && !status),
          notices(overview.notices),
          overview.progress && h("p.muted", { id: "progress" }, overview.progress),
          status ? flow(status) : totals(overview),
        );
        refresh(
          hint,
          hasFigures || task
            ? chartsHeading(about, overview)
            : h("p.card.empty", {}, sentence(hasWorked ? NO_HISTORY : NO_FIGURES[about.kind])),
        );
        refresh(below, status && [workerTable(status), failureList(status, failures)]);
        return overview.complete ? REFRESH_MS : 0;
      };
    },
  };
}

function problems(overview, mayApprove) {
  if (!overview.problems.length) {
    const text = "No failures, reward errors or mass truncation in the latest metrics.";
    return mayApprove && overview.complete && !overview.notices.length && h("p.banner.good", {}, text);
  }
  return overview.problems.map(({ text, filter }, index) =>
    h(
      `p.banner.${filter ? "warning" : "bad"}`,
      {},
      sentence(text),
      filter && [" ", h("a", { id: `problem-${index}`, href: link("groups", filter) }, "Read them")],
    ),
  );
}

function totals({ totals: means }) {
  const tiles = [
    ["Mean reward", means.reward, format.number],
    ["Mean length", means.length, format.number],
    ["Truncated", means.truncated, format.percent],
    ["Sample errors", means.errors, format.percent],
    ["Failed jobs", means.failed, format.percent],
  ].filter(([, value]) => value != null);
  const tile = ([title, value, write]) => h("div.card", {}, h("dt", {}, title), h("dd", {}, write(value)));
  return tiles.length > 0 && h("dl.totals", {}, tiles.map(tile));
}

function chartsHeading(about, overview) {
  const over = { time: "over time", step: "over steps", row: "over rows, in the order that they finished" };
  const hint = overview.complete ? "Click a point to read its rollouts." : "Still reading the file…";
  const clients =
    overview.series.clients?.length > 0 && " Clients' jobs are those of `evaluate`, `run` and the gateway.";
  return h(
    "div.heading",
    {},
    h("h2", {}, `Metrics ${over[about.axis]}`),
    h("span.muted", {}, hint, clients && sentence(clients)),
    taskMenu(tasksOf(Object.values(overview.series).flat())),
  );
}
