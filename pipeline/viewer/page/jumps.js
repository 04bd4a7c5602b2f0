// The bar under a group. It steps through the least likely tokens, the changes of version and the matches,
// and has the readout of the current token. A token is named "SAMPLE.SEQUENCE.INDEX", as in the URL.

import { h } from "./dom.js";
import * as format from "./format.js";

const LEAST_LIKELY = 20; // the server sends as many of each sequence
const SETTLING_FRAMES = 5;

let target; // a weak reference to the element that was last brought into view

/** Return the samples' least likely tokens with loss, as {token, logprob}, the least likely first. */
export function leastLikely(samples) {
  const all = samples.flatMap(({ index, sequences }) =>
    sequences.flatMap((sequence, number) =>
      sequence.least_likely.map(([logprob, at]) => ({ token: `${index}.${number}.${at}`, logprob })),
    ),
  );
  return all.sort((a, b) => a.logprob - b.logprob).slice(0, LEAST_LIKELY);
}

/** Return each token that has another version than the one that its sample sampled before it. */
export function versionChanges(samples) {
  return samples.flatMap(({ index, sequences }) => {
    // The sample's own sequence has the last turn, so its branches come first.
    const spans = [...sequences.keys()]
      .map((place) => (place + 1) % sequences.length)
      .flatMap((number) => sequences[number].versions.map((span) => ({ ...span, number })));
    return spans
      .filter((span, place) => place > 0 && span.version !== spans[place - 1].version)
      .map((span) => `${index}.${span.number}.${span.start}`);
  });
}

/** Return the bar. `go` changes parameters of the URL. */
export function jumpBar(go) {
  const readout = h("p.readout", { "aria-live": "polite" });
  let marks = [];
  let colour;
  const toToken = (token) => go({ token, colour: colour || "logprob" });
  const unlikely = stepper("Least likely", "L", toToken);
  const version = stepper("Version change", "V", toToken);
  const matches = stepper("Match", "N", (match) => go({ match, colour: null }));
  const element = h("div.card.jumps", {}, unlikely.element, version.element, matches.element, readout);
  return {
    element,
    read: (...facts) => readout.replaceChildren(h("span", {}, facts)),

    /** Take the stops from the samples and the marked matches that are shown. */
    offer(samples, shownMarks, params) {
      marks = shownMarks;
      colour = params.colour;
      element.hidden = !samples.length;
      unlikely.offer(leastLikely(samples).map(({ token }) => token));
      version.offer(versionChanges(samples));
      // Tokens have no marks, so among them the one stop leads back to the text.
      matches.offer(colour && params.text ? ["1"] : marks.map((_, index) => String(index + 1)));
      const hint = colour ? "Tap or point at a token, or use the arrow keys." : "";
      readout.replaceChildren(hint || (params.text && !marks.length ? "Nothing here matches." : ""));
    },

    /** Count the place that the URL names, and show it if it is a match. */
    moveTo({ token, match }) {
      unlikely.moveTo(token);
      version.moveTo(token);
      matches.moveTo(match && String(match));
      document.querySelector("mark.current")?.classList.remove("current");
      const mark = marks[match - 1];
      if (!mark) return;
      mark.classList.add("current");
      mark.closest("details")?.setAttribute("open", "");
      bringIntoView(mark);
    },
  };
}

/** Return two buttons that step through a list of stops, back and forth, and wrap around. */
function stepper(title, key, onStop) {
  const count = h("span.count");
  let stops = [];
  let current = -1;
  const step = (by) => () => {
    current = (Math.max(current + by, -1) + stops.length) % stops.length;
    onStop(stops[current]);
  };
  const back = { "aria-label": `Previous: ${title}`, title: `Previous (Shift+${key})` };
  const element = h(
    "fieldset",
    {},
    h("button", { onclick: step(-1), "aria-keyshortcuts": `Shift+${key}`, ...back }, "‹"),
    h("button", { onclick: step(1), "aria-keyshortcuts": key }, title, count, h("kbd", {}, key)),
  );
  return {
    element,
    offer(given) {
      stops = given;
      element.hidden = element.disabled = !stops.length;
    },
    moveTo(stop) {
      current = stops.indexOf(stop);
      count.textContent = current < 0 ? "" : `${format.number(current + 1)}/${format.number(stops.length)}`;
    },
  };
}

/** Scroll to an element. Cards get their height only as they come near, so it may need several frames. */
export async function bringIntoView(element) {
  target = new WeakRef(element);
  for (let frame = 0; frame < SETTLING_FRAMES && target.deref() === element; frame++) {
    if (!isVisible(element)) element.scrollIntoView({ block: "center" });
    await new Promise(requestAnimationFrame);
  }
}

/** Make a change that may move the target of the last jump, and keep that in view if it was. */
export function keepingTarget(change) {
  const element = target?.deref();
  const wasVisible = element && isVisible(element);
  change();
  if (wasVisible) bringIntoView(element);
}

/** True unless the element is scrolled away, or lies under a bar. */
function isVisible(element) {
  const { x, y, width, height } = element.getClientRects()[0] ?? element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const shortcut = `${event.shiftKey ? "Shift+" : ""}${event.key.toUpperCase()}`;
  [...document.querySelectorAll(".jumps button")].find((one) => one.ariaKeyShortcuts === shortcut)?.click();
});
