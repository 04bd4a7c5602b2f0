// One group: its prompt, and its samples side by side, as text or as tokens.

import { get, link } from "./api.js";
import { conversation, messageContent, sequenceName, text } from "./conversation.js";
import { badge, h, menu, notices, onceInView, refresh } from "./dom.js";
import * as format from "./format.js";
import { image, openImages } from "./images.js";
import { bringIntoView, jumpBar, keepingTarget, leastLikely, versionChanges } from "./jumps.js";
import { colourings, tokenLegend, tokenList } from "./tokens.js";

export function groupView(about) {
  const top = h("div");
  const controls = h("div");
  const samples = h("div");
  const bar = jumpBar(go);
  const lists = new Map(); // by "SAMPLE.SEQUENCE": the function that loads its list of tokens
  let loaded = { url: null, group: null };
  let params = {}; // as in the URL, or as it is about to be
  let drawn = {};

  /** Change the URL. The reader's place is a `token` or a `match`, and any change replaces it. */
  function go(changes) {
    const before = link("group", params);
    params = { ...params, token: null, match: null, ...changes };
    if (link("group", params) === before) reveal();
    else location.replace(link("group", params));
  }

  function draw(group) {
    const differs = (...names) => names.some((name) => params[name] !== drawn[name]);
    const isFirst = differs("key", "id");
    if (isFirst) {
      openImages(params.key);
      controls.replaceChildren(group.samples.length ? choices(group, go) : "");
    }
    if (isFirst || differs("text")) top.replaceChildren(header(about, group, params));
    if (isFirst || differs("text", "colour", "order", "only", "sample")) {
      const shown = shownSamples(group, params);
      lists.clear();
      samples.replaceChildren(sampleCards(group, shown, params, { lists, go, onRead: bar.read }));
      for (const field of controls.querySelectorAll("[name]")) field.value = params[field.name] ?? "";
      controls.querySelector("#ends")?.setAttribute("aria-pressed", Boolean(params.only));
      bar.offer(shown, [...view.element.querySelectorAll("mark")], params);
    }
    // The place can be shown only once the view is on the page.
    if (link("group", params) !== link("group", drawn)) queueMicrotask(() => reveal(isFirst));
    drawn = params;
  }

  async function reveal(isFirst) {
    const { token } = params;
    bar.moveTo(params);
    const named = samples.querySelector(".sample[aria-current] .figures");
    if (named && isFirst && !token && !params.match) bringIntoView(named);
    const [sample, sequence, index] = token?.split(".") ?? [];
    const list = await lists.get(`${sample}.${sequence}`)?.();
    if (params.token === token) list?.reveal(Number(index));
  }

  const view = {
    title: "Group",
    element: h("div.group", {}, top, controls, samples, bar.element),
    async load(given) {
      const url = link("group", { key: given.key, id: given.id });
      const group = url === loaded.url ? loaded.group : await get("group", { key: given.key, id: given.id });
      return () => {
        loaded = { url, group };
        params = given;
        view.title = `Group ${group.id}`;
        draw(group);
        return null;
      };
    },
  };
  return view;
}

function header(about, group, { at, text: search }) {
  const neighbours = link("groups", about.axis === "step" ? { start: at, end: at } : {});
  const place = at && h("a", { href: neighbours }, format.range(about.axis, Number(at), Number(at)));
  const follow =
    about.kind !== "output" &&
    group.prompt_key &&
    h("a", { href: link("groups", { prompt: group.prompt_key }) }, "Follow this prompt");
  const folded = (title, content) => h("details", {}, h("summary", {}, title), content);
  const fields = (pairs) =>
    h(
      "dl.fields",
      {},
      pairs.map(([name, value]) => [h("dt", {}, name), h("dd", {}, text(value, search))]),
    );
  return h(
    "div",
    {},
    h("div.heading", {}, h("h1", {}, h("span.muted", {}, "Group "), group.id), place, follow),
    group.failure && h("p.banner.bad", {}, group.failure),
    h(
      "div.card.prompt",
      {},
      h("section", {}, h("h2", {}, "Prompt"), h("div.long", {}, prompt(group, search))),
      h(
        "section",
        {},
        group.columns.length > 0 && [h("h2", {}, "Columns"), h("div.long", {}, fields(group.columns))],
        group.rendered_prompt &&
          folded(
            `As the model saw it: ${format.count(group.prompt_tokens, "token")}`,
            messageContent(group.rendered_prompt),
          ),
        group.settings.length > 0 && folded("Sampling and options", fields(group.settings)),
      ),
    ),
  );
}

