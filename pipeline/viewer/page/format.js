// Writes numbers, times and ranges. A missing value is a dash.

const NONE = "–";
const DIGITS = 3; // significant ones, unless more are needed
const SHORT_DIGITS = 6;
const MAX_DIGITS = 15; // values that differ only after these differ by a float's rounding
const PLAIN = Array.from(
  { length: MAX_DIGITS },
  (_, index) => new Intl.NumberFormat("en", { maximumSignificantDigits: index + 1 }),
);
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export function number(value) {
  return rounded(value, DIGITS);
}

/** Return a function that writes these values with the digits that tell them apart. It rounds no short one. */
export function numbers(values) {
  const known = values.filter((value) => value != null);
  const distinct = (digits) => new Set(known.map((value) => rounded(value, digits))).size;
  const all = distinct(MAX_DIGITS);
  let digits = DIGITS;
  while (distinct(digits) < all) digits++;
  const isShort = (value) => Number(value?.toPrecision(SHORT_DIGITS)) === value;
  return (value) => rounded(value, isShort(value) ? MAX_DIGITS : digits);
}

function rounded(value, digits) {
  if (value == null) return NONE;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(digits)).toExponential();
  return (size >= 10 ** digits ? WHOLE : PLAIN[digits - 1]).format(value || 0);
}

export function signed(value, write = number) {
  return (value > 0 ? "+" : "") + write(value);
}

export function percent(share) {
  if (share > 0.999 && share < 1) return "99.9%"; // so that 100% means all
  return share == null ? NONE : `${number(Math.round(1000 * share) / 10 || 100 * share)}%`;
}

export function count(amount, noun) {
  return `${WHOLE.format(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** Write a length of time, as in "45 s", "5 min" or "2 h 10 min". */
export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 2) return `${Math.floor(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Write a step, a row's number or a time, as the source's axis has it. */
export function position(axis, value) {
  return axis === "time" ? new Date(1000 * value).toLocaleTimeString("en-GB") : WHOLE.format(value);
}

/** Write a range of positions, as in "step 12" or "rows 1–64". */
export function range(axis, start, end) {
  if (axis === "time") {
    const minute = (time) => position(axis, time).slice(0, 5);
    return end - start < 60 ? position(axis, start) : `${minute(start)}–${minute(end + 1)}`;
  }
  if (start === end) return `${axis} ${position(axis, start)}`;
  return `${axis}s ${position(axis, start)}–${position(axis, end)}`;
}

export function versions(sorted) {
  return sorted.length > 1 ? `${sorted[0]}–${sorted.at(-1)}` : String(sorted[0] ?? NONE);
}

export function capital(text) {
  return text[0].toUpperCase() + text.slice(1);
}
