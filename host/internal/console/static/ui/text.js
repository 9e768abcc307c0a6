// Views of what models, tools and users wrote.

import { h } from "../lib/dom.js";
import { line } from "../lib/format.js";
import { fields, pretty } from "../lib/json.js";

/** @import {Attachment, ToolCall} from "../api/events.js" */
/** @import {View} from "../lib/dom.js" */

const unseen = /((?![\n\t ])[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}])/u;

/**
 * Spells out the characters that a reader cannot see, or that reorder what they do see.
 * @param {string} text
 * @returns {View[]}
 */
export function spelled(text) {
  return text.split(unseen).map((part, i) => {
    if (i % 2 === 0) return part;
    return h("mark", { title: "A hidden character" }, `U+${part.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}`);
  });
}

/**
 * @param {string | undefined} text
 * @param {boolean} streaming
 */
export function prose(text, streaming = false) {
  return (Boolean(text) || streaming) && h("p.prose", { dir: "auto", class: streaming && "streaming" }, text);
}

/** @param {string} text */
export function code(text) {
  return h("pre.code", { tabindex: 0 }, text || h("span.muted", {}, "Empty"));
}

/**
 * Shows all of a call's arguments. Strings keep their lines, so that a file or a script can be read.
 * @param {Pick<ToolCall, "arguments" | "raw_arguments">} call
 */
export function argumentList(call) {
  if (call.raw_arguments) return h("pre.code", {}, spelled(call.raw_arguments));
  const rows = fields(call.arguments).flatMap(([name, value]) => [
    h("dt", {}, spelled(name)),
    typeof value === "string" ? h("dd.string", {}, spelled(value)) : h("dd", {}, spelled(pretty(value))),
  ]);
  return rows.length > 0 ? h("dl.arguments", {}, rows) : h("p.muted", {}, "No arguments");
}

/** @param {ToolCall} call */
export function argumentLine(call) {
  const brief = (/** @type {unknown} */ value) => JSON.stringify(typeof value === "string" ? value.slice(0, 200) : value);
  return spelled(line(call.raw_arguments ?? fields(call.arguments).map(([name, value]) => `${name}: ${brief(value)}`).join(", ")));
}

/** @param {Attachment[] | undefined} all */
export function attachments(all) {
  const one = (/** @type {Attachment} */ { name, media_type: type = "", data }) =>
    /^image\/(png|jpeg|gif|webp)$/.test(type)
      ? h("img", { src: `data:${type};base64,${data}`, alt: name ?? "An attached image" })
      : h("span.chip", {}, name || type || "A file");
  return Boolean(all?.length) && h("div.attachments", {}, all?.map(one));
}
