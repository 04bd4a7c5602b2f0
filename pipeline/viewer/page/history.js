// Above the table of one prompt's groups: that prompt, and how its reward and length changed.

import { groupLink, link } from "./api.js";
import { Chart, extent } from "./chart.js";
import { h, refresh } from "./dom.js";
import * as format from "./format.js";

const TITLES = { reward: "Mean reward", length: "Mean length, in tokens" };

export class PromptHistory {
  #about;
  #prompt = h("section.card.followed");
  #charts;

  constructor(about) {
    this.#about = about;
    this.#charts = Object.entries(TITLES).map(([name, title]) => [
      name,
      new Chart({ id: `chart-${name}`, title, axis: about.axis, write: format.number }),
    ]);
    const charts = this.#charts.map(([, chart]) => chart.element);
    this.element = h("div.history", { hidden: true }, this.#prompt, charts);
  }

  /** `prompt` is what shows the prompt. Without it, nothing is shown. */
  update(page, query, prompt) {
    this.element.hidden = !prompt;
    if (!prompt) return;
    refresh(this.#prompt, h("h3", {}, "The prompt"), prompt);
    const positions = extent(Object.values(page.means).flatMap(Object.keys).map(Number));
    for (const [name, chart] of this.#charts) {
      const lines = this.#about.series
        .map((series, index) => ({
          name: series,
          style: index ? "second" : "first",
          points: points(page, query, series, name),
        }))
        .filter((line) => line.points.length);
      chart.element.hidden = !lines.length;
      chart.update(lines, positions);
    }
  }
}

/** A point opens its group, or the table of them if it has several or they are on another page. */
function points(page, query, series, name) {
  const point = ([position, means]) => {
    const at = Number(position);
    const rows = page.rows.filter((row) => row.series === series && row.position === at);
    const table = link("groups", { prompt: query.prompt, series, start: at, end: at });
    return { start: at, end: at, value: means[name], href: rows.length === 1 ? groupLink(rows[0]) : table };
  };
  return Object.entries(page.means[series] ?? {})
    .map(point)
    .filter(({ value }) => value != null)
    .sort((a, b) => a.start - b.start);
}
