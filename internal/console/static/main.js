import { render } from "./lib/dom.js";
import { onFrame, redraw } from "./lib/frame.js";
import { onKey } from "./ui/keys.js";
import { shell } from "./ui/shell.js";
import { applyTheme } from "./ui/theme.js";

const root = /** @type {HTMLElement} */ (document.getElementById("console"));

applyTheme();
onFrame(() => render(root, shell("", undefined)));
addEventListener("hashchange", redraw);
addEventListener("keydown", onKey);
setInterval(redraw, 500); // Ages, durations and open bars follow the clock.
redraw();
