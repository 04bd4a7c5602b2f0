// Shows chat messages with their images, thinking and tool calls. Any field may have an unexpected shape.

import { h, marked } from "./dom.js";
import * as format from "./format.js";
import { image, isImage } from "./images.js";

const THINKING_FIELDS = ["reasoning_content", "reasoning", "thinking"];
const MAX_UNFOLDED = 4000; // characters
const HEAD = 300; // of a longer text, the characters before the fold and after it
const TAIL = 600;
const ROLES = ["system", "user", "assistant", "tool"];

export function conversation(messages, search) {
  return messages.map((message) => {
    const thinking = THINKING_FIELDS.map((field) => message[field]).find(Boolean);
    const calls = [message.tool_calls ?? []].flat();
    return h(
      `div.message.${ROLES.includes(message.role) ? message.role : "other"}`,
      {},
      h("h4", {}, asText(message.role), message.name && ` · ${asText(message.name)}`),
      thinking && thought(asText(thinking), search),
      messageContent(message.content, search),
      calls.map((call) => toolCall(call?.function ?? call, search)),
    );
  });
}

/** Return a message's content: a text, or texts and images in their order. */
export function messageContent(value, search) {
  const parts = Array.isArray(value) && value.some(isImage) ? value : null;
  const words = (given) => asText(given) && text(asText(given), search);
  return parts ? parts.map((part) => (isImage(part) ? image(part) : words([part]))) : words(value);
}

/** Return a text. The middle of a long one is folded, because its answer is at the end. */
export function text(content, search) {
  const element = h("div.text", { dir: "auto", tabindex: -1 });
  const unfold = () => element.replaceChildren(...[marked(content, search)].flat());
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
  element.append(
    characters.slice(0, HEAD).join(""),
    h("button.fold", { onclick }, `Show the ${between} between`),
    characters.slice(-TAIL).join(""),
  );
  return element;
}

function contains(content, search) {
  return Boolean(search) && content.toLowerCase().includes(search.toLowerCase());
}

/** Return how many messages two conversations begin with alike. */
export function sharedLength(first, second) {
  const differs = first.findIndex(
    (message, index) => JSON.stringify(message) !== JSON.stringify(second[index]),
  );
  return differs < 0 ? first.length : differs;
}

export function asText(value) {
  if (value == null || typeof value === "string") return value ?? "";
  const isParts = Array.isArray(value) && value.every((part) => typeof part?.text === "string");
  return isParts ? value.map((part) => part.text).join("") : JSON.stringify(value, null, 2);
}

function thought(content, search) {
  return h(
    "details.thinking",
    { open: contains(content, search) || content.length < 600 },
    h("summary", {}, "Thinking"),
    text(content, search),
  );
}

function toolCall(call, search) {
  const name = h("h5", {}, "Calls ", h("code", {}, marked(asText(call?.name), search)));
  // Code in JSON is one line, so each of its escaped line ends gets a real one too.
  const lines = asText(call?.arguments ?? call).replace(/\\./g, (escape) =>
    escape === "\\n" ? "\\n\n" : escape,
  );
  return h("div.call", {}, name, text(lines, search));
}
