// Shows the view that the URL names, keeps it fresh, and says why if it cannot.
//
// A view is {element, title, load(params)}. `load` fetches, and returns a function that draws. That returns
// the milliseconds until the next load, or null for none. It is told if the reader comes back from a group.

import { ApiError, REFRESH_MS, get, giveUp, hasKey, here, link, setKey } from "./api.js";
import { comparisonView, runMenu } from "./comparison.js";
import { h, problemBanner, refresh, sentence } from "./dom.js";
import * as format from "./format.js";
import { groupView } from "./group.js";
import { groupsView } from "./groups.js";
import { runView } from "./run.js";

const VIEWS = new Map([
  ["", runView],
  ["groups", groupsView],
  ["group", groupView],
]);
const LATE_MS = 5000; // without an answer, until the page says how old it is
const PATIENCE_MS = { first: 15_000, most: 240_000 }; // for an answer, before the page asks again
const CLICK_MS = 300;
const main = document.querySelector("main");
const alertBox = document.getElementById("alert");
const places = new Map(); // by URL: where the reader was, for the back button
const views = new Map(); // by name, so that the table still has its rows after the back button

let sources; // what each one is
let shownRun;
let shown = { name: null, view: null };
let latest = 0; // the number of the navigation that may draw
let drawnAt;
let trouble = null; // the error of the last load
let patience = PATIENCE_MS.first;

async function navigate() {
  const navigation = ++latest;
  const { run, view: name, params } = here();
  if (!VIEWS.has(name)) return location.replace(link(""));
  if (run !== shownRun) views.clear();
  shownRun = run;

  let delay = 0;
  let lateAt = Date.now() + LATE_MS;
  while (delay != null && navigation === latest) {
    const started = Date.now();
    const watching = setInterval(() => navigation === latest && watch(started, lateAt), 1000);
    try {
      if (!sources || name !== "group") await readSources(); // the jumps within a group ask for nothing
      if (navigation !== latest) return;
      const about = sources[(run ?? 1) - 1];
      if (!about) return location.replace("#/");
      const isComparison = sources.length > 1 && !run;
      if (isComparison && name) return location.replace(link(name, params, 1));
      showSource(about, run);
      if (!views.has(name)) views.set(name, isComparison ? comparisonView(sources) : VIEWS.get(name)(about));
      const view = views.get(name);
      const draw = await whileBusy(view.load(params), view !== shown.view);
      if (main.matches(":active")) await pause(CLICK_MS); // a click on what is replaced would be lost
      if (navigation !== latest) return;
      trouble = null;
      refresh(alertBox);
      delay = view === shown.view ? draw() : open(name, view, draw);
      drawnAt = Date.now();
      lateAt = drawnAt + LATE_MS + 2 * (drawnAt - started); // a long search is slow each time
      document.title = [view.title, !isComparison && about.title, "Rollstream"].filter(Boolean).join(" · ");
    } catch (error) {
      if (navigation !== latest) return;
      if (!(error instanceof ApiError)) reportError(error);
      delay = showError(error, name);
    } finally {
      clearInterval(watching);
    }
    await pause(delay);
  }
}

/** Load the page anew if `rollstream view` has been started again with other sources. */
async function readSources() {
  const served = (await get("about")).sources;
  if (sources && JSON.stringify(served) !== JSON.stringify(sources)) location.reload();
  sources ??= served;
}

/** Say so if a load is late, and end it if it hangs. */
function watch(started, lateAt) {
  if (Date.now() > lateAt) showAlert(trouble ?? { message: "Waiting for `rollstream view`." });
  if (Date.now() > started + patience) {
    patience = Math.min(2 * patience, PATIENCE_MS.most); // it may only have been slow
    giveUp();
  }
}

/** Replace the view, and put the reader back where they left it. */
function open(name, view, draw) {
  const place = places.get(location.hash);
  const isBack = shown.name === "group" && Boolean(place);
  if (shown.name === "group") views.delete("group"); // it may hold much text
  shown = { name, view };
  main.replaceChildren(view.element);
  const delay = draw(isBack);
  const tab = name ? "nav-groups" : sources.length > 1 && !shownRun ? "nav-compare" : "nav-run";
  document.querySelectorAll("header nav a").forEach((a) => (a.ariaCurrent = a.id === tab ? "page" : null));
  (document.getElementById(place?.focus) ?? main).focus({ preventScroll: true });
  scrollTo(0, place?.scroll ?? 0);
  return delay;
}

async function whileBusy(loading, isVisible) {
  if (isVisible) main.ariaBusy = "true";
  return loading.finally(() => (main.ariaBusy = null));
}

/** Wait for `delay`, and then for the tab to be in view. */
async function pause(delay) {
  await new Promise((resolve) => setTimeout(resolve, delay));
  if (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** Name the source in the header, and point the tabs at it. */
function showSource(source, run) {
  const kinds = { live: "Live run", output: "Output", training: "Training folder" };
  const title = [`${kinds[source.kind]} `, h("b", {}, source.title)];
  refresh(document.getElementById("source"), sources.length > 1 ? run && runMenu(sources, run) : title);
  document.getElementById("nav-compare").hidden = sources.length < 2;
  document.getElementById("nav-run").href = link("", {}, run ?? (sources.length > 1 && 1));
  document.getElementById("nav-groups").href = link("groups");
}

/** Say what went wrong and what to do. Returns when to try again. */
function showError(error, name) {
  const { status } = error;
  const mayPass = !(status >= 400 && status < 500);
  if (status === 401 || shown.view !== views.get(name) || status === 404) {
    views.delete(shown.name);
    shown = { name: null, view: null };
    const wayOut = h("p.empty", {}, h("a", { href: link("groups") }, "Show all rollouts"));
    refresh(main, status === 401 ? keyForm() : (!mayPass || status === 500) && wayOut);
  }
  const message = "`rollstream view` does not answer. Start it again, and this page goes on by itself.";
  trouble = mayPass ? (status === 0 ? { message } : error) : null;
  if (status === 401) refresh(alertBox);
  else showAlert(trouble ?? error);
  return mayPass ? REFRESH_MS : null;
}

/** Show a message above the view, with the view's age. The style sheet greys the view meanwhile. */
function showAlert({ message, command }) {
  const age = shown.view && drawnAt && `This page is ${format.duration((Date.now() - drawnAt) / 1000)} old. `;
  const text = [age && h("b", { "aria-live": "off" }, age), sentence(message)];
  refresh(alertBox, problemBanner("trouble", text, command));
}

function keyForm() {
  const input = h("input", { id: "key", type: "password", required: true, autofocus: true });
  const onsubmit = (event) => {
    event.preventDefault();
    setKey(input.value);
    navigate();
  };
  const hint = hasKey()
    ? "That key was refused."
    : "Enter the key of `rollstream view`: its `ROLLSTREAM_API_KEY` or `--api-key`.";
  const field = h("label", {}, h("span", {}, "Key"), input);
  return h("form.card.key", { onsubmit }, h("p", {}, sentence(hint)), field, h("button", {}, "Open"));
}

function setTheme(theme) {
  document.documentElement.style.colorScheme = theme;
  localStorage.setItem("theme", theme);
}

document.getElementById("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = system === "dark" ? "light" : "dark";
  setTheme(localStorage.getItem("theme") === other ? "" : other);
});
addEventListener("hashchange", (event) => {
  places.set(new URL(event.oldURL).hash, { scroll: scrollY, focus: document.activeElement.id });
  navigate();
});
history.scrollRestoration = "manual";
setTheme(localStorage.getItem("theme") ?? "");
navigate();
