// The parts of a live run's view: its diagnosis, the flow of stages, the workers, and the jobs that failed.

import { groupLink, link } from "./api.js";
import { badge, h, problemBanner, table } from "./dom.js";
import * as format from "./format.js";

const ROUTE = ["episode", "generate", "reward", "reference", "split"];
const LATE_SECONDS = 5; // a worker reports at least once a second
const STILL_SECONDS = 30;

/** Show what `rollstream status` says of the run. The page adds no judgement of its own. */
export function diagnosis(status) {
  const banner = ({ kind, stage, text, command }) =>
    problemBanner(`${kind}-${stage ?? "run"}`, text, command);
  return [status.diagnosis.map(banner), h("p.banner.plain", { id: "summary" }, status.summary)];
}

export function flow(status) {
  const rank = (name) => ROUTE.indexOf(name.split(":")[0]);
  const used = Object.entries(status.stages)
    .filter(
      ([name, stage]) =>
        name === "generate" || stage.workers || stage.backlog || stage.finished || stage.failed,
    )
    .sort(([a], [b]) => rank(a) - rank(b));
  const stages = used.map(([name, stage]) =>
    box(name, status, {
      workers: stage.workers,
      backlog: stage.backlog,
      running: stage.running,
      "jobs/s": stage.jobs_per_second,
      "oldest job": stage.backlog + stage.running ? format.duration(stage.oldest_seconds) : null,
    }),
  );
  const { consumers, waiting, uncommitted, staleness, wait_share: waitShare } = status.results;
  const trainer = box("trainer", status, {
    ranks: consumers,
    backlog: waiting,
    uncommitted,
    waits: waitShare == null ? null : `${format.percent(Math.round(100 * waitShare) / 100)} of the time`,
    staleness,
    version: status.version,
  });
  return [heading("Stages"), h("ol.flow", {}, [...stages, trainer])];
}

function box(name, status, figures) {
  const isBottleneck = status.bottleneck === name;
  const lines = Object.entries(figures).map(([label, value]) => [
    h("dt", {}, label),
    h("dd", {}, typeof value === "string" ? value : format.number(value)),
  ]);
  const title = h("h3", {}, name, isBottleneck && badge("bottleneck", "warning"));
  return h(isBottleneck ? "li.card.bottleneck" : "li.card", { id: `stage-${name}` }, title, h("dl", {}, lines));
}

export function workerTable(status) {
  const isSilent = (one) => status.silent_workers.includes(one) || one.heard_seconds > LATE_SECONDS;
  const load = (title, write, value) => ({
    title,
    numeric: true,
    cell: (one) => write(isSilent(one) ? null : value(one)), // its last report is no longer true
  });
  const columns = [
    { title: "Worker", cell: (one) => [h("b", {}, one.role), h("small", {}, one.name)] },
    { title: "Health", cell: (one) => (isSilent(one) ? lastHeard(one) : health(one)) },
    { title: "Model or reward", cell: (one) => one.reward ?? one.model },
    { title: "Backend", cell: backend },
    { title: "Version", numeric: true, cell: (one) => format.number(one.version) },
    { title: "Jobs", numeric: true, cell: (one) => format.number(one.jobs) },
    load("Jobs/s", format.number, (one) => one.jobs_per_second),
    load("Tokens/s", format.number, (one) => (one.tokens ? one.tokens_per_second : null)),
    load("Cache", format.percent, (one) => one.cache),
  ];
  const key = (one) => `${one.role}-${one.name}`;
  const gravity = (one) => (isSilent(one) ? 2 : Number(Boolean(one.problem)));
  const workers = [...status.workers, ...status.silent_workers];
  workers.sort((a, b) => gravity(b) - gravity(a) || key(a).localeCompare(key(b)));
  const silent = workers.filter(isSilent).length;
  const counts = `${workers.length - silent} live${silent ? `, ${silent} silent` : ""}`;
  return [
    heading("Workers", h("span.muted", {}, counts)),
    workers.length
      ? table("workers", columns, workers, key)
      : h("p.card.empty", {}, "No worker is connected."),
  ];
}

function backend(worker) {
  const details = [worker.backend && worker.engine, worker.dtype, worker.device && `on ${worker.device}`];
  const text = details.filter(Boolean).join(" ");
  return [worker.backend ?? worker.engine, text && h("small", {}, text)];
}

function lastHeard(worker) {
  return [badge("silent", "bad"), h("small", {}, `last heard ${format.duration(worker.heard_seconds)} ago`)];
}

function health(worker) {
  if (worker.starting) return badge("starting");
  if (worker.refusing) return [badge("takes no jobs", "bad"), h("small", {}, worker.problem)];
  if (worker.problem_kind === "waiting") return [badge("waiting"), h("small", {}, worker.problem)];
  if (worker.problem) return [badge("has a problem", "warning"), h("small", {}, worker.problem)];
  if (worker.jobs && worker.still_seconds > STILL_SECONDS) {
    return [badge("no progress"), h("small", {}, `for ${format.duration(worker.still_seconds)}`)];
  }
  if (worker.slow_path) return [badge("slower path", "warning"), h("small", {}, worker.slow_path)];
  return badge("healthy", "good");
}

/** `page` is the first of the table of groups, filtered for failures. */
export function failureList(status, page) {
  const counts = Object.entries(status.counts).map(
    ([code, amount]) => `${code.replaceAll("_", " ")}: ${format.number(amount)}`,
  );
  const columns = [
    { title: "Time", cell: (row) => format.position("time", row.position) },
    { title: "Job", cell: (row) => h("a", { id: `failure-${row.key}`, href: groupLink(row) }, row.id) },
    { title: "Error", cell: (row) => row.message },
  ];
  const href = link("groups", { problem: "failed" });
  const all = h("a", { id: "all-failures", href }, `All ${format.number(page.total)} that are kept`);
  return [
    heading("Latest failures", h("span.muted", {}, counts.join(", ")), page.total > page.rows.length && all),
    page.total
      ? table("failures", columns, page.rows, (row) => row.key)
      : h("p.card.empty", {}, page.complete ? "None among the groups that are kept." : "Reading…"),
  ];
}

function heading(title, ...rest) {
  return h("div.heading", {}, h("h2", {}, title), rest);
}
