// A model's answer as Markdown. The library only parses it. Its tokens become views, so no string is ever markup.

import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";
import { indented } from "../lib/json.js";
import MarkdownIt from "../third_party/markdown-it/markdown-it.esm.min.mjs";
import { icon } from "./icons.js";

/** @import {Props, View} from "../lib/dom.js" */
/** @import {Token} from "../third_party/markdown-it/markdown-it.esm.min.mjs" */

const parser = new MarkdownIt({ html: false, linkify: true });

/** A longer answer, in characters, is shown as its source. It would be too slow to parse for every chunk. */
const longest = 100_000;

/**
 * @param {string | undefined} text
 * @param {boolean} streaming
 */
export function answerText(text = "", streaming = false) {
  return (text !== "" || streaming) && markdown("", { text, streaming });
}

const markdown = component("div.prose.markdown", (/** @type {{text: string, streaming: boolean}} */ _) => {
  let showSource = false;
  /** @type {{text: string, streaming: boolean, views: View[]} | undefined} */
  let last;
  const toggle = () => {
    showSource = !showSource;
    redraw();
  };
  return ({ text, streaming }) => {
    const source = h("p.source", { dir: "auto", class: streaming && "streaming" }, text);
    if (text === "" || text.length > longest) return source;
    if (last?.text !== text || last.streaming !== streaming) last = { text, streaming, views: rendered(text, streaming) };
    return [
      showSource ? source : h("div.rendered", {}, last.views),
      h("button.quiet", { title: "Show the source", "aria-label": "Show the source", "aria-pressed": String(showSource), onclick: toggle }, icon("tool")),
    ];
  };
});

/**
 * @param {string} text
 * @param {boolean} streaming
 */
function rendered(text, streaming) {
  // Markdown would take the backslashes and asterisks out of an answer that is JSON.
  const json = indented(text);
  const views = json !== text || /^\s*\{\s*"/.test(text) ? [codeBlock(json)] : viewsOf(parser.parse(text, {}));
  if (!streaming) return views;
  const end = views.at(-1);
  if (typeof end === "object" && end.selector === "p") return views.with(-1, { ...end, props: { ...end.props, class: "streaming" } });
  return [...views, h("p.streaming")];
}

/**
 * Nests a flat list of tokens.
 * @param {Token[]} tokens
 * @returns {View[]}
 */
function viewsOf(tokens) {
  /** @type {View[]} */
  let views = [];
  /** @type {{token: Token, siblings: View[]}[]} */
  const open = [];
  for (const token of tokens) {
    if (token.hidden) continue;
    if (token.nesting > 0) {
      open.push({ token, siblings: views });
      views = [];
    } else if (token.nesting < 0) {
      const parent = open.pop();
      parent?.siblings.push(element(parent.token, views));
      views = parent?.siblings ?? views;
    } else {
      for (const view of leaf(token)) views.push(view);
    }
  }
  return views;
}

/**
 * @param {Token} token
 * @returns {View[]}
 */
function leaf(token) {
  switch (token.type) {
    case "inline":
      return viewsOf(token.children ?? []);
    case "softbreak":
    case "hardbreak":
      return ["\n"];
    case "code_inline":
      return [h("code", {}, token.content)];
    case "code_block":
    case "fence":
      return [codeBlock(token.content)];
    case "hr":
      return [h("hr")];
    case "image": // Loading it would send whatever the model put in its address to another site.
      return [link(String(token.attrGet("src")), [token.content ? `Image: ${token.content}` : "Image"])];
    default:
      return [token.content];
  }
}

/**
 * @param {Token} token Its tag is one of the parser's own, never the text's.
 * @param {View[]} children
 */
function element(token, children) {
  const { tag } = token;
  if (tag === "a") return link(String(token.attrGet("href")), children);
  if (tag === "table") return h("div.wide", { tabindex: 0 }, h("table", {}, children));
  // The page's own headings come first in its outline.
  if (/^h\d$/.test(tag)) return h("h4", { class: tag, dir: "auto" }, children);
  /** @type {Props} */
  const props = {
    dir: ["p", "ul", "ol"].includes(tag) && "auto",
    start: token.attrGet("start") ?? undefined,
    class: String(token.attrGet("style") ?? "").replace("text-align:", "align-"),
  };
  return h(tag, props, children);
}

/**
 * Any address but one of the web or of mail, such as a script's or one within the console, is not a link.
 * @param {string} address
 * @param {View[]} label
 */
function link(address, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return h("span", { title: address }, label);
  return h("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, label);
}

/** @param {string} text */
function codeBlock(text) {
  return h("pre.code", { tabindex: 0 }, text);
}