function prompt(group, search) {
  if (Array.isArray(group.prompt)) return conversation(group.prompt, search);
  if (group.prompt == null && group.rendered_prompt) return messageContent(group.rendered_prompt, search);
  return [
    group.prompt_images.map((sha256) => image({ sha256 })),
    group.prompt ? text(group.prompt, search) : h("p.muted", {}, "The prompt's text is not in this row."),
  ];
}

function choices(group, go) {
  const onchange = ({ target }) => go({ [target.name]: target.value });
  const find = ({ target }) => go({ text: target.value, colour: null, match: target.value && 1 });
  const onclick = ({ target }) => go({ only: target.ariaPressed === "true" ? null : "ends" });
  const views = [
    ["", "text"],
    ...colourings(group.references).map(([value, name]) => [value, `tokens, by ${name}`]),
  ];
  return h(
    "div.heading.controls",
    {},
    h("h2", {}, format.count(group.samples.length, "sample")),
    h("label", {}, h("span", {}, "Find"), h("input", { type: "search", name: "text", onchange: find })),
    menu("Show", { name: "colour", onchange }, views),
    menu("Order", { name: "order", onchange }, [
      ["", "highest reward first"],
      ["lowest", "lowest reward first"],
      ["drawn", "as sampled"],
    ]),
    ends(group.samples).length > 0 && h("button", { id: "ends", onclick }, "Best and worst"),
  );
}

/** Return the first samples with the highest and with the lowest reward, or none if no rewards differ. */
function ends(samples) {
  const rewards = samples.map((sample) => sample.reward).filter((reward) => reward != null);
  const extremes = new Set(rewards).size > 1 ? [Math.max(...rewards), Math.min(...rewards)] : [];
  return extremes.map((reward) => samples.find((sample) => sample.reward === reward));
}

function shownSamples(group, { order, only }) {
  const sign = { drawn: 0, lowest: 1 }[order] ?? -1;
  const numbered = group.samples.map((sample, index) => ({ ...sample, index }));
  const pair = ends(numbered).map((one, place) => ({ ...one, end: ["best", "worst"][place] }));
  const shown = only && pair.length ? pair : numbered;
  if (sign) shown.sort((a, b) => (a.reward == null) - (b.reward == null) || sign * (a.reward - b.reward));
  return shown;
}

function sampleCards(group, shown, params, tokens) {
  const writer = (valueOf) => format.numbers(group.samples.map(valueOf));
  const partOf = (name) => (sample) => (Object.hasOwn(sample.rewards, name) ? sample.rewards[name] : null);
  const names = new Set(group.samples.flatMap((sample) => Object.keys(sample.rewards)));
  const write = {
    reward: writer((sample) => sample.reward),
    advantage: writer((sample) => sample.advantage),
    parts: new Map([...names].map((name) => [name, writer(partOf(name))])),
  };
  const body = (sample) => (sequence, number) => [
    sample.sequences.length > 1 && branchHeading(sequence, number),
    params.colour ? lazyTokens(params, sample, number, tokens) : sequenceText(sequence, params.text),
  ];
  const jump = (token) => tokens.go({ token, colour: params.colour || "logprob" });
  const cards = shown.map((sample) => {
    const box = h("div.long", { tabindex: 0 }, sample.sequences.map(body(sample)));
    if (params.text && !params.match) onceInView(box, () => scrollToMatch(box));
    const isNamed = String(sample.index) === params.sample; // by the table, whose filters it passed
    return h("article.card.sample", { "aria-current": isNamed && "true" }, summary(sample, write, jump), box);
  });
  return h(
    "div",
    {},
    params.colour && [notices([group.vocabulary_notice]), tokenLegend(params.colour)],
    h("div.samples", {}, cards),
  );
}

