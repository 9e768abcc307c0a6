import { h } from "../lib/dom.js";

const paths = {
  runs: "M2 4h6M5 8h7M9 12h5",
  approvals: "M8 1.8l5 1.8v4c0 3-2 5.3-5 6.6-3-1.3-5-3.6-5-6.6v-4zM5.8 8l1.6 1.6 2.9-3.1",
  sessions: "M2.5 3h11v8h-6l-3 2.5V11h-2z",
  skills: "M8 4.2C6.7 3.2 4.8 2.8 2 3v9.5c2.8-.2 4.7.2 6 1.2 1.3-1 3.2-1.4 6-1.2V3c-2.8-.2-4.7.2-6 1.2zv9.5",
  triggers: "M9 1.5L3.5 9h4L7 14.5 12.5 7h-4z",
  model: "M8 2l1.5 4.5L14 8l-4.5 1.5L8 14l-1.5-4.5L2 8l4.5-1.5z",
  compaction: "M3 8h10M5.5 2.5L8 5l2.5-2.5M5.5 13.5L8 11l2.5 2.5",
  tool: "M5.5 4.5L2 8l3.5 3.5M10.5 4.5L14 8l-3.5 3.5",
  agent: "M3.5 2.5v5a3 3 0 003 3H13M10 7.5l3 3-3 3",
  wait: "M8 2a6 6 0 100 12A6 6 0 008 2zM8 5v3.2l2 1.3",
  fork: "M8 14V9.5L4 5.5v-3M8 9.5l4-4v-3M2.3 4L4 2.3 5.7 4M10.3 4L12 2.3 13.7 4",
  retry: "M13 8a5 5 0 11-1.6-3.7L13 5.8M13 2.5v3.3H9.7",
  stop: "M4 4h8v8H4z",
  request: "M4 2h5l3 3v9H4zM6.3 8h3.4M6.3 11h3.4",
  warn: "M8 2.2l6.3 11H1.7zM8 6.5v3M8 11.4v.1",
  info: "M8 2a6 6 0 100 12A6 6 0 008 2zM8 7.5V11M8 5.2v.1",
  check: "M3 8.5l3.2 3.2L13 4.5",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M8 3v10M3 8h10",
  user: "M8 2.5a2.7 2.7 0 100 5.4 2.7 2.7 0 000-5.4zM3 13.5c.6-2.3 2.5-3.3 5-3.3s4.4 1 5 3.3",
  theme: "M8 2a6 6 0 100 12A6 6 0 008 2zv12M8 5h5M8 8h6M8 11h5",
  keys: "M1.5 4h13v8h-13zM5 9.5h6M4.5 6.6h.1M8 6.6h.1M11.5 6.6h.1",
  leave: "M6.5 2.5H3v11h3.5M6.5 8H14M11 5l3 3-3 3",
  overview: "M2.5 2.5h4.5v6H2.5zM9 2.5h4.5V6H9zM9 8h4.5v5.5H9zM2.5 10.5H7v3H2.5z",
  usage: "M3 13.5V9M8 13.5v-11M13 13.5V6",
  backtests: "M5.5 2h5M6.5 2v4.5L3 12.5a1 1 0 00.9 1.5h8.2a1 1 0 00.9-1.5L9.5 6.5V2M4.6 10h6.8",
  deliveries: "M14 2L2 6.8l4.8 2.4L9.2 14zM6.8 9.2L14 2",
  key: "M5.3 7.7a3 3 0 100 6 3 3 0 000-6zM7.5 8.5l6-6M11.5 4.5l2 2",
  edit: "M2.5 13.5l.7-3L11 2.7 13.3 5l-7.8 7.8z",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  thumbUp: "M5 7l2.7-5c1.2 0 1.9.9 1.7 2L9 6.3h3.6a1.3 1.3 0 011.3 1.6l-1 4.5a1.3 1.3 0 01-1.3 1.1H5zM5 7H2.2v6.5H5",
  thumbDown: "M5 9l2.7 5c1.2 0 1.9-.9 1.7-2L9 9.7h3.6a1.3 1.3 0 001.3-1.6l-1-4.5a1.3 1.3 0 00-1.3-1.1H5zM5 9H2.2V2.5H5",
  compare: "M2 3h12v10H2zM8 3v10",
};

/** @typedef {keyof typeof paths} Icon */

/** @param {Icon} name */
export function icon(name) {
  return h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: paths[name] }));
}
