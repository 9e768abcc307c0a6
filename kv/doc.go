// Package kv holds what Keel keeps in JetStream key-value buckets. Applications use the client
// in the root package; this one is for those who extend the runtime.
//
// [New] returns a [Store], whose methods are in one file for each kind of value:
//
//   - sessions.go and turns.go: each session's head, and the turns that it points to. Begin here.
//   - answers.go: a model's answer, while it waits for hooks to check it.
//   - registry.go: what workers can run, and the agents that runs have pinned.
//   - triggers.go: each trigger's record and lease, and the events that runs wait for.
//   - notes.go and erasures.go: what agents remember of a user, and requests to erase one.
//   - scores.go: the feedback on each run.
//   - logins.go: the tokens of logins to MCP servers.
//   - outbox.go: the events that wait to be posted to an endpoint.
//   - rates.go: the rate limits that all workers share.
//   - usage*.go: the totals of runs, tokens and dollars. quotas.go has the counts of runs under quotas.
//   - dedup.go: records that make a repeated request count once.
//
// A value is msgpack in an envelope with a format version. One over [bus.MaxInline] is stored
// in [bus.Blobs]. Any read may return [bus.ErrNewerFormat], or [bus.ErrNoStreams] if its bucket
// is missing. A corrupt value is reported, and then reads as missing: see damage.go.
//
// # Buckets
//
//   - KEEL_SESSIONS: a small head for each session, a value for each turn and snapshot, and how each queued fork
//     or retry is to start.
//   - KEEL_SPECS: agents as runs pinned them, by hash, with no secrets.
//   - KEEL_REGISTRY: each worker's agents, tools and MCP servers, for 15 s.
//   - KEEL_RATES: the next free slot under each rate limit.
//   - KEEL_USAGE: the totals of usage, and the count of runs under each quota.
//   - KEEL_AGREED: which call each unnamed approval or answer was for, the runs of each chain of triggers, and a
//     digest of each request that an OpenAI SDK may repeat, and of each session that is a chat UI's, for a day.
//   - KEEL_MCP: what kctl mcp add has added.
//   - KEEL_LOGINS: the tokens of each login to an MCP server. The first login creates it, and backups leave it
//     out. Reads of it and of KEEL_MCP are answered under keel.private., since a viewer may overhear an inbox.
//   - KEEL_API_KEYS: the SHA-256, role and tenant of each key, and the names of revoked ones. The first key
//     creates it. A process that is sent keys reads its last message up to every 0.4 s, and drops its cache when
//     that is new.
//   - KEEL_NOTES: one value for each caller's notes, under a hash of the caller. The first note creates it.
//   - KEEL_SCORES: one value for each run that has scores, under a hash of its id. The first score creates it.
//   - KEEL_BACKTESTS: each kept backtest's report. Under each run's agent, session and id are its results, and the
//     answers that an unfinished backtest has paid for. The first backtest that asks a model creates it.
//   - KEEL_ERASING: each erasure until it is done, and then its counts for a day. It loses the name before the
//     files are wiped. The first erasure creates it.
//   - KEEL_DELIVERIES: the hash and first id of each body of a github or hmac webhook, for a year. The first
//     delivery creates it.
//   - KEEL_OUTBOX: each endpoint's position in the log, and a reference to each event that it has yet to take. It
//     has no URL, secret or text of a run. The first endpoint creates it.
//   - KEEL_TRIGGERS, KEEL_WAITS: each trigger's position and counts, the calls of wait_for_event, and the void_on
//     of each waiting approval.
//
// # Sessions
//
// A session is a chain of turns, one for each run. A turn never changes, and names the one before it. The head and
// each snapshot name a turn, and so does each run.started. A restore or a retry only moves the head, so every
// earlier run keeps the history that it had, and still verifies. A run reads only the turns that no compaction has
// hidden, so its cost does not grow with its session.
//
// # Usage
//
// Runs write nothing for the totals. Every 3 s, and before a run is erased, the log is folded into
// KEEL_USAGE. A reader adds what has been logged since.
//
//   - checkpoint: a position in the log, and the latest rows, by day, tenant, user, agent, model and spec. One
//     guarded write stores both, so each event counts once. A corrupt one is made again from the pages and the
//     log.
//   - page.<day>.<0 to 63>: the rows that have spilled from the checkpoint, which they do at 64 KiB. A page names
//     its last spill, so one that a kill cut short can be repeated.
//   - runs.…: for each user, tenant or agent under a limit on runs: the period's count, and hashes of the latest
//     runs, so that none counts twice.
//
// A value over 256 KiB is in KEEL_BLOBS. After each fold, a runtime removes the blobs of replaced
// values, unless a backup is under way.
//
// With quotas, each process keeps the month's sums in memory and follows the log. It loads them again
// each day, and if events were erased before it read them.
package kv
