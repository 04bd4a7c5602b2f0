// The table of groups. While someone reads it, new groups wait behind a button and move no row.
//
// A later page's URL names the row that it follows, so that it has the same rows whatever arrives.

import { REFRESH_MS, get, groupLink, link, request } from "./api.js";
import { extent } from "./chart.js";
import { badge, h, marked, notices, refresh, sentence } from "./dom.js";
import { FIRST_PAGE, Filters } from "./filters.js";
import * as format from "./format.js";
import { PromptHistory } from "./history.js";

const PAGE_ROWS = 50;
const MAX_DOTS = 32;
const NO_GROUPS = {
  live: "No group is kept yet. They appear here as jobs end, if they fit into the workers' `--history-mib` and 1/32 of Redis's `maxmemory`.",
  output: "The file has no rows yet. They appear here as `rollstream run` writes them.",
  training: "The folder has no rollouts. `rollstream train` writes them unless it has `--no-rollouts`.",
};

export function groupsView(about) {
  const filters = new Filters(about);
  const summary = h("div");
  const history = new PromptHistory(about);
  const thumbnails = new Thumbnails(() => draw());
  const onclick = (event) => (hasTurned = Boolean(event.target.closest(".pager a")));
  const list = h("div", { onkeydown: moveFocus, onclick });
  let shown = { url: null, page: null, query: null };
  let hasTurned = false; // the reader has asked for another page

  function isBeingRead() {
    if (scrollY > 0 || list.querySelector("tbody:focus-within")) return true;
    if (!getSelection().isCollapsed && list.contains(getSelection().anchorNode)) return true;
    // After a click on a chart the pointer lies on the table, whose first rows are not yet the best.
    return list.matches(":hover") && (shown.page.complete || about.kind === "live");
  }

  function show(page, query) {
    const url = link("groups", query);
    const isNew = shown.url !== url;
    if (isNew) {
      scrollTo(0, 0);
      if (list.contains(getSelection().anchorNode)) getSelection().empty(); // or it would pass to other rows
    }
    shown = { url, page, query };
    thumbnails.keep(page.rows);
    draw();
    if (isNew && hasTurned) list.querySelector("a.open")?.focus();
    if (isNew) hasTurned = false;
  }

  function draw() {
    const { page, query } = shown;
    const [first] = page.rows;
    history.update(page, query, query.prompt && first && [thumbnails.of(first), promptText(first)]);
    const table = first && [grid(about, page.rows, query, thumbnails), pager(page, query)];
    refresh(list, table ?? empty(about, page, query));
  }

  return {
    title: "Rollouts",
    element: h("div", {}, h("h1.unseen", {}, "Rollouts"), filters.element, summary, history.element, list),
    async load(params) {
      filters.show(params);
      const order = (about.axis === "row" || params.prompt) && !params.sort ? "asc" : "desc";
      const query = { sort: "position", order, ...params };
      const page = await get("groups", { ...query, limit: PAGE_ROWS });
      return (isBack) => {
        const isNewQuery = shown.url !== link("groups", query);
        const hasMoved =
          !isNewQuery && shown.page.rows.some((row, index) => row.key !== page.rows[index]?.key);
        const isReplaced = hasMoved && about.kind !== "live" && hasLostRows(shown.page, page);
        const isHeld = hasMoved && !isReplaced && (isBack || isBeingRead());
        if (!isHeld) show(page, query);
        const onclick = (event) => {
          event.target.remove();
          show(shown.latest, query);
          scrollTo(0, 0);
          list.querySelector("a.open")?.focus();
        };
        shown.latest = page;
        const label = shown.page.complete ? "Show newer groups" : "Show the groups read since";
        const newer = isHeld && h("button.primary", { id: "newer", onclick }, label);
        refresh(summary, notices(page.notices), heading(about, page, query, newer));
        return page.complete ? REFRESH_MS : 0;
      };
    },
  };
}

/** True if rows are gone, as after a resume. They are not held, since their links lead nowhere. */
function hasLostRows(before, page) {
  const keys = new Set(page.rows.map((row) => row.key));
  const isWhole = page.rows.length === page.total;
  return page.total < before.total || (isWhole && before.rows.some((row) => !keys.has(row.key)));
}

/** The first picture of each prompt on the page, without which such prompts may all look alike. */
class Thumbnails {
  #urls = new Map(); // by hash; null until it has loaded
  #redraw;

  constructor(redraw) {
    this.#redraw = redraw;
  }

