// Compares outputs, which have no steps: the table of `rollstream report`, pass@k, and two histograms.

import { link } from "./api.js";
import { extent, runLabel } from "./chart.js";
import { h, sentence, table } from "./dom.js";
import * as format from "./format.js";

/** `results` has, for each task and under "" for all, a result for each output. */
export function resultTable(outputs, results, task) {
  const own = results[task];
  const reports = own.map((result) => result.report);
  const tasks = task ? [] : Object.keys(results).filter(Boolean);
  const counts = (title, name) => [title, reports.map((report) => report[name].toLocaleString("en"))];
  const rare = (title, name) => (reports.some((report) => report[name]) ? [counts(title, name)] : []);
  const lengths = (title, name) => [title, written(reports.map((report) => report.length?.[name]))];
  const rewards = (some) =>
    some.map(({ report, comparison }) => ({
      value: report.mean_reward,
      difference: comparison?.mean_reward,
    }));
  const passes = (k) =>
    own.map(({ report, comparison }) => ({
      value: report.pass_at[k],
      stderr: report.pass_at_stderr[k],
      difference: comparison?.pass_at[k],
    }));
  const rows = [
    ["Mean reward", estimates(rewards(own))],
    ...keys(reports, "rewards").map((name) => [
      `Reward part: ${name}`,
      written(reports.map((report) => report.rewards[name])),
    ]),
    ...(tasks.length > 1 ? tasks : []).map((name) => [`Task: ${name}`, estimates(rewards(results[name]))]),
    ["A pass is", reports.map((report) => report.pass_mark ?? "–")],
    ...ksOf(reports).map((k) => [`pass@${k}`, estimates(passes(k))]),
    lengths("Mean length", "mean"),
    lengths("Length, 95th percentile", "p95"),
    ["Truncated", reports.map((report) => format.percent(report.truncated))],
    counts("Rows", "rows"),
    ...rare("Failed rows", "failed"),
    counts("Samples", "samples"),
    ...rare("Reward errors", "reward_errors"),
    ...rare("Failed episodes", "failed_episodes"),
  ];
  const column = ({ run, about }, index) => ({
    title: runLabel(run, about.title),
    cell: ([, cells]) => cells[index],
  });
  const columns = [{ title: "Metric", cell: ([title]) => title }, ...outputs.map(column)];
  const hint =
    outputs.length > 1 &&
    `Below a value: its difference from run ${outputs[0].run}, prompt by prompt. ± is a standard error.`;
  return [
    h("div.heading", {}, h("h2", {}, "Results"), h("span.muted", {}, hint)),
    own.flatMap((result, index) => caveats(result, outputs[index], outputs[0])),
    h("div.sides", {}, table("results", columns, rows)),
  ];
}

/** Return the section of charts. */
export function resultCharts(outputs, results, task) {
  function chart(id, title, pointsOf, ticks) {
    const lineOf = ({ run, about }, index) => {
      const place = ({ at, opens, ...point }) => ({
        ...point,
        start: at,
        href: link("groups", { task, ...opens }, run),
      });
      return { run, name: about.title, points: pointsOf(results[index]).map(place) };
    };
    const lines = outputs.map(lineOf).filter((line) => line.points.length);
    const positions = extent(lines.flatMap((line) => line.points.map((point) => point.start)));
    return lines.length ? [{ id, title, axis: "value", write: format.percent, lines, positions, ticks }] : [];
  }
  const bins = (name, opens) => (result) => {
    const write = format.numbers(result[name].flatMap((bin) => [bin.low, bin.high]));
    return result[name].map(({ middle, low, high, share }) => ({
      at: middle,
      value: share,
      label: low === high ? write(low) : `${write(low)} to ${write(high)}`,
      opens: opens(low, high),
    }));
  };
  const passes = ({ report }) =>
    ksOf([report]).map((k) => ({
      at: Math.log2(k),
      value: report.pass_at[k],
      label: `k = ${k}`,
      opens: { sort: "best" },
    }));
  const ks = ksOf(results.map((result) => result.report)).map((k) => [Math.log2(k), k]);
  const charts = [
    ...chart("pass-at", "pass@k", passes, ks),
    ...chart(
      "rewards",
      "Prompts by mean reward",
      bins("rewards", (low, high) => ({ min_reward: low, max_reward: high })),
    ),
    ...chart(
      "lengths",
      "Samples by length",
      bins("lengths", () => ({ sort: "length" })),
    ),
  ];
  return { title: "Distributions", hint: "Click a point to read that run's rollouts.", charts };
}

function keys(reports, name) {
  return [...new Set(reports.flatMap((report) => Object.keys(report[name])))];
}

function ksOf(reports) {
  return keys(reports, "pass_at").sort((a, b) => a - b);
}

/** Write means, with more than the usual digits only if those do not tell them apart. */
function written(values) {
  const usual = values.map(format.number);
  return new Set(usual).size === new Set(values).size ? usual : values.map(format.numbers(values));
}

function estimates(cells) {
  const values = written(cells.map((cell) => cell.value));
  const spread = (stderr) => (stderr == null ? "" : ` ± ${format.number(Number(stderr.toPrecision(2)))}`);
  return cells.map(({ stderr, difference }, index) => [
    h("b", {}, values[index]),
    spread(stderr),
    difference && h("small", {}, format.signed(difference.mean), spread(difference.stderr)),
  ]);
}

/** Say what a reader must know before trusting an output's numbers. */
function caveats({ report, comparison }, { about }, first) {
  const { shared_ids: shared, other_prompts: others, repeated_ids: repeated } = comparison ?? {};
  const texts = [
    shared === 0 && `it shares no id with run ${first.run}, so it has no differences.`,
    shared > 0 &&
      shared < report.rows &&
      `its differences cover only the ${format.count(shared, "id")} that run ${first.run} has too.`,
    others > 0 && `${format.count(others, "id")} of it belong to other prompts in run ${first.run}.`,
    repeated > 0 && `its differences leave out ${format.count(repeated, "repeated id")}.`,
    !report.pass_mark &&
      report.ungraded < report.samples &&
      "its reward has several parts. For pass@k, run `rollstream report --pass-reward NAME`.",
  ];
  return texts
    .filter((text) => text && report.rows)
    .map((text) => h("p.caveat", {}, `${about.title}: `, sentence(text)));
}
