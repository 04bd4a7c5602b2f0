// Decides which metrics get a chart, and which rollouts a click on each one opens.

import { here, link } from "./api.js";
import { Chart, extent } from "./chart.js";
import { h } from "./dom.js";
import * as format from "./format.js";

// In the order shown. A `prefix` stands for all names that begin so.
// A `rare` figure is shown once it is not 0.
const FIGURES = [
  { name: "reward", title: "Mean reward", opens: { sort: "reward" } },
  { prefix: "reward/", title: "Reward part: ", sorts: true },
  { prefix: "pass@", title: "pass@", opens: { sort: "reward" } },
  { name: "length", title: "Mean length, in tokens", opens: { sort: "length" } },
  { name: "truncated", title: "Truncated samples", write: format.percent, opens: { sort: "truncated" } },
  { name: "entropy", title: "Entropy" },
  { name: "grad_norm", title: "Gradient norm" },
  { name: "clip_fraction", title: "Clipped tokens", write: format.percent, rare: true },
  { name: "staleness", title: "Staleness, in versions", opens: { sort: "version", order: "asc" } },
  { name: "tokens_per_second", title: "Tokens/s" },
  { name: "kl", title: "KL to the reference", rare: true },
  { prefix: "teacher_kl/", title: "KL to the teacher: " },
  { name: "logprob_gap", title: "Largest logprob gap", rare: true },
  {
    name: "errors",
    title: "Samples with an error",
    write: format.percent,
    rare: true,
    opens: { problem: "samples" },
  },
  { name: "failed", title: "Failed jobs", write: format.percent, rare: true, opens: { problem: "failed" } },
  {
    name: "dropped",
    title: "Dropped groups",
    write: format.percent,
    rare: true,
    opens: { problem: "dropped" },
  },
];
const MAX_PER_PREFIX = 24;

/** A grid of charts and headings. */
export class Figures {
  element = h("div.charts");
  #charts = new Map(); // by id
  #headings = new Map(); // by title

  /** A section is {title, hint, charts}, and a chart has what `Chart` takes. Returns whether any is drawn. */
  update(sections) {
    const charts = sections.flatMap((section) => section.charts);
    const elements = sections
      .filter((section) => section.charts.length)
      .flatMap((section) => [
        ...(section.title ? [this.#heading(section)] : []),
        ...section.charts.map((chart) => this.#chart(chart).element),
      ]);
    // A chart that stays is not moved, because it would lose the focus.
    [...this.element.children]
      .filter((child) => !elements.includes(child))
      .forEach((child) => child.remove());
    elements.forEach((element, index) => {
      if (this.element.children[index] !== element)
        this.element.insertBefore(element, this.element.children[index] ?? null);
    });
    charts.forEach((chart) => this.#chart(chart).update(chart.lines, chart.positions, chart.ticks));
    return charts.length > 0;
  }

  #chart(chart) {
    if (!this.#charts.has(chart.id)) this.#charts.set(chart.id, new Chart(chart));
    return this.#charts.get(chart.id);
  }

  #heading({ title, hint }) {
    if (!this.#headings.has(title))
      this.#headings.set(title, h("div.heading", {}, h("h2", {}, title), h("span.muted", {}, hint)));
    return this.#headings.get(title);
  }
}

/** Return the sections of one run. Its series, such as training and held-out, share their charts. */
export function runSections(about, series, task) {
  const { run } = here();
  const sources = Object.entries(series).map(([name, points]) => {
    const index = about.series.indexOf(name);
    const filter = index >= 0 && about.series.length > 1 ? { series: name } : {};
    return { line: { name, style: index > 0 ? "second" : "first" }, run, filter, points };
  });
  const { charts, byTask } = chartsOf(sources, about.axis, task, "chart");
  return [{ charts }, { title: "Mean reward of each task", charts: byTask }];
}

/** Return the sections of several training folders, each {run, about, series}. They share their charts. */
export function comparedSections(folders, task) {
  const of = (name, id) => {
    const source = ({ run, about, series }) => ({
      line: { name: about.title, run },
      run,
      filter: { series: name },
      points: series[name],
    });
    return chartsOf(folders.map(source), "step", task, id);
  };
  const [training, heldOut] = [of("training", "chart"), of("held-out", "held-out")];
  return [
    { title: "Training", hint: "Click a point to read that run's rollouts.", charts: training.charts },
    { title: "Mean reward of each task", charts: training.byTask },
    { title: "Held-out prompts", charts: heldOut.charts },
    { title: "Held-out reward of each task", charts: heldOut.byTask },
  ];
}

/** Return the tasks that have metrics at these points. */
export function tasksOf(points) {
  return inOrder(new Set(namesOf(points).flatMap((name) => name.match(/^task\/([^/]+)\//)?.[1] ?? [])));
}

/** Return the menu that narrows a view to one task, if there is a choice. */
export function taskMenu(tasks) {
  const chosen = here().params.task ?? "";
  const onchange = (event) => (location.hash = link("", { task: event.target.value }));
  const option = (value) => h("option", { value, selected: value === chosen }, value || "all tasks");
  const select = h("select", { id: "task", onchange }, [...new Set(["", ...tasks, chosen])].map(option));
  return (tasks.length > 1 || chosen) && h("label.task", {}, h("span", {}, "Task"), select);
}

/** Return the charts of one task or of all, and for all also each one's reward. A source gives one line. */
function chartsOf(sources, axis, task, id) {
  const all = sources.flatMap((source) => source.points);
  const positions = extent(all.map((point) => point.start));
  const prefixOf = (task) => (task ? `task/${task}/` : "");

  function chart(task, name, title, figure) {
    const key = prefixOf(task) + name;
    const opens = { task, ...(figure.sorts ? { sort: name } : figure.opens) };
    const lineOf = ({ line, run, filter, points }) => {
      const place = ({ start, end, values }) => ({
        start,
        end,
        value: values[key],
        get href() {
          return link("groups", { ...filter, start, end, ...opens }, run);
        },
      });
      return { ...line, points: points.filter((point) => point.values[key] != null).map(place) };
    };
    const lines = sources.map(lineOf).filter((line) => line.points.length);
    const isShown = lines.some((line) => !figure.rare || line.points.some((point) => point.value));
    return isShown ? [{ id: `${id}-${key}`, title, axis, write: figure.write, lines, positions }] : [];
  }

  const prefix = prefixOf(task);
  const names = namesOf(all).flatMap((name) => (name.startsWith(prefix) ? name.slice(prefix.length) : []));
  const charts = FIGURES.flatMap((figure) => {
    if (!figure.prefix) return chart(task, figure.name, figure.title, figure);
    return inOrder(names.filter((name) => name.startsWith(figure.prefix)))
      .slice(0, MAX_PER_PREFIX)
      .flatMap((name) => chart(task, name, figure.title + name.slice(figure.prefix.length), figure));
  });
  const tasks = task ? [] : tasksOf(all);
  const rewardOf = (task) =>
    chart(task, "reward", task, FIGURES[0]).map((one) => ({ ...one, id: `each-${one.id}` }));
  return { charts, byTask: tasks.length > 1 ? tasks.flatMap(rewardOf) : [] };
}

function namesOf(points) {
  const names = new Set();
  for (const point of points) for (const name in point.values) names.add(name);
  return [...names];
}

function inOrder(names) {
  return [...names].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
}