  /** Load those of these rows, and free the others. */
  keep(rows) {
    const wanted = new Map(rows.filter((row) => row.image).map((row) => [row.image, row.key]));
    for (const [hash, url] of this.#urls) {
      if (wanted.has(hash)) continue;
      URL.revokeObjectURL(url);
      this.#urls.delete(hash);
    }
    for (const [hash, key] of wanted) if (!this.#urls.has(hash)) this.#load(hash, key);
  }

  of(row) {
    const src = this.#urls.get(row.image);
    return row.image && h("span.thumbnail", {}, src && h("img", { src, alt: "", loading: "lazy" }));
  }

  async #load(hash, key) {
    this.#urls.set(hash, null);
    const file = await request("image", { key, hash }).then((reply) => reply.blob(), () => null);
    if (!file || this.#urls.get(hash) !== null) return; // the group's view says why one is missing
    this.#urls.set(hash, URL.createObjectURL(file));
    this.#redraw();
  }
}

function isFiltered(query) {
  return Object.keys(query).some((name) => !["sort", "order", ...Object.keys(FIRST_PAGE)].includes(name));
}

function heading(about, page, query, newer) {
  const bounds = [
    ["from", query.start],
    ["to", query.end],
  ].filter(([, time]) => about.axis === "time" && time);
  const times = bounds.map(([word, time]) => `${word} ${format.position("time", time)}`).join(" ");
  const progress =
    !page.complete && h("span.muted", {}, `Still reading: ${format.count(page.indexed, "group")} so far…`);
  const clear = isFiltered(query) && h("a", { id: "clear", href: link("groups") }, "Clear the filters");
  const latest = h("a", { id: "latest", href: link("groups", { ...query, ...FIRST_PAGE }) }, "Show the latest");
  return h(
    "div.heading",
    {},
    h("h2", { role: "status" }, format.count(page.total, "group")),
    query.prompt && h("span.muted", {}, "of one prompt"),
    query.task && h("span.muted", {}, `of the task ${query.task}`),
    about.kind === "live" && h("span.muted", {}, "of those that the run keeps"),
    times && h("span.muted", {}, times),
    query.until && [h("span.muted", {}, "without those that came later"), latest],
    clear,
    progress,
    newer,
  );
}

function empty(about, page, query) {
  const kept = about.kind === "live" ? " A live run keeps only its latest groups." : "";
  const isGone = about.axis === "step" && (query.start || query.end) && !query.prompt && !page.is_kept;
  let reason = NO_GROUPS[about.kind];
  if (isGone) reason = notKept(query);
  else if (isFiltered(query) || page.total) reason = `No group matches.${kept} Widen or clear the filters.`;
  return h("p.card.empty", {}, sentence(page.complete ? reason : "Reading…"));
}

function notKept({ series, start, end }) {
  const steps = start && end ? format.range("step", Number(start), Number(end)) : "these steps";
  const groups = series === "held-out" ? "held-out groups" : "groups";
  return `The ${groups} of ${steps} are not kept. Their files were deleted, or have not been written.`;
}

function grid(about, rows, query, thumbnails) {
  const rewards = rows.flatMap((row) => row.rewards);
  const scale = extent([0, ...rewards]);
  const metric = (name, title, write = format.numbers(rows.map((row) => row.metrics[name]))) => ({
    title,
    sort: name,
    kind: "number",
    cell: (row) => write(row.metrics[name]),
  });
  const writeMean = format.numbers(rows.map((row) => row.metrics.reward));
  const writeReward = format.numbers(rows.map((row) => row.sample_reward));
  const best = {
    title: rows.some((row) => row.matching) ? "Best matching sample" : "Best sample",
    sort: "best",
    kind: "prose",
    cell: (row) => sampleCell(row, query.text, writeReward),
  };
  const prompt = (row) => [thumbnails.of(row), promptCell(row, query.text)];
  const texts = query.prompt
    ? [best, { title: "Worst sample", kind: "prose", cell: (row) => h("p", {}, row.worst) }]
    : [{ title: "Id and prompt", sort: "id", kind: "prose", cell: prompt }, best];
  const columns = [
    { title: format.capital(about.axis), sort: "position", kind: "place", cell: (row) => place(about, row, query) },
    ...texts,
    {
      ...metric("reward", "Reward"),
      cell: (row) => [writeMean(row.metrics.reward), dots(row.rewards, scale)],
    },
    ...(query.sort.startsWith("reward/") ? [metric(query.sort, query.sort.slice("reward/".length))] : []),
    metric("length", "Length", format.number),
    metric("truncated", "Truncated", format.percent),
    { title: "Version", sort: "version", kind: "number", cell: (row) => format.versions(row.versions) },
  ];
  const cells = (row) =>
    columns.map((column) => h(`td.${column.kind}`, { "data-title": column.title }, column.cell(row)));
  const head = h(
    "tr",
    {},
    columns.map((column) => sortHeader(column, query)),
  );
  const body = rows.map((row) => h("tr", {}, cells(row)));
  const table = h(query.prompt ? "table.groups.whole" : "table.groups", {}, h("thead", {}, head), h("tbody", {}, body));
  return h("div.card.scroll", {}, table);
}

function sortHeader(column, query) {
  if (!column.sort) return h(`th.${column.kind}`, { scope: "col" }, column.title);
  const isSorted = query.sort === column.sort;
  const order = isSorted && query.order === "desc" ? "asc" : "desc";
  const href = link("groups", { ...query, sort: column.sort, order, ...FIRST_PAGE });
  const direction = isSorted && (query.order === "asc" ? "ascending" : "descending");
  return h(
    `th.${column.kind}`,
    { scope: "col", "aria-sort": direction },
    h("a", { id: `sort-${column.sort}`, href }, column.title),
  );
}

function place(about, row, query) {
  const position = format.position(about.axis, row.position);
  return [
    query.prompt ? opener(row, query.text, position) : position,
    row.series !== about.series[0] && h("small", {}, row.series),
  ];
}

function opener(row, search, text) {
  return h("a.open", { id: `group-${row.key}`, href: groupLink(row, search) }, text);
}

function promptCell(row, search) {
  const name = row.match?.name;
  return [
    opener(row, search, name === "id" ? marked(row.id, search) : row.id),
    row.images > 0 && [" ", badge(format.count(row.images, "image"))],
    name === "prompt" ? h("p", {}, excerpt(row.match)) : promptText(row),
    name?.startsWith("column ") && h("p", {}, h("span.muted", {}, `${name}: `), excerpt(row.match)),
  ];
}

function promptText(row) {
  if (row.prompt) return h("p", {}, row.prompt);
  return !row.image && h("p.muted", {}, "The prompt's text is not in this row.");
}

function excerpt({ before, text, after }) {
  return [before, h("mark", {}, text), after];
}

function sampleCell(row, search, writeReward) {
  const labels = {
    failed: ["failed", "bad"],
    dropped: ["dropped", "plain"],
    samples: ["sample failed", "warning"],
  };
  const text = (name, otherwise) => (row.match?.name === name ? excerpt(row.match) : marked(otherwise, search));
  const reward = row.sample_reward != null && `, with reward ${writeReward(row.sample_reward)}`;
  return [
    row.matching && h("small", {}, `${row.matching} of ${row.samples} match. Sample ${row.sample}`, reward, ":"),
    row.problem && h("p", {}, badge(...labels[row.problem]), " ", text("error", row.message)),
    h("p", {}, text("sample", row.best)),
  ];
}

/** Draw the samples' rewards on one scale for the whole page. */
function dots(rewards, [low, high]) {
  const distinct = [...new Set(rewards)].slice(0, MAX_DOTS);
  const dot = (reward) => h("i", { style: { left: `${(100 * (reward - low)) / (high - low || 1)}%` } });
  return (
    distinct.length > 0 &&
    h(
      "span.dots",
      { role: "img", "aria-label": `Rewards: ${distinct.map(format.numbers(distinct)).join(", ")}` },
      distinct.map(dot),
    )
  );
}

function pager(page, query) {
  const { offset } = page;
  // In any other order than their own, new groups would land among the rows of a later page.
  const until = query.until ?? (page.complete && query.sort !== "position" ? page.until : null);
  const step = (id, text, after) =>
    h("a.button", { id, href: link("groups", { ...query, ...FIRST_PAGE, after, until }) }, text);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    offset > 0 && step("previous", "Previous", page.previous),
    h(
      "span.muted",
      {},
      `${format.number(offset + 1)}–${format.number(offset + page.rows.length)} of ${format.number(page.total)}`,
    ),
    page.next && step("next", "Next", page.next),
  );
}

function moveFocus(event) {
  const row = event.target.closest("tbody tr");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("a").focus();
}
