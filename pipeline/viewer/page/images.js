// Shows the images of the open group. Each is fetched once, when it first comes into view.

import { request } from "./api.js";
import { h, onceInView } from "./dom.js";
import * as format from "./format.js";

let open = { key: null, urls: new Map() }; // the promise of each image's URL, by hash

/** Free the images of the last group, and take further ones from the group at `key`. */
export function openImages(key) {
  for (const url of open.urls.values()) url.then(URL.revokeObjectURL, () => {});
  open = { key, urls: new Map() };
}

/** Return an image, which a click enlarges. `tokens` is how many it stands for, if that is known. */
export function image({ sha256, tokens }) {
  const frame = h("span.frame", {}, h("span.muted", {}, "Loading an image…"));
  onceInView(frame, async () => {
    try {
      const src = await urlOf(sha256);
      const onclick = () => button.setAttribute("aria-pressed", button.ariaPressed !== "true");
      const picture = h("img", { src, alt: `Image ${sha256.slice(0, 8)}` });
      const button = h("button", { onclick, "aria-pressed": "false", title: "Enlarge" }, picture);
      frame.replaceChildren(button);
    } catch (error) {
      frame.replaceChildren(h("span.badge.bad", {}, `The image did not load: ${error.message}`));
    }
  });
  return h("span.image", {}, frame, tokens && h("small.muted", {}, format.count(tokens, "token")));
}

function urlOf(hash) {
  const { key, urls } = open;
  const load = async () => URL.createObjectURL(await (await request("image", { key, hash })).blob());
  if (!urls.has(hash)) urls.set(hash, load());
  return urls.get(hash);
}
