// Signing in with the one-time link that `kctl console` prints, and signing out.

import { accepted, asProblem, jsonRequest, reach, server, token } from "./http.js";
import { refresh } from "./poll.js";

/** Why the last link did not sign the browser in, or "". */
export const link = { failure: "" };

/** The route to stay at when a link is pasted over it. */
let lastRoute = "#/";

/** Signs in if the address is a link, whose code it first takes out of the address and the tab's history. */
export async function followLink() {
  if (!location.hash.startsWith("#code=")) {
    lastRoute = location.hash || "#/";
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
