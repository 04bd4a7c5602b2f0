// Shows texts, and chat messages with their images, thinking, tool calls and origin.

import { h, marked } from "./dom.js";
import * as format from "./format.js";
import { image } from "./images.js";

const MAX_UNFOLDED = 4000; // characters
const HEAD = 300; // of a longer text, the characters before the fold and after it
const TAIL = 600;
const ROLES = ["system", "user", "assistant", "tool"];
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
const CODE = /(```[^]*?(?:```|$)|`[^`\n]+`)/;

export function conversation(messages, search) {
  return messages.map((message) => {
    const role = ROLES.includes(message.role) ? message.role : "other";
    const isContext = message.origin && message.origin !== "sampled";
    return h(
      `div.message.${role}${isContext ? ".context" : ""}`,
      {},
      h("h4", {}, message.role, message.name && ` · ${message.name}`, origin(message)),
      message.thinking && thought(message.thinking, search),
      messageContent(message.content, search),
      message.calls.map((call) => toolCall(call, search)),
    );
  });
}

/** Say where a reply of an episode comes from, and whether it has loss. */
function origin({ origin: kind, turn, sequence }) {
  const by = turn?.versions.length ? ` by v${format.versions(turn.versions)}` : "";
  const count = turn && turn.end - turn.start - turn.loss_tokens;
  const forced = count ? ` · ${count} forced` : "";
  const words = {
    sampled: () => `sampled${by} · loss on ${format.count(turn.loss_tokens, "token")}${forced}`,
    repeated: () => `sampled${by} in ${sequenceName(sequence)} · no loss here`,
    agent: () => "written by the agent · no loss",
    unknown: () => "may be sampled or the agent's: see its tokens",
  }[kind];
  return words && h("span.origin", {}, " ", words());
}

export function sequenceName(number) {
  return number ? `branch ${number}` : "the main sequence";
}

/** Return texts and images in their order. */
export function messageContent(parts, search) {
  return parts.map((part) => (typeof part === "string" ? part && text(part, search) : image(part)));
}

/** Return a text. The middle of a long one is folded, because its answer is at the end. */
export function text(content, search) {
  const element = h("div.text", { tabindex: -1 });
  const unfold = () => element.replaceChildren(prose(content, search));
  if (content.length <= MAX_UNFOLDED || contains(content, search)) {
    unfold();
    return element;
  }
  const characters = [...content];
  const onclick = () => {
    unfold();
    element.focus({ preventScroll: true });
  };
  const between = format.count(characters.length - HEAD - TAIL, "character");
  const tail = characters.slice(-TAIL).join("");
  const isInCode = content.slice(0, -tail.length).split("```").length % 2 === 0;
  element.append(
    prose(characters.slice(0, HEAD).join("")),
    h("button.fold", { onclick }, `Show the ${between} between`),
    prose(tail, null, isInCode),
  );
  return element;
}

/** Return a text with its matches marked. Its code runs left to right, even within Arabic or Hebrew. */
function prose(content, search, startsInCode = false) {
  if (!RIGHT_TO_LEFT.test(content) || search?.includes("`")) return h("span", {}, marked(content, search));
  const opening = startsInCode ? "```" : "";
  const parts = (opening + content).split(CODE).map((part, index) => {
    const words = marked(index === 1 ? part.slice(opening.length) : part, search);
    return index % 2 ? h(part.startsWith("```") ? "bdi.fenced" : "bdi", { dir: "ltr" }, words) : words;
  });
  return h("span", {}, parts);
}

function contains(content, search) {
  return Boolean(search) && [marked(content, search)].flat().length > 1;
}

function thought(content, search) {
  return h(
    "details.thinking",
    { open: content.length < 600 || contains(content, search) },
    h("summary", {}, "Thinking"),
    text(content, search),
  );
}

function toolCall([name, given], search) {
  // Code in JSON is one line, so each of its escaped line ends gets a real one too.
  const lines = given.replace(/\\./g, (escape) => (escape === "\\n" ? "\\n\n" : escape));
  return h("div.call", {}, h("h5", {}, "Calls ", h("code", {}, marked(name, search))), text(lines, search));
}
