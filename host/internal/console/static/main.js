import { refresh } from "./api/poll.js";
import { followLink } from "./api/signin.js";
import { render } from "./lib/dom.js";
import { onFrame, redraw } from "./lib/frame.js";
import { guardPresses, watchControls } from "./lib/presses.js";
import { onKey } from "./ui/keys.js";
import { shell } from "./ui/shell.js";
import { applyTheme } from "./ui/theme.js";

const root = /** @type {HTMLElement} */ (document.getElementById("console"));

applyTheme();
addEventListener("popstate", followLink); // It comes before hashchange, and so before any frame could show the code.
await followLink();

guardPresses();
onFrame(() => watchControls(() => render(root, shell("", undefined))));
addEventListener("hashchange", redraw);
addEventListener("storage", refresh); // Another tab has signed in or out.
addEventListener("keydown", onKey);
setInterval(redraw, 500); // Ages, durations and open bars follow the clock.
redraw();
