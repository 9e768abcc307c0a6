import { hash } from "../lib/hash.js";
import { randomName } from "../lib/random.js";
import { asProblem, call, Problem } from "./http.js";

/** @import {Ref} from "./keel.js" */

/**
 * Asks for a new run. Until Keel has accepted the request, the same one has the same idempotency key, so a second
 * try after a lost reply starts no second run. The tab keeps the key through a closed dialog and a reload.
 * @param {string} path
 * @param {{session?: string} & Record<string, unknown>} [body]
 * @returns {Promise<Ref>}
 */
export async function start(path, body) {
  // A session keeps only its last prompt's key, or a "yes" of today would pass for a second try of yesterday's.
  const slot = `keel-unanswered ${location.pathname} ${path} ${body?.session ?? ""}`;
  const digest = hash(JSON.stringify(body ?? {}));
  const [lastDigest, lastKey] = sessionStorage.getItem(slot)?.split(" ") ?? [];
  const key = (lastDigest === digest && lastKey) || randomName();
  sessionStorage.setItem(slot, `${digest} ${key}`);
  try {
    /** @type {Ref} */
    const ref = await call("POST", path, body, { "Idempotency-Key": key });
    sessionStorage.removeItem(slot);
    return ref;
  } catch (error) {
    if (asProblem(error).status !== 0) throw error;
    throw new Problem(0, "Keel did not answer, and may have started the run. Try again as it is: that starts no second one.");
  }
}
