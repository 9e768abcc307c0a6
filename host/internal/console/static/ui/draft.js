import { token } from "../api/http.js";
import { hash } from "../lib/hash.js";

/**
 * Text that is not sent yet. The tab keeps it through a reload or a visit to another page, and gives it only to the same sign-in.
 * @param {string} name
 */
export function draft(name) {
  const key = `keel-draft ${location.pathname} ${hash(token.get())} ${name}`;
  return {
    get: () => sessionStorage.getItem(key) ?? "",
    set(/** @type {string} */ text) {
      sessionStorage.removeItem(key);
      try {
        if (text) sessionStorage.setItem(key, text);
      } catch {
        // The storage is full. The text is still in its box.
      }
    },
  };
}
