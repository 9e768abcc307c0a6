// Views are trees of plain objects, and render changes only what differs from the last tree. So a live update
// keeps focus, selection, scroll and half-typed text. A string becomes a text node, and never markup.

/** @typedef {{[T in keyof HTMLElementEventMap as `on${T}`]?: (event: HTMLElementEventMap[T]) => void}} Handlers */
/** @typedef {string | number | boolean | undefined} Attribute */
/**
 * `key` tells an element from its siblings. `vars` sets CSS variables, as the policy forbids style attributes.
 * @typedef {Handlers & {key?: string | number, vars?: Record<string, string>, mounted?: (element: HTMLElement) => void}
 *   & {[name: string]: Attribute | object}} Props
 */
/** @typedef {{selector: string, props: Props, children: View[] | ((element: Element) => View[]), key: string}} Tag */
/** @typedef {Tag | string} View */
/** @typedef {View | false | undefined} Maybe */
/** @typedef {Maybe | Maybe[]} Child */

/** @type {WeakMap<Node, Tag>} */
const drawn = new WeakMap();

/**
 * @param {string} selector A tag and its classes, such as "p.note.small".
 * @param {Props} props
 * @param {Child[]} children
 * @returns {Tag}
 */
export function h(selector, props = {}, ...children) {
  const className = [...selector.split(".").slice(1), props.class].filter(Boolean).join(" ");
  return { selector, props: { ...props, class: className || undefined }, children: flatten(children), key: "" };
}

/**
 * An element with no key is known by its position among the arguments, so a sibling may come and go.
 * @param {Child[]} children
 * @returns {View[]}
 */
function flatten(children) {
  return children.flatMap((child, position) =>
    [child].flat().flatMap(/** @returns {View[]} */ (view, i) => {
      if (!view || typeof view === "string") return view ? [view] : [];
      return [{ ...view, key: `${view.selector} ${position} ${view.props.key ?? i}` }];
    }),
  );
}

/** @type {Map<Element, AbortController>} */
const alive = new Map();

/**
 * Defines a view that has state. Setup runs once for each key, and its signal ends when the view leaves the page.
 * @template T
 * @param {string} selector
 * @param {(first: T, signal: AbortSignal) => (input: T) => Child} setup
 * @returns {(key: string | number, input: T) => Tag}
 */
export function component(selector, setup) {
  /** @type {WeakMap<Element, (input: T) => Child>} */
  const instances = new WeakMap();
  return (key, input) => ({
    ...h(selector, { key }),
    children(element) {
      let draw = instances.get(element);
      if (!draw) {
        const life = new AbortController();
        alive.set(element, life);
        instances.set(element, (draw = setup(input, life.signal)));
      }
      return flatten([draw(input)]);
    },
  });
}

/**
 * Makes an element's children match the views.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function render(parent, ...children) {
  patchChildren(parent, flatten(children));
  for (const [element, life] of alive) {
    if (!element.isConnected && alive.delete(element)) life.abort();
  }
}

/**
 * @param {Element} parent
 * @param {View[]} views
 */
function patchChildren(parent, views) {
  const wanted = new Set(views.map((view) => typeof view !== "string" && view.key));
  /** @type {Map<string, Element>} */
  const kept = new Map();
  // Removing first means that what stays need not move, and an element that moves loses focus.
  for (const element of [...parent.children]) {
    const key = drawn.get(element)?.key;
    if (key && wanted.has(key) && !kept.has(key)) kept.set(key, element);
    else element.remove();
  }
  let next = parent.firstChild;
  for (const view of views) {
    /** @type {ChildNode} */
    let node;
    if (typeof view === "string") {
      node = next instanceof Text ? next : new Text();
      patchText(/** @type {Text} */ (node), view);
    } else {
      while (next instanceof Text) next = discard(next);
      node = kept.get(view.key) ?? create(parent, view);
      kept.delete(view.key);
      patch(/** @type {HTMLElement} */ (node), view);
    }
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  while (next) next = discard(next);
}

/** @param {ChildNode} node */
function discard(node) {
  const after = node.nextSibling;
  node.remove();
  return after;
}

/**
 * @param {Text} node
 * @param {string} text
 */
function patchText(node, text) {
  if (node.data === text) return;
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length)); // This keeps a selection.
  else node.data = text;
}

/**
 * @param {Element} parent
 * @param {Tag} view
 */
function create(parent, { selector, props: { mounted } }) {
  const [tag = ""] = selector.split(".");
  if (tag === "svg" || parent instanceof SVGElement) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  const element = document.createElement(tag);
  if (mounted) queueMicrotask(() => mounted(element));
  return element;
}

/**
 * It compares with the last view and not with the element, so what the user opened or typed stays.
 * @param {HTMLElement} element
 * @param {Tag} view
 */
function patch(element, view) {
  const before = drawn.get(element)?.props ?? {};
  drawn.set(element, view);
  for (const name of Object.keys({ ...before, ...view.props })) {
    const value = view.props[name];
    if (value === before[name] || name === "key" || name === "mounted") continue;
    if (name === "vars") {
      for (const [variable, text] of Object.entries(view.props.vars ?? {})) element.style.setProperty(`--${variable}`, text);
    } else if (name.startsWith("on")) {
      Reflect.set(element, name, value ?? null);
    } else if (value === undefined || value === false) {
      element.removeAttribute(name);
    } else {
      element.setAttribute(name, value === true ? "" : String(value));
    }
    // Once the user has changed a field, it no longer follows its attribute.
    if (name === "value" && element instanceof HTMLInputElement && element !== document.activeElement) element.value = String(value ?? "");
    if (name === "selected" || name === "checked") Reflect.set(element, name, Boolean(value));
  }
  patchChildren(element, Array.isArray(view.children) ? view.children : view.children(element));
}
