// A line chart of one figure. A click on a point, or the arrow keys and Enter, opens its groups.

import { h, refresh, svg } from "./dom.js";
import * as format from "./format.js";

const MARGIN = { top: 10, right: 24, bottom: 22, left: 48 };
const MAX_DOTS = 80; // on a line; with more points they would hide it
// In pixels between a line's points
const MARKER_GAP = 12; // with less, only some points of a run have its marker
const SMOOTH_GAP = 2.5; // with less, a line over steps is smoothed
const DIGIT_WIDTH = 6.5;
const ROUNDING = 1e-12; // values that differ by less than this share are the same
const COLOURS = 8;
// They tell runs apart without colour: a disc, a square, a triangle, a diamond, a cross, a wedge and a plus.
const MARKERS = [
  "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0",
  "m-3,-3h6v6h-6z",
  "m0,-4.5l4,7.5h-8z",
  "m0,-4.5l4,4.5l-4,4.5l-4,-4.5z",
  "m-3.5,-3.5l7,7m0,-7l-7,7",
  "m0,4.5l4,-7.5h-8z",
  "m-4.5,0h9m-4.5,-4.5v9",
];
const TIME_STEPS = [10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];

export class Chart {
  #axis;
  #write;
  #writeValue;
  #lines = [];
  #positions = [0, 0];
  #ticks;
  #points = []; // of all lines, from left to right, with their pixels
  #cursor = null; // one of #points
  #plot;
  #marker = svg("circle.cursor", { r: 5 });
  #readout = h("span.readout");
  #legend = h("div.legend");

