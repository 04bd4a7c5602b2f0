// Shows one sequence token by token, coloured by logprob or by the gap to a reference.
// An image takes one place, however many tokens it has.

import { h } from "./dom.js";
import * as format from "./format.js";
import { image } from "./images.js";
import { bringIntoView } from "./jumps.js";

const PAGE_TOKENS = 2000; // drawn at once; sixteen whole samples would be half a million elements
const FULL_LOGPROB = 5; // the sizes at which a colour is strongest
const FULL_GAP = 2;

/** Return the choices of colour for samples that have the logprobs of these stages. */
export function colourings(references) {
  return [["logprob", "logprob"], ...references.map((stage) => [stage, `gap to ${stage}`])];
}

export function tokenLegend(colour) {
  const swatch = (kind, strength, text) =>
    h(`span.token.${kind}`, { style: { "--strength": strength } }, text);
  const scale =
    colour === "logprob"
      ? [
          swatch("low", 0.05, "likely"),
          swatch("low", 0.5, `−${FULL_LOGPROB / 2}`),
          swatch("low", 1, `−${FULL_LOGPROB} or less`),
        ]
      : [
          swatch("low", 1, `−${FULL_GAP}: the policy finds it less likely`),
          swatch("high", 1, `+${FULL_GAP}: more likely`),
        ];
  return h(
    "p.token-legend",
    {},
    scale,
    swatch("masked", 0, "context: no loss"),
    swatch("forced", 0, "forced: no loss"),
    h("span", {}, h("span.version", {}, "v2"), " sampled by this version from here"),
  );
}

/**
 * Return {element, reveal(index)}. `marksVersions` asks for a mark at the first version too.
 * `onRead` gets the readout of the current token, and `onPick` the index of one that the reader chose.
 */
export function tokenList(tokens, { colour, marksVersions, onRead, onPick }) {
  const forced = new Set(tokens.forced);
  const images = new Map(tokens.images.map((one) => [one.start, one]));
  const places = []; // the index of the token at each
  for (let index = 0; index < tokens.ids.length; index = Math.max(images.get(index)?.end ?? 0, index + 1))
    places.push(index);
  const count = places.length;
  const starts = versionStarts(tokens.versions, marksVersions);
  const onchange = () => onPick(places[pages.value]);
  const pages = h("select", { "aria-label": "Page of tokens", onchange }, pageOptions(tokens, places, starts));
  const next = h("button", { onclick: () => onPick(places[first + PAGE_TOKENS]) }, "Next tokens");
  let first = 0; // the page's first place
  let spans = [];
  let current = -1;

  function turnTo(place) {
    first = place - (place % PAGE_TOKENS);
    const length = Math.min(PAGE_TOKENS, count - first);
    spans = places
      .slice(first, first + length)
      .map((index) =>
        images.has(index) ? imageSpan(images.get(index)) : tokenSpan(tokens, index, colour, forced),
      );
    const mark = (at) => (starts.has(at) ? [h("span.version", {}, `v${starts.get(at)}`)] : []);
    box.replaceChildren(...spans.flatMap((span, offset) => [...mark(places[first + offset]), span]));
    pages.value = first;
    next.hidden = first + length === count;
    current = first - 1;
  }

  function select(place) {
    if (place < 0 || place >= count) return;
    if (!spans[place - first]) turnTo(place);
    document.querySelector(".tokens .current")?.classList.remove("current");
    current = place;
    spans[place - first].classList.add("current");
    onRead(describe(tokens, places[place], forced));
  }

  function reveal(index) {
    select(places.findLastIndex((start) => start <= index));
    const span = spans[current - first];
    if (!span) return;
    bringIntoView(span);
    if (document.activeElement !== pages) box.focus({ preventScroll: true });
  }

  function onkeydown(event) {
    const target = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: count - 1 }[event.key];
    if (target === undefined || event.altKey) return;
    event.preventDefault();
    select(target);
    spans[current - first]?.scrollIntoView({ block: "nearest" });
  }

  /** Return a listener that acts on the place under the pointer. */
  const atPointer = (action) => (event) => {
    const offset = spans.indexOf(event.target);
    if (offset >= 0) action(first + offset);
  };

  const box = h("div.text.tokens", {
    tabindex: 0,
    role: "application",
    "aria-label": "Tokens",
    onkeydown,
    onpointermove: atPointer(select),
    onclick: atPointer((place) => onPick(places[place])),
  });
  const lacks = !values(tokens, colour) && h("p.muted", {}, "This sample lacks those logprobs.");
  turnTo(0);
  const bar = count > PAGE_TOKENS && h("div.token-bar", {}, pages);
  return { element: h("div", {}, lacks, bar, box, next), reveal };
}

