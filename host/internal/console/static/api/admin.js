// The operations of openapi.yaml on keys and deliveries.

import { queryString } from "../lib/router.js";
import { call } from "./http.js";

/** @import {Query} from "../lib/router.js" */

/** @typedef {{name: string, role: string, tenant?: string, agents?: string[], for_users?: boolean}} KeyReach */
/** @typedef {KeyReach & {created: string, expires?: string, revoked?: string}} Key */
/**
 * @typedef {{id: string, endpoint: string, run: string, type: string, time: string, status: string, attempts: number,
 *   next_attempt?: string, last_error?: string}} Delivery
 */

export const admin = {
  /** @type {() => Promise<{keys: Key[]}>} */
  keys: () => call("GET", "keys"),
  /** @type {(key: KeyReach & {expires_in?: string}) => Promise<{name: string, key: string}>} */
  addKey: (key) => call("POST", "keys", key),
  /** @type {(name: string) => Promise<void>} */
  revokeKey: (name) => call("DELETE", `keys/${encodeURIComponent(name)}`),

  /** @type {(filter: Query) => Promise<{deliveries: Delivery[], next?: string}>} */
  deliveries: (filter) => call("GET", `deliveries${queryString(filter)}`),
  /** @type {(filter: Query) => Promise<{retried: number}>} */
  retryDeliveries: (filter) => call("POST", "deliveries/retry", filter),
};
