// A bar chart. It is made of plain elements, so its text keeps its size at any width and its colours follow the theme.

import { component, h } from "../lib/dom.js";
import { redraw } from "../lib/frame.js";

/** @import {Child} from "../lib/dom.js" */

/** @typedef {{label: string, value: number, upper?: number, text: string}} Bar `upper` is a second, paler bar behind the first. */
/**
 * `headline` and `note` sum the bars up, and give way to those of the bar under the pointer. `ceiling` rounds the top of the axis.
 * @typedef {{title: Child, tone: string, headline: string, note: string, bars: Bar[], format: (value: number) => string,
 *   ceiling: (most: number) => number}} Plot
 */

export const plot = component("figure.card.plot", (/** @type {Plot} */ _) => {
  let pointed = -1;
  const point = (/** @type {number} */ index) => {
    pointed = index;
    redraw();
  };

  return ({ title, tone, headline, note, bars, format, ceiling }) => {
    const tallest = bars.reduce((a, b) => ((b.upper ?? b.value) > (a.upper ?? a.value) ? b : a));
    const most = tallest.upper ?? tallest.value;
    const top = ceiling(most);
    const fill = (/** @type {string} */ selector, value = 0) => value > 0 && h(selector, { vars: { height: `${(100 * value) / top}%` } });
    const [first, middle, last] = [0, bars.length >> 1, bars.length - 1].map((i) => bars[i]?.label);
    const description = `From ${first} to ${last}. ${most > 0 ? `Highest at ${tallest.label}: ${tallest.text}.` : "There is nothing to plot."}`;
    const bar = bars[pointed];
    return [
      h("figcaption", {}, h("h2", {}, title), h("p", {}, h("b", {}, bar ? bar.text : headline), " ", h("span.muted", {}, bar ? bar.label : note))),
      h(
        "div.chart",
        { class: `of-${tone}`, role: "img", "aria-label": description },
        h("div.y-axis", {}, (most > 0 ? [top, top / 2, 0] : []).map((tick) => h("span", {}, tick ? format(tick) : "0"))),
        h(
          "div.columns",
          // A finger leaves as soon as it lifts, and the figure must stay to be read.
          { onpointerleave: (event) => event.pointerType === "touch" || point(-1) },
          bars.map(({ value, upper }, i) => h("div", { class: i === pointed && "pointed", onpointerenter: () => point(i) }, fill("i.upper", upper), fill("i", value))),
        ),
        h("div.x-axis", {}, [first, bars.length % 2 === 1 && middle, last].map((label) => h("span", {}, label))),
      ),
    ];
  };
});

/**
 * Returns a round number that is no less than another, and whose half is round too.
 * @param {number} most
 */
export function roundUp(most) {
  const unit = 10 ** Math.floor(Math.log10(most || 1));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= most) ?? 10);
}