/** Return an option for each page of tokens, which names the versions that begin in it. */
function pageOptions(tokens, places, starts) {
  return Array.from({ length: Math.ceil(places.length / PAGE_TOKENS) }, (_, page) => {
    const value = page * PAGE_TOKENS;
    const [from, to] = [places[value], (places[value + PAGE_TOKENS] ?? tokens.ids.length) - 1];
    const begun = [...starts].filter(([at]) => from <= at && at <= to).map(([, version]) => ` · v${version}`);
    return h("option", { value }, `Tokens ${format.number(from)}–${format.number(to)}`, begun);
  });
}

/** Return the version at each token whose version is not that of the sampled token before it. */
function versionStarts(spans, withFirst) {
  const isStart = (span, index) => (index ? span.version !== spans[index - 1].version : withFirst);
  return new Map(spans.filter(isStart).map((span) => [span.start, span.version]));
}

/** Return the function that gives a token's value, from -1 to 1, or null if the sequence lacks it. */
function values({ logprobs, references }, colour) {
  if (colour === "logprob") return logprobs && ((index) => logprobs[index] / FULL_LOGPROB);
  return (
    logprobs && references[colour] && ((index) => (logprobs[index] - references[colour][index]) / FULL_GAP)
  );
}

function imageSpan({ sha256, start, end }) {
  return image({ sha256, tokens: end - start });
}

function tokenSpan(tokens, index, colour, forced) {
  const id = tokens.ids[index];
  const piece = tokens.pieces ? tokens.pieces[index].replaceAll("\n", "↵\n") : `${id} `;
  const bytes = { "data-bytes": tokens.partial_bytes[id] }; // shown if it completes no character
  if (tokens.loss_mask?.[index] === 0)
    return h(forced.has(index) ? "span.token.forced" : "span.token.masked", bytes, piece);
  const value = values(tokens, colour)?.(index) ?? 0;
  return h(
    value > 0 ? "span.token.high" : "span.token.low",
    { style: { "--strength": Math.min(Math.abs(value), 1) }, ...bytes },
    piece,
  );
}

function describe(tokens, index, forced) {
  const id = tokens.ids[index];
  const bytes = tokens.partial_bytes[id];
  const references = Object.entries(tokens.references).map(([stage, all]) => [stage, all[index]]);
  const write = format.numbers([tokens.logprobs?.[index], ...references.map(([, logprob]) => logprob)]);
  const facts = [`#${index}`, `id ${id}`];
  if (tokens.loss_mask?.[index] === 0) facts.push(`${forced.has(index) ? "forced" : "context"}, no loss`);
  else if (tokens.logprobs) facts.push(`logprob ${write(tokens.logprobs[index])}`);
  for (const [stage, logprob] of references) facts.push(`${stage} ${write(logprob)}`);
  const span = tokens.versions.find(({ start, end }) => start <= index && index < end);
  if (span) facts.push(`version ${span.version}`);
  const name = bytes ? `bytes ${bytes}` : tokens.pieces && JSON.stringify(tokens.pieces[index]);
  return [name && h("code", { dir: "ltr" }, name), " ", facts.join(" · ")];
}
