// Requests to Keel's API, and what they tell of the connection.

import { redraw } from "../lib/frame.js";
import { parse } from "../lib/json.js";

/** How the last request went: the server is `gone` if it did not answer, and `locked` if it wants a token. */
export const server = { gone: false, locked: false };

/** The server's refusal of a request. Its status is 0 if there was no answer. */
export class Problem extends Error {
  /**
   * @param {number} status
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem("keel-token") ?? "",
  set: (/** @type {string} */ value) => sessionStorage.setItem("keel-token", value),
};

/**
 * @param {string} path Below v1/.
 * @param {RequestInit & {headers?: Record<string, string>}} init
 */
export async function send(path, init) {
  const headers = new Headers(init.headers);
  if (token.get()) headers.set("Authorization", `Bearer ${token.get()}`);
  const response = await fetch(`v1/${path}`, { ...init, headers, cache: "no-store" }).catch((error) => {
    if (error.name === "AbortError") throw error;
  });
  // A proxy answers 502 or 504 for a server that is gone.
  const gone = !response || response.status === 502 || response.status === 504;
  Object.assign(server, { gone, locked: gone ? server.locked : response.status === 401 });
  redraw();
  if (gone) throw new Problem(0, "Keel does not answer.");
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

const patience = 20_000;

/**
 * @template T The type that openapi.yaml gives the answer.
 * @param {"GET" | "POST" | "DELETE"} method
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function call(method, path, body) {
  const content = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await send(path, { method, signal: AbortSignal.timeout(patience), ...content });
  return /** @type {T} */ (parse((await response.text()) || "null"));
}

/** @param {unknown} error */
export function asProblem(error) {
  return error instanceof Problem ? error : new Problem(0, error instanceof Error ? error.message : String(error));
}
