import { refresh } from "./api/poll.js";
import { followLink } from "./api/signin.js";
import { render } from "./lib/dom.js";
import { onFrame, redraw } from "./lib/frame.js";
import { guardPresses, watchControls } from "./lib/presses.js";
import { href, route } from "./lib/router.js";
import { onKey } from "./ui/keys.js";
import { shell } from "./ui/shell.js";
import { applyTheme } from "./ui/theme.js";

const root = /** @type {HTMLElement} */ (document.getElementById("console"));

applyTheme();
addEventListener("popstate", followLink); // It comes before hashchange, and so before any frame could show the code.
await followLink();
nameHomePage();

guardPresses();
onFrame(() => watchControls(() => render(root, shell("", undefined))));
addEventListener("hashchange", nameHomePage);
addEventListener("hashchange", redraw);
addEventListener("storage", refresh); // Another tab has signed in or out.
addEventListener("keydown", onKey);
setInterval(redraw, 500); // Ages, durations and open bars follow the clock.
redraw();

/** An address with no path is the overview. With a filter, it is a link to the list of runs. */
function nameHomePage() {
  const { path, query } = route();
  if (path.length > 0) return;
  const filtered = [...query.keys()].some((name) => name !== "dialog");
  history.replaceState(null, "", `${href([filtered ? "runs" : "overview"])}${query.size > 0 ? `?${query}` : ""}`);
}
