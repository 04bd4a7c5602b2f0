// Reads the server's API, and builds the page's own URLs.

export const REFRESH_MS = 2000;

export class ApiError extends Error {
  /** `status` is 0 if the server did not answer. `command` may help. */
  constructor(status, message, command) {
    super(message);
    this.status = status;
    this.command = command;
  }
}

let requests = new AbortController();

/** End all requests that are under way, as if the server had refused them. */
export function giveUp() {
  requests.abort();
  requests = new AbortController();
}

function noAnswer(error) {
  throw new ApiError(0, error.message);
}

export function setKey(key) {
  sessionStorage.setItem("key", key);
}

export function hasKey() {
  return Boolean(sessionStorage.getItem("key"));
}

export async function get(route, params = {}) {
  return JSON.parse(await (await request(route, params)).text().catch(noAnswer));
}

export async function request(route, params) {
  const bytes = new TextEncoder().encode(sessionStorage.getItem("key") ?? "");
  const headers = hasKey() ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
  const url = `api/${route}${query({ run: here().run, ...params })}`;
  const response = await fetch(url, { headers, signal: requests.signal }).catch(noAnswer);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(response.status, body.error?.message ?? response.statusText, body.error?.command);
}

/** Return what the page's URL names. With several sources, it starts with a run's number: `#/2/groups`. */
export function here() {
  const url = new URL(location.hash.slice(1) || "/", location.origin);
  const [, run, view] = url.pathname.match(/^\/(?:(\d+)\/)?(.*)/);
  return { run, view, params: Object.fromEntries(url.searchParams) };
}

/** Return the URL of a view: "", "groups" or "group". By default it stays in the run that is shown. */
export function link(view, params = {}, run = here().run) {
  return `#/${run ? `${run}/` : ""}${view}${query(params)}`;
}

export function groupLink(row, search) {
  return link("group", { key: row.key, id: row.id, at: row.position, text: search, sample: row.sample });
}

function query(params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}
