// Package index keeps a SQLite file from which a runtime answers lists, counts and searches.
//
// It is only a cache. Whenever the file cannot be trusted, it is removed and built again from the
// store, and until that is done clients read the store themselves. Package listing has that
// choice, and defines what a list holds.
//
// Begin with [Index.serve]. follow.go reads the log, write.go folds it into the tables of
// schema.sql, and query.go and scan.go read them.
//
// # How it works
//
//   - Following: by a cursor and with no consumer, once a second and before each answer. A run that starts and
//     ends within one batch is written once.
//   - Filters: words and facets (agent, status, tool, tenant and the rest) are terms of one FTS5 table, so any mix
//     of them is one intersection. Its row ids are the sequences of run.started, which is the order of a list.
//   - Long queries: a total or a sort that must read over 20,000 matches goes in slices (scan.go), and other
//     questions are answered between them.
//   - Queued prompts: they are not indexed. The client merges them in from the inbox.
//   - Asking: each ready index answers on keel.index.v1.find, and the client asks the first that did, page by
//     page. A frozen process is never first.
//   - Erasing: a run is announced in KEEL_ERASURES before its log goes. Its row is overwritten at once, and its
//     terms when their segment is merged, which Runs.ScrubIndexes forces.
//   - Trust: the file records when both streams were created, and the time of the last message that it read of
//     each. If those differ, as after a restore or a power cut, or if it has missed an erasure, it is built again.
package index
