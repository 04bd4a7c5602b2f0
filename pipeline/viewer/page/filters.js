// The form that filters the table of groups. Its state is the URL's.

import { link } from "./api.js";
import { h, menu } from "./dom.js";
import * as format from "./format.js";

const TYPING_MS = 300;

/** What a URL leaves out to show the first page. */
export const FIRST_PAGE = { after: null, until: null, offset: null };

export class Filters {
  #params = {};
  #timer;

  constructor(about) {
    const amount = { type: "number", step: "any" };
    const onsubmit = (event) => event.preventDefault();
    this.element = h(
      "form.controls",
      { role: "search", onsubmit, oninput: () => this.#applySoon() },
      h(
        "label.wide",
        {},
        h("span", {}, "Search"),
        h("input", {
          name: "text",
          type: "search",
          maxlength: 1000,
          placeholder: "Prompts, samples, columns, ids, errors",
        }),
      ),
      about.axis !== "time" && pair(format.capital(about.axis), "start", "end", { type: "number", min: 0 }),
      pair("Mean reward", "min_reward", "max_reward", amount),
      menu("Errors", { name: "problem" }, [
        ["", "with or without"],
        ["any", "any error"],
        ["failed", "job failed"],
        ["samples", "sample failed"],
        ["dropped", "dropped"],
        ["none", "none"],
      ]),
      about.series.length > 1 &&
        menu("Groups of", { name: "series" }, [["", "all"], ...about.series.map((name) => [name, name])]),
      h(
        "fieldset.one-sample",
        {},
        h("legend", {}, "One sample has all of"),
        pair("Reward", "min_sample_reward", "max_sample_reward", amount),
        menu("Finish reason", { name: "finish" }, [
          ["", "any"],
          ["stop", "stop"],
          ["length", "length (truncated)"],
        ]),
        h(
          "label",
          {},
          h("span", {}, "Version"),
          h("input", { name: "version", type: "number", min: 0, placeholder: "any" }),
        ),
      ),
    );
  }

  /** Show these parameters, unless the reader is typing others. */
  show(params) {
    this.#params = params;
    if (this.#timer) return;
    for (const field of this.element.elements) {
      const value = params[field.name] ?? "";
      if (field.name && field.value !== value) field.value = value;
    }
  }

  #applySoon() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#timer = null;
      if (location.hash.split("?")[0] !== link("groups")) return; // the reader has gone on
      const values = Object.fromEntries(new FormData(this.element));
      location.replace(link("groups", { ...this.#params, ...values, ...FIRST_PAGE }));
    }, TYPING_MS);
  }
}

function pair(title, low, high, type) {
  const input = (name, word) =>
    h("input", { ...type, name, placeholder: word, "aria-label": `${title} ${word}` });
  return h("fieldset", {}, h("legend", {}, title), input(low, "from"), input(high, "to"));
}
