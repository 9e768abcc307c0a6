import { redraw } from "../lib/frame.js";

/**
 * Returns a function that goes to the step or call that the address names: once, as soon as it is drawn,
 * and again if a link to the same address is followed.
 * @param {AbortSignal} signal
 */
export function revealer(signal) {
  let revealed = "";
  const again = (/** @type {MouseEvent} */ { target }) => {
    if (!(target instanceof Element) || target.closest("a")?.href !== location.href) return;
    revealed = "";
    redraw();
  };
  addEventListener("click", again, { signal });

  return (/** @type {string} */ anchor) =>
    queueMicrotask(() => {
      if (anchor === revealed) return;
      const element = document.querySelector(`[data-anchor="${CSS.escape(anchor)}"]`);
      revealed = element ? anchor : "";
      if (!(element instanceof HTMLElement)) return;
      element.focus({ preventScroll: true });
      element.scrollIntoView({ block: "start" });
    });
}
