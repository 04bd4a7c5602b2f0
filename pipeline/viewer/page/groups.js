// The table of groups. While someone reads it, new groups wait behind a button and move no row.

import { REFRESH_MS, get, groupLink, link } from "./api.js";
import { extent } from "./chart.js";
import { badge, h, marked, notices, refresh, sentence } from "./dom.js";
import { Filters } from "./filters.js";
import * as format from "./format.js";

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
  const list = h("div", { onkeydown: moveFocus });
  let shown = { url: null, page: null };

  function isBeingRead() {
    if (scrollY > 0 || list.querySelector("tbody:focus-within")) return true;
    if (!getSelection().isCollapsed && list.contains(getSelection().anchorNode)) return true;
    // After a click on a chart the pointer lies on the table, whose first rows are not yet the best.
    return list.matches(":hover") && (shown.page.complete || about.kind === "live");
  }

  function show(page, query) {
    const url = link("groups", query);
    if (shown.url !== url) {
      scrollTo(0, 0);
      if (list.contains(getSelection().anchorNode)) getSelection().empty(); // or it would pass to other rows
    }
    shown = { url, page };
    refresh(
      list,
      page.rows.length ? [grid(about, page.rows, query), pager(page, query)] : empty(about, page, query),
    );
  }

  return {
    title: "Rollouts",
    element: h("div", {}, h("h1.unseen", {}, "Rollouts"), filters.element, summary, list),
    async load(params) {
      filters.show(params);
      const order = about.axis === "row" && !params.sort ? "asc" : "desc";
      const query = { sort: "position", order, ...params };
      const page = await get("groups", { ...query, limit: PAGE_ROWS });
      return (isBack) => {
        const isNewQuery = shown.url !== link("groups", query);
        const hasMoved =
          !isNewQuery && shown.page.rows.some((row, index) => row.key !== page.rows[index]?.key);
        const isHeld = hasMoved && (isBack || isBeingRead());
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

function isFiltered(query) {
  return Object.keys(query).some((name) => !["sort", "order", "offset"].includes(name));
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
  return h(
    "div.heading",
    {},
    h("h2", { role: "status" }, format.count(page.total, "group")),
    about.kind === "live" && h("span.muted", {}, "of those that the run keeps"),
    times && h("span.muted", {}, times),
    clear,
    progress,
    newer,
  );
}

function empty(about, page, query) {
  const kept = about.kind === "live" ? " A live run keeps only its latest groups." : "";
  const reason =
    isFiltered(query) || page.total
      ? `No group matches.${kept} Widen or clear the filters.`
      : NO_GROUPS[about.kind];
  return h("p.card.empty", {}, sentence(page.complete ? reason : "Reading…"));
}

function grid(about, rows, query) {
  const rewards = rows.flatMap((row) => row.rewards);
  const scale = extent([0, ...rewards]);
  const metric = (name, title, write = format.number) => ({
    title,
    sort: name,
    kind: "number",
    cell: (row) => write(row.metrics[name]),
  });
  const columns = [
    { title: format.capital(about.axis), sort: "position", kind: "place", cell: (row) => place(about, row) },
    { title: "Id and prompt", sort: "id", kind: "prose", cell: (row) => promptCell(row, query.text) },
    { title: "Best sample", sort: "best", kind: "prose", cell: (row) => sampleCell(row, query.text) },
    {
      ...metric("reward", "Reward"),
      cell: (row) => [format.number(row.metrics.reward), dots(row.rewards, scale)],
    },
    ...(query.sort.startsWith("reward/") ? [metric(query.sort, query.sort.slice("reward/".length))] : []),
    metric("length", "Length"),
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
  return h("div.card.scroll", {}, h("table.groups", {}, h("thead", {}, head), h("tbody", {}, body)));
}

function sortHeader(column, query) {
  const isSorted = query.sort === column.sort;
  const order = isSorted && query.order === "desc" ? "asc" : "desc";
  const href = link("groups", { ...query, sort: column.sort, order, offset: null });
  const direction = isSorted && (query.order === "asc" ? "ascending" : "descending");
  return h(
    `th.${column.kind}`,
    { scope: "col", "aria-sort": direction },
    h("a", { id: `sort-${column.sort}`, href }, column.title),
  );
}

function place(about, row) {
  return [
    format.position(about.axis, row.position),
    row.series !== about.series[0] && h("small", {}, row.series),
  ];
}

function promptCell(row, search) {
  const text = row.prompt ? marked(row.prompt, search) : "The prompt's text is not in this row.";
  return [
    h("a.open", { id: `group-${row.key}`, href: groupLink(row, search) }, row.id),
    row.images > 0 && [" ", badge(format.count(row.images, "image"))],
    h(row.prompt ? "p" : "p.muted", {}, text),
  ];
}

function sampleCell(row, search) {
  const labels = {
    failed: ["failed", "bad"],
    dropped: ["dropped", "plain"],
    samples: ["sample failed", "warning"],
  };
  const problem = row.problem && h("p", {}, badge(...labels[row.problem]), " ", marked(row.message, search));
  return [problem, row.best && h("p", {}, marked(row.best, search))];
}

/** Draw the samples' rewards on one scale for the whole page. */
function dots(rewards, [low, high]) {
  const distinct = [...new Set(rewards)].slice(0, MAX_DOTS);
  const dot = (reward) => h("i", { style: { left: `${(100 * (reward - low)) / (high - low || 1)}%` } });
  return (
    distinct.length > 0 &&
    h(
      "span.dots",
      { role: "img", "aria-label": `Rewards: ${distinct.map(format.number).join(", ")}` },
      distinct.map(dot),
    )
  );
}

function pager(page, query) {
  const offset = Number(query.offset ?? 0);
  const step = (id, text, to) =>
    h("a.button", { id, href: link("groups", { ...query, offset: to || null }) }, text);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    offset > 0 && step("previous", "Previous", Math.max(offset - PAGE_ROWS, 0)),
    h(
      "span.muted",
      {},
      `${format.number(offset + 1)}–${format.number(offset + page.rows.length)} of ${format.number(page.total)}`,
    ),
    offset + PAGE_ROWS < page.total && step("next", "Next", offset + PAGE_ROWS),
  );
}

function moveFocus(event) {
  const row = event.target.closest("tbody tr");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("a").focus();
}
