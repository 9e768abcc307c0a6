/** @import {Usage} from "../api/events.js" */

/** @param {number} ms */
export function duration(ms) {
  if (ms < 999.5) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours === 0) return `${minutes}m ${seconds % 60}s`;
  return hours < 24 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const units = [["day", 86_400_000], ["hour", 3_600_000], ["minute", 60_000], ["second", 1000]];

/** @param {number} time */
export function fromNow(time) {
  const ms = time - Date.now();
  const [unit, size] = units.find(([, size]) => Math.abs(ms) >= size) ?? [];
  return unit && size ? relative.format(Math.trunc(ms / size), unit) : "just now";
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const exact = new Intl.NumberFormat("en");

/** @param {number} n */
export function count(n) {
  return (n < 10_000 ? exact : compact).format(n);
}

/**
 * @param {number} n
 * @param {string} noun
 */
export function plural(n, noun) {
  return `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
}

/** @param {Usage} usage */
export function tokens({ input, output, cached, estimated }) {
  return `${count(input)} in${cached ? ` (${count(cached)} cached)` : ""} · ${count(output)} out${estimated ? " (estimated)" : ""}`;
}

/** @param {Usage} usage */
export function totalTokens({ input, output, estimated }) {
  return `${estimated ? "~" : ""}${count(input + output)}`;
}

/** @param {Usage} usage It has no dollars where the price is not known. */
export function cost({ dollars, estimated }) {
  if (!dollars) return "–";
  const amount = dollars < 0.0001 ? "<$0.0001" : `$${dollars.toFixed(dollars < 1 ? 4 : 2)}`;
  return `${estimated ? "~" : ""}${amount}`;
}

/**
 * Makes text fit on one line.
 * @param {string} text
 * @param {number} most
 */
export function line(text, most = 200) {
  const letters = [...text.slice(0, 8 * most).replace(/\s+/g, " ").trim()];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : letters.join("");
}
