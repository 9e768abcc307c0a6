// Every view of the console is in the URL's fragment, so it can be linked to, and works under any path.

/** @typedef {{path: string[], query: URLSearchParams}} Route */
/** @typedef {Record<string, string | string[] | number | undefined>} Query */

/** @returns {Route} */
export function route() {
  const [, path = "", query = ""] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  return { path: path.split("/").filter(Boolean).map(decode), query: new URLSearchParams(query) };
}

/** @param {string} segment */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment; // A lone % in a typed address.
  }
}

/** @param {Query} query Empty values are left out, and a list repeats its name. */
export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().flatMap((one) => (one ? [[name, String(one)]] : [])));
  const text = String(new URLSearchParams(pairs));
  return text && `?${text}`;
}

/**
 * @param {string[]} path
 * @param {Query} query
 */
export function href(path, query = {}) {
  return `#/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;
}

/**
 * @param {string[]} path
 * @param {Query} [query]
 */
export function go(path, query) {
  const here = route();
  // A dialog that led elsewhere has done its work, and Back must not open it again.
  if (here.query.has("dialog")) history.replaceState(null, "", href(here.path, { ...Object.fromEntries(here.query), dialog: "" }));
  location.hash = href(path, query);
}

/** @param {Query} changes Made to the current query, with no new entry in the history. */
export function refine(changes) {
  const { path, query } = route();
  location.replace(href(path, { ...Object.fromEntries(query), ...changes }));
}
