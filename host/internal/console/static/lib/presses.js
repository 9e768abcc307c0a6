// A control that acts takes a press only if the user can have meant it. Such a control says what it does, and to what,
// in `data-acts`. The mouse, touch and the keyboard all end in a click, so this is the one place that decides.

/** How long a control must have been shown, in one place, before anyone can have aimed at it. In milliseconds. */
const reactionTime = 500;
/** A press that comes this soon after another, in the same place, repeats it. A slow double click takes about 1 s. */
const repeatTime = 1500;
/** How far a hand strays in a double click or tap, in pixels. */
const slop = 24;

/**
 * A press of a key has no point. `control` is what its click landed on, or null for none, and `acts` what that did then.
 * @typedef {{start: number, end: number, point?: {x: number, y: number}, held?: boolean, control?: Element | null, acts?: string}} Press
 */
/** @typedef {{start: number, byPointer: boolean}} Attempt */
/** @typedef {{acts: string, shown: number, moved: number, left: number, top: number, scrolled: number}} Sighting */

/** @type {WeakMap<Element, Sighting>} */
const sightings = new WeakMap();
/** @type {Press | undefined} */
let latest;
/** @type {Press | undefined} The one before the latest. */
let previous;
/** @type {{time: number, form: Element | null} | undefined} */
let typed;
let timer = 0;

export function guardPresses() {
  const first = { capture: true };
  addEventListener("pointerdown", ({ timeStamp, x, y }) => begin(timeStamp, { point: { x, y } }), first);
  addEventListener("pointermove", onPointerMove, first);
  addEventListener("pointercancel", forget, first); // The touch became a scroll.
  addEventListener("keydown", onKeyDown, first);
  addEventListener("input", onInput, first);
  addEventListener("click", onClick, first);
}

/**
 * Changes the page, and notes which controls that adds, changes or moves.
 * @param {() => void} draw
 */
export function watchControls(draw) {
  for (const control of controls()) sight(control, "user");
  draw();
  for (const control of controls()) sight(control, "page");
  dim();
}

/**
 * @param {number} time
 * @param {Pick<Press, "point" | "held">} how
 */
function begin(time, how) {
  // A key that clicked nothing, such as the Enter that picks a word in an input method, has nothing to repeat.
  if (!latest || latest.point || latest.control !== undefined) previous = latest;
  latest = { start: time, end: time, ...how };
  return latest;
}

/** The user has turned to something else, so the next press repeats none. */
function forget() {
  latest = undefined;
}

/** @param {PointerEvent} event */
function onPointerMove({ x, y, buttons }) {
  if (buttons === 0 && latest?.point && Math.hypot(x - latest.point.x, y - latest.point.y) > 2 * slop) forget();
}

/** @param {KeyboardEvent} event */
function onKeyDown({ key, repeat, timeStamp }) {
  // Enter clicks as it goes down, and on every repeat. Space clicks once, as it comes up.
  if (key === "Enter" || (key === " " && !repeat)) begin(timeStamp, { held: repeat });
  else if (!repeat) forget();
}

/** @param {Event} event */
function onInput(event) {
  if (!(event instanceof InputEvent && event.target instanceof Element)) return;
  typed = { time: event.timeStamp, form: event.target.closest("form") };
  forget();
}

/** @param {MouseEvent} event */
function onClick(event) {
  const { target } = event;
  if (!(target instanceof Element)) return;
  if (target.closest("label") && !target.matches("input, select, textarea")) return; // A label passes its click on to its field.

  // A screen reader clicks with no press before it.
  const press = latest && latest.control === undefined ? latest : begin(event.timeStamp, {});
  const control = target.closest("[data-acts]") ?? target.closest("a, button, summary");
  const acts = control?.getAttribute("data-acts") ?? undefined;
  const double = event.detail > 1;
  let meant = !press.held;
  if (control && acts) {
    sight(control, "user");
    meant &&= !double && isReady(control, { start: press.start, byPointer: Boolean(press.point) }, previous);
  } else if (control) {
    // What only changes the view may be clicked at any speed, but not by the rest of a double click on something else.
    meant &&= !double || control === previous?.control;
  }
  Object.assign(press, { end: event.timeStamp, control, acts });
  if (!meant) {
    event.preventDefault();
    event.stopImmediatePropagation();
  }
  dim();
}

/**
 * @param {Element} control
 * @param {Attempt} press
 * @param {Press | undefined} before
 */
function isReady(control, press, before) {
  const seen = sightings.get(control);
  if (!seen) return false;
  if (before && repeats(press, before, control)) {
    const secondTry = before.control === control && before.acts === seen.acts && control.hasAttribute("data-failed");
    if (!secondTry) return false;
  }
  if (press.byPointer) return press.start - seen.moved >= reactionTime;
  // A key goes to the focus wherever that has moved, and whoever types in a form has seen it.
  const filledIn = typed && typed.time > seen.shown && typed.form?.contains(control);
  return Boolean(filledIn) || press.start - seen.shown >= reactionTime;
}

/**
 * @param {Attempt} press
 * @param {Press} before
 * @param {Element} control
 */
function repeats(press, { end, point }, control) {
  if (press.start - end >= repeatTime) return false;
  if (!point) return !press.byPointer;
  const { left, right, top, bottom } = control.getBoundingClientRect();
  return point.x > left - slop && point.x < right + slop && point.y > top - slop && point.y < bottom + slop;
}

/**
 * Notes what a control does, and where it is.
 * @param {Element} control
 * @param {"user" | "page"} scroller Who has done any scrolling since the last look. A user's own is no surprise.
 */
function sight(control, scroller) {
  const now = performance.now();
  const acts = control.getAttribute("data-acts") ?? "";
  const { left, top } = control.getBoundingClientRect();
  let scrolled = 0;
  for (let parent = control.parentElement; parent; parent = parent.parentElement) scrolled += parent.scrollTop;

  const last = sightings.get(control);
  let [shown, moved] = [now, now];
  if (last?.acts === acts) {
    const still = (/** @type {number} */ by) => Math.abs(by) < 2;
    const onlyScrolled = scroller === "user" && still(top - last.top + scrolled - last.scrolled);
    shown = last.shown;
    if (still(left - last.left) && (still(top - last.top) || onlyScrolled)) moved = last.moved;
  }
  sightings.set(control, { acts, shown, moved, left, top, scrolled });
}

/** Marks the controls that would not take a press, so that a refusal is no riddle. */
function dim() {
  clearTimeout(timer);
  const start = performance.now();
  const unfinished = latest && latest.control === undefined;
  const before = unfinished ? previous : latest;
  let waiting = false;
  for (const control of controls()) {
    const byPointer = isReady(control, { start, byPointer: true }, before);
    const byKey = !(control.closest("form") ?? control).contains(document.activeElement) || isReady(control, { start, byPointer: false }, before);
    control.ariaDisabled = byPointer && byKey ? null : "true";
    waiting ||= control.ariaDisabled !== null;
  }
  if (waiting) timer = setTimeout(dim, 50);
}

function controls() {
  return document.querySelectorAll("[data-acts]");
}
