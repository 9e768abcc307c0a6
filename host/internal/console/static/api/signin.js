// Signing in with the one-time link that `kctl console` prints, knowing who is signed in, and signing out.

import { accepted, asProblem, call, jsonRequest, reach, server, token } from "./http.js";
import { refresh } from "./poll.js";

/** @typedef {"administer" | "operate" | "converse" | "answer" | "inspect" | "read"} Permission As GET /v1/me describes them. */
/** @typedef {{role: string, tenant?: string, user?: string, agents?: string[], expires?: string, may: Permission[]}} Profile */

/** @type {{bearer: string, profile: Profile} | undefined} */
let known;

/** Asks the server whose the token is. */
export async function readProfile() {
  const bearer = token.get();
  known = { bearer, profile: await call("GET", "me") };
  return known.profile;
}

/**
 * Returns whoever is signed in. Until the server has said, and again once the token changes, that is someone with no role.
 * @returns {Profile}
 */
export function caller() {
  return known?.bearer === token.get() ? known.profile : { role: "", may: [] };
}

/**
 * It decides only what is shown. The server decides what is allowed.
 * @param {Permission} permission
 */
export function may(permission) {
  return caller().may.includes(permission);
}

/** Why the last link did not sign the browser in, or "". */
export const link = { failure: "" };

/** The route to stay at when a link is pasted over it. */
let lastRoute = "#/overview";

/** Signs in if the address is a link, whose code it first takes out of the address and the tab's history. */
export async function followLink() {
  if (!location.hash.startsWith("#code=")) {
    lastRoute = location.hash || "#/overview";
    return;
  }
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  history.replaceState(null, "", lastRoute);
  try {
    const response = await accepted(await reach("console/sign-in", jsonRequest("POST", { code })));
    token.set((await response.json()).token);
    [link.failure, server.locked] = ["", false];
  } catch (error) {
    const { status, message } = asProblem(error);
    link.failure = status === 401 ? "That link was used already, or has expired. Each link works once." : `That link did not sign you in. ${message}`;
  }
  refresh();
}

export async function signOut() {
  token.remove();
  [link.failure, server.locked] = ["", true];
}
