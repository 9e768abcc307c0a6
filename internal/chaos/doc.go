// Package chaos holds the tests that put Keel's promises under faults. They run
// real processes, and judge the log by a ledger that is kept outside Keel.
// docs/promises.md has their commands.
package chaos