  /** `axis` is that of a source, or "value". `write` is `format.percent` for shares. */
  constructor({ id, title, axis, write }) {
    this.#axis = axis;
    this.#write = write;
    this.#plot = svg("svg", {
      id,
      tabindex: 0,
      role: "application",
      "aria-label": `${title}. The arrow keys choose a point, and Enter opens its rollouts.`,
      onpointermove: (event) => this.#select(this.#nearest(event)),
      onpointerleave: () => this.#select(null),
      onclick: (event) => this.#open(this.#nearest(event)),
      onkeydown: (event) => this.#onKey(event),
      onfocus: () => (this.#readout.ariaLive = "polite"),
      onblur: () => {
        this.#readout.ariaLive = null;
        this.#select(null);
      },
    });
    const caption = h("figcaption", {}, h("h3", {}, title), this.#readout);
    this.element = h("figure.card.chart", {}, caption, this.#plot, this.#legend);
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
  }

  /**
   * A line is {name, points}, with the number of its `run` or else a `style`. A point is {start, end, value,
   * href}, and may have a `label` for its place. `ticks` are pairs of a position and its text.
   */
  update(lines, positions, ticks) {
    this.#lines = lines;
    this.#positions = positions;
    this.#ticks = ticks;
    this.#draw();
  }

  #draw() {
    const { width, height } = this.#plot.getBoundingClientRect();
    const values = this.#lines.flatMap((line) => line.points.map((point) => point.value));
    if (!width || !values.length) return;
    const levels = valueTicks(...extent(values));
    const names = levels.map(this.#writer(levels));
    this.#writeValue = this.#writer([levels[0], levels[0] + (levels[1] - levels[0]) / 10, ...levels]);
    const left = Math.max(MARGIN.left, 12 + DIGIT_WIDTH * Math.max(...names.map((name) => name.length)));
    const [first, last] = this.#positions;
    const x = scale(first, last, left + 6, width - MARGIN.right);
    const y = scale(levels[0], levels.at(-1), height - MARGIN.bottom, MARGIN.top);

    const grid = levels.map((level, index) => [
      svg("line.grid", { x1: left, x2: width - MARGIN.right, y1: y(level), y2: y(level) }),
      svg("text.level", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, names[index]),
    ]);
    const labels = (this.#ticks ?? positionTicks(first, last, width / 100, this.#axis))
      .filter(([at]) => this.#axis !== "time" || x(at) < width - 26)
      .map(([at, text]) => svg("text", { x: x(at), y: height - 5, "text-anchor": "middle" }, text));
    const placed = this.#lines.map((line) =>
      line.points.map((point) => ({ line, point, x: x(point.start), y: y(point.value) })),
    );
    const shapes = placed.map((points, index) => lineShape(points, this.#lines[index], this.#axis));
    this.#plot.replaceChildren(...grid.flat(), ...labels, ...shapes, this.#marker);

    const { line, point } = this.#cursor ?? {};
    this.#points = placed.flat().sort((a, b) => a.x - b.x);
    const isSame = (one) =>
      one.point.start === point?.start && one.line.name === line.name && one.line.run === line.run;
    this.#select(this.#points.find(isSame));
  }

  /** Return a function that writes values with the digits that tell these apart. */
  #writer(values) {
    if (this.#write !== format.percent) return format.numbers(values);
    const write = format.numbers(values.map((value) => 100 * value));
    return (value) => `${write(100 * value)}%`;
  }

  /** Mark a point and show its value, and that of each run there. With none, the latest ones are shown. */
  #select(chosen) {
    this.#cursor = chosen;
    this.#marker.style.display = chosen ? "" : "none";
    this.#marker.setAttribute("cx", chosen?.x ?? 0);
    this.#marker.setAttribute("cy", chosen?.y ?? 0);
    const lines = this.#lines;
    const read = chosen?.point ?? lines[0].points.at(-1);
    const name =
      chosen && lines.length > 1 ? `${chosen.line.run ? `run ${chosen.line.run}` : chosen.line.name}, ` : "";
    const place = read.label ?? format.range(this.#axis, read.start, read.end);
    const isLatest = !chosen && !read.label;
    const value = (point) => h("b", {}, this.#writeValue(point?.value));
    const valueOf = ({ points }) =>
      chosen ? points.find((point) => point.start === read.start) : isLatest && points.at(-1);
    const entry = (line) => {
      const needsName = lines.length > 1 || line.style === "second";
      if (!line.run) return needsName && h(`span.${line.style}`, {}, line.name);
      return h("span.entry", {}, runLabel(line.run, line.name), valueOf(line) && value(valueOf(line)));
    };
    refresh(this.#legend, lines.map(entry));
    refresh(
      this.#readout,
      chosen || !lines[0].run ? [`${name}${place} `, value(read)] : isLatest && "latest",
    );
  }

  /** Return the point nearest to the pointer. The height decides only between points above each other. */
  #nearest(event) {
    const box = this.#plot.getBoundingClientRect();
    const distance = (point) =>
      Math.hypot(event.clientX - box.left - point.x, (event.clientY - box.top - point.y) / 8);
    return this.#points.reduce(
      (best, point) => (distance(point) < distance(best) ? point : best),
      this.#points[0],
    );
  }

  #onKey(event) {
    if (event.key === "Enter") return this.#open(this.#cursor ?? this.#points.at(-1));
    const last = this.#points.length - 1;
    const at = this.#cursor ? this.#points.indexOf(this.#cursor) : last + 1;
    const target = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      PageUp: at - 10,
      PageDown: at + 10,
      Home: 0,
      End: last,
    }[event.key];
    if (target === undefined || event.altKey) return;
    event.preventDefault();
    this.#select(this.#points[Math.min(Math.max(target, 0), last)]);
  }

  #open(chosen) {
    if (chosen) location.hash = chosen.point.href;
  }
}

/** Return a run's line and marker, its number and its name. */
export function runLabel(run, name) {
  const line = svg(
    "g.line",
    { style: colour(run) },
    svg("polyline", { points: "0,6 22,6" }),
    marker(run, 11, 6),
  );
  const swatch = svg("svg.swatch", { width: 22, height: 12, "aria-hidden": "true" }, line);
  return h("span.run", { title: name }, swatch, h("span", {}, `${run} · ${name}`));
}

function colour(run) {
  return { "--line": `var(--run-${((run - 1) % COLOURS) + 1})` };
}

function marker(run, x, y) {
  return svg("path", { d: `M${x},${y}${MARKERS[(run - 1) % MARKERS.length]}` });
}

/** Draw a line. A dense one is faint, behind its running mean. */
function lineShape(points, { style, run }, axis) {
  const through = (some) => ({ points: some.map((point) => `${point.x},${point.y}`).join(" ") });
  const gap = (points.at(-1).x - points[0].x) / (points.length - 1) || Infinity;
  const isDense = axis === "step" && gap < SMOOTH_GAP;
  const drawn = isDense ? runningMean(points, Math.ceil((2 * SMOOTH_GAP) / gap)) : points;
  const paths = [isDense && svg("polyline.faint", through(points)), svg("polyline", through(drawn))];
  if (!run) {
    const dots = isDense || points.length > MAX_DOTS ? [] : points;
    return svg(
      `g.line.${style}`,
      {},
      paths,
      dots.map(({ x, y }) => svg("circle", { cx: x, cy: y, r: 2.5 })),
    );
  }
  const every = gap < MARKER_GAP ? Math.ceil((3 * MARKER_GAP) / gap) : 1;
  const marked = drawn.filter((_, index) => (drawn.length - 1 - index) % every === 0);
  return svg(
    "g.line",
    { style: colour(run) },
    paths,
    marked.map(({ x, y }) => marker(run, x, y)),
  );
}

function runningMean(points, reach) {
  const sums = [0];
  points.forEach(({ y }, index) => sums.push(sums[index] + y));
  return points.map(({ x }, index) => {
    const [from, to] = [Math.max(index - reach, 0), Math.min(index + reach + 1, points.length)];
    return { x, y: (sums[to] - sums[from]) / (to - from) };
  });
}

export function extent(values) {
  return [
    values.reduce((a, b) => Math.min(a, b), Infinity),
    values.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}

function scale(low, high, from, to) {
  return (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
}

/** Return the smallest of 1, 2 or 5 times a power of ten that is at least `size`. */
function roundStep(size) {
  const power = 10 ** Math.floor(Math.log10(size));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= size);
}

function multiples(step, from, to) {
  return Array.from({ length: to - from + 1 }, (_, index) => (from + index) * step);
}

/** Return round values that enclose the range. They include 0, unless that would flatten the line. */
function valueTicks(low, high) {
  const size = Math.max(-low, high);
  const isFlat = high - low <= ROUNDING * size;
  if (isFlat || high - low >= size / 3) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (low === high) return [0, 1];
  const step = roundStep((high - low) / 4);
  return multiples(step, Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6));
}

/** Return about `count` round positions within the range, each with its text. */
function positionTicks(first, last, count, axis) {
  const least = Math.max((last - first) / count, axis === "value" ? 0 : 1);
  const step = (axis === "time" && TIME_STEPS.find((seconds) => seconds >= least)) || roundStep(least);
  const ticks = first === last ? [first] : multiples(step, Math.ceil(first / step), Math.floor(last / step));
  const write = axis === "value" ? format.numbers(ticks) : (at) => format.position(axis, at);
  return ticks.map((at) => [at, write(at)]);
}
