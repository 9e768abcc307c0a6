// Requests to Keel's API, and what they tell of the connection.

import { redraw } from "../lib/frame.js";
import { parse } from "../lib/json.js";

/** How the last request went: the server is `gone` if it did not answer, and `locked` if it wants a token. `lastGone` is a time. */
export const server = { gone: false, lastGone: 0, locked: false };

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

export const noAnswer = "Keel did not answer, so that may not have been done.";

// Storage belongs to a host and port, under which a proxy may serve several runtimes.
const tokenKey = `keel-token ${new URL(".", location.href).pathname}`;

/** All the tabs of a browser share the token. It is no cookie, which would go to every port of the host. */
export const token = {
  get: () => localStorage.getItem(tokenKey) ?? "",
  set: (/** @type {string} */ value) => localStorage.setItem(tokenKey, value),
  remove: () => localStorage.removeItem(tokenKey),
};

/** @typedef {Omit<RequestInit, "headers"> & {headers?: Record<string, string>}} Init */

/**
 * Makes a request with the token.
 * @param {string} path Below v1/.
 * @param {Init} init
 */
export async function send(path, init) {
  const bearer = token.get();
  const response = await reach(path, { ...init, headers: { ...init.headers, ...(bearer && { Authorization: `Bearer ${bearer}` }) } });
  // An answer from before a sign-in or a sign-out says nothing of the present token.
  if (bearer === token.get()) server.locked = response.status === 401;
  return accepted(response);
}

/**
 * Makes a request as it is given, and returns any answer of Keel's.
 * @param {string} path Below v1/.
 * @param {Init} init
 */
export async function reach(path, init) {
  const response = await fetch(`v1/${path}`, { ...init, cache: "no-store" }).catch((error) => {
    if (error.name === "AbortError") throw error;
  });
  // A proxy answers 502 or 504 for a server that is gone.
  const gone = !response || response.status === 502 || response.status === 504;
  server.gone = gone;
  if (gone) server.lastGone = Date.now();
  redraw();
  if (gone) throw new Problem(0, noAnswer);
  return response;
}

/**
 * Throws a refusal as a Problem.
 * @param {Response} response
 */
export async function accepted(response) {
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

const patience = 20_000;

/**
 * @param {"GET" | "POST" | "DELETE"} method
 * @param {object} [body]
 * @param {Record<string, string>} [headers]
 * @returns {Init}
 */
export function jsonRequest(method, body, headers) {
  const type = body && { "Content-Type": "application/json" };
  return { method, body: body && JSON.stringify(body), headers: { ...headers, ...type }, signal: AbortSignal.timeout(patience) };
}

/**
 * @template T The type that openapi.yaml gives the answer.
 * @param {"GET" | "POST" | "DELETE"} method
 * @param {string} path
 * @param {object} [body]
 * @param {Record<string, string>} [headers]
 * @returns {Promise<T>}
 */
export async function call(method, path, body, headers) {
  const response = await send(path, jsonRequest(method, body, headers));
  return /** @type {T} */ (parse((await response.text()) || "null"));
}

/** @param {unknown} error */
export function asProblem(error) {
  return error instanceof Problem ? error : new Problem(0, error instanceof Error ? error.message : String(error));
}
