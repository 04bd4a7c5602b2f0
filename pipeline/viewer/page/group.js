// One group: its prompt, and its samples side by side, as text or as tokens.

import { get, link } from "./api.js";
import { asText, conversation, messageContent, sharedLength, text } from "./conversation.js";
import { badge, h, menu, notices, onceInView, refresh } from "./dom.js";
import * as format from "./format.js";
import { image, openImages } from "./images.js";
import { colourings, tokenLegend, tokenList } from "./tokens.js";

export function groupView(about) {
  const top = h("div");
  const controls = h("div");
  const samples = h("div");
  let loaded = { url: null, group: null };
  let params;

  const choose = (event) =>
    location.replace(link("group", { ...params, [event.target.name]: event.target.value }));

  const view = {
    title: "Group",
    element: h("div", {}, top, controls, samples),
    async load(given) {
      const url = link("group", { key: given.key, id: given.id });
      const isNew = url !== loaded.url;
      const group = isNew ? await get("group", { key: given.key, id: given.id }) : loaded.group;
      return () => {
        loaded = { url, group };
        params = given;
        view.title = `Group ${group.id}`;
        if (isNew) {
          openImages(given.key);
          top.replaceChildren(header(about, group, params));
          controls.replaceChildren(group.samples.length ? choices(group, choose) : "");
        }
        for (const field of controls.querySelectorAll("select")) field.value = params[field.name] ?? "";
        samples.replaceChildren(sampleCards(group, params));
        return null;
      };
    },
  };
  return view;
}

function header(about, group, { at, text: search }) {
  const neighbours = link("groups", about.axis === "step" ? { start: at, end: at } : {});
  const place = at && h("a", { href: neighbours }, format.range(about.axis, Number(at), Number(at)));
  const folded = (title, content) => h("details", {}, h("summary", {}, title), content);
  const fields = (object) =>
    h(
      "dl.fields",
      {},
      Object.entries(object).map(([name, value]) => [
        h("dt", {}, name),
        h("dd", {}, text(asText(value), search)),
      ]),
    );
  return h(
    "div",
    {},
    h("div.heading", {}, h("h1", {}, h("span.muted", {}, "Group "), group.id), place),
    group.failure && h("p.banner.bad", {}, group.failure),
    h(
      "div.card.prompt",
      {},
      h("section", {}, h("h2", {}, "Prompt"), h("div.long", {}, prompt(group, search))),
      h(
        "section",
        {},
        Object.keys(group.meta).length > 0 && [h("h2", {}, "Columns"), h("div.long", {}, fields(group.meta))],
        group.rendered_prompt &&
          folded(
            `As the model saw it: ${format.count(group.prompt_tokens, "token")}`,
            messageContent(group.rendered_prompt, search),
          ),
        Object.keys(group.settings).length > 0 && folded("Sampling and options", fields(group.settings)),
      ),
    ),
  );
}

function prompt(group, search) {
  if (Array.isArray(group.prompt)) return conversation(group.prompt, search);
  const shown = group.prompt ?? group.rendered_prompt;
  return [
    !Array.isArray(shown) && group.prompt_images.map((sha256) => image({ sha256 })),
    shown ? messageContent(shown, search) : h("p.muted", {}, "The prompt's text is not in this row."),
  ];
}

function choices(group, onchange) {
  const views = [
    ["", "text"],
    ...colourings(group.references).map(([value, name]) => [value, `tokens, by ${name}`]),
  ];
  return h(
    "div.heading.controls",
    {},
    h("h2", {}, format.count(group.samples.length, "sample")),
    menu("Show", { name: "colour", onchange }, views),
    menu("Order", { name: "order", onchange }, [
      ["", "highest reward first"],
      ["lowest", "lowest reward first"],
      ["drawn", "as drawn"],
    ]),
  );
}

function sampleCards(group, params) {
  const sign = { drawn: 0, lowest: 1 }[params.order] ?? -1;
  const numbered = group.samples.map((sample, index) => ({ ...sample, index }));
  if (sign) numbered.sort((a, b) => (a.reward == null) - (b.reward == null) || sign * (a.reward - b.reward));
  const cards = numbered.map((sample) => sampleCard(group, sample, params));
  return h(
    "div",
    {},
    params.colour && [notices([group.vocabulary_notice]), tokenLegend(params.colour)],
    h("div.samples", {}, cards),
  );
}

function sampleCard(group, sample, params) {
  const figure = (title, value, tone = "plain") =>
    h("div", {}, h("dt", {}, title), h(`dd.${tone}`, {}, value));
  const direction = sample.advantage > 0 ? "good" : sample.advantage < 0 ? "bad" : "plain";
  const versions = [...new Set(sample.sequences.flatMap((sequence) => sequence.versions))].sort(
    (a, b) => a - b,
  );
  const sequences = sample.sequences.map((sequence, number) => [
    number > 0 && h("h4.branch", {}, `Branch ${number}`),
    params.colour
      ? lazyTokens(params, sample.index, number)
      : sequenceText(group, sample, number, params.text),
  ]);
  const box = h("div.long", { tabindex: 0 }, sequences);
  if (params.text) onceInView(box, () => scrollToMatch(box));
  return h(
    "article.card.sample",
    {},
    h("h3", {}, `Sample ${sample.index}`, sample.finish_reason === "length" && badge("truncated", "warning")),
    h(
      "dl.figures",
      {},
      figure("reward", format.number(sample.reward)),
      figure("advantage", format.signed(sample.advantage), direction),
      figure("tokens", format.number(sample.drawn_tokens)),
      figure("version", format.versions(versions)),
    ),
    h(
      "p.parts",
      {},
      Object.entries(sample.rewards).map(([name, part]) => badge(`${name} ${format.number(part)}`)),
    ),
    sample.error && h("p.banner.bad", {}, sample.error),
    box,
  );
}

function scrollToMatch(box) {
  const match = box.querySelector("mark");
  if (!match) return;
  const depth = match.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (depth > box.clientHeight / 3) box.scrollTop = depth - 60;
}

/** Show a sequence's messages from where they leave the prompt, or for a branch, the sample's own. */
function sequenceText(group, sample, number, search) {
  const { messages, text: content } = sample.sequences[number];
  if (!messages)
    return content
      ? text(content, search)
      : h("p.muted", {}, content == null ? "This sample has only tokens." : "The text is empty.");
  const before = number ? sample.sequences[0].messages : group.prompt;
  const shared = Array.isArray(before) ? Math.min(sharedLength(messages, before), messages.length - 1) : 0;
  const start =
    number > 0 &&
    shared > 0 &&
    h(
      "details",
      {},
      h("summary", {}, `After the same ${format.count(shared, "message")}`),
      conversation(messages.slice(0, shared), search),
    );
  return [start, conversation(messages.slice(shared), search)];
}

/** Return an element that loads a sequence's tokens once it comes into view. */
function lazyTokens({ key, id, colour }, sample, sequence) {
  const element = h("div.lazy", {}, h("p.muted", {}, "Loading tokens…"));
  onceInView(element, async () => {
    try {
      refresh(element, tokenList(await get("tokens", { key, id, sample, sequence }), colour));
    } catch (error) {
      refresh(element, h("p.banner.bad", {}, `The tokens did not load: ${error.message}`));
    }
  });
  return element;
}