function summary(sample, write, jump) {
  const figure = (title, value, tone = "plain") =>
    h("div", {}, h("dt", {}, title), h(`dd.${tone}`, {}, value));
  const total = (field) => sample.sequences.reduce((sum, sequence) => sum + sequence[field], 0);
  const direction = sample.advantage > 0 ? "good" : sample.advantage < 0 ? "bad" : "plain";
  const [unlikely] = leastLikely([sample]);
  const forced = total("forced_tokens");
  return [
    h(
      "h3",
      {},
      `Sample ${sample.index}`,
      sample.end && badge(sample.end, sample.end === "best" ? "good" : "bad"),
      sample.finish_reason === "length" && badge("truncated", "warning"),
      forced > 0 && badge(`${format.count(forced, "forced token")}, no loss`, "warning"),
    ),
    h(
      "dl.figures",
      {},
      figure("reward", write.reward(sample.reward)),
      figure("advantage", format.signed(sample.advantage, write.advantage), direction),
      figure("tokens", format.number(total("loss_tokens"))),
      figure("version", format.versions(versionsOf(sample.sequences))),
      unlikely &&
        figure(
          "least likely",
          h("button.link", { onclick: () => jump(unlikely.token) }, format.number(unlikely.logprob)),
        ),
    ),
    h(
      "p.parts",
      {},
      Object.entries(sample.rewards).map(([name, part]) => badge(`${name} ${write.parts.get(name)(part)}`)),
    ),
    sample.error && h("p.banner.bad", {}, sample.error),
  ];
}

function versionsOf(sequences) {
  const all = sequences.flatMap((sequence) => sequence.versions.map((span) => span.version));
  return [...new Set(all)].sort((a, b) => a - b);
}

function branchHeading(sequence, number) {
  const versions = versionsOf([sequence]);
  return h(
    "h4.branch",
    {},
    format.capital(sequenceName(number)),
    " ",
    versions.length > 0 && h("span.version", {}, `v${format.versions(versions)}`),
    h("span.muted", {}, ` loss on ${format.count(sequence.loss_tokens, "token")}`),
  );
}

function scrollToMatch(box) {
  const match = box.querySelector("mark");
  if (!match) return;
  const depth = match.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (depth > box.clientHeight / 3) box.scrollTop = depth - 60;
}

function sequenceText({ messages, shared_messages: shared, text: content }, search) {
  if (messages)
    return [
      shared > 0 && h("p.shared.muted", {}, `After the same ${format.count(shared, "message")}, as context`),
      conversation(messages, search),
    ];
  if (content) return text(content, search);
  return h("p.muted", {}, content == null ? "This sample has no text." : "The text is empty.");
}

/** Return an element that loads a sequence's tokens once it comes into view, or `lists` is asked for them. */
function lazyTokens({ key, id, colour }, sample, sequence, { lists, go, onRead }) {
  const count = sample.sequences[sequence].tokens;
  if (!count) return h("p.muted", {}, "This sample has no tokens.");
  // It is about as high as its tokens will be, so that those below it do not load yet.
  const style = { height: `min(${count * 2}px, 100vh)`, "min-height": "2em" };
  const element = h("div.lazy", {}, h("p.muted", { style }, "Loading tokens…"));
  const name = `${sample.index}.${sequence}`;
  const options = {
    colour,
    marksVersions: versionChanges([sample]).length > 0,
    onRead: (facts) => onRead(h("b", {}, `Sample ${sample.index} `), facts),
    onPick: (index) => go({ token: `${name}.${index}` }),
  };
  async function load() {
    try {
      const list = tokenList(await get("tokens", { key, id, sample: sample.index, sequence }), options);
      keepingTarget(() => element.replaceChildren(list.element));
      return list;
    } catch (error) {
      loading = null; // the next jump tries again
      refresh(element, h("p.banner.bad", {}, `The tokens did not load: ${error.message}`));
    }
  }
  let loading;
  lists.set(name, () => (loading ??= load()));
  onceInView(element, lists.get(name));
  return element;
}
