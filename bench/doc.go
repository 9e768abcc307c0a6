// Bench measures Keel beside other durable runtimes, and as it grows. It prints
// Markdown, and needs Linux. The method is in docs/performance.md. Begin with the list of rows
// in options.go; systems.go lists the workers that they measure.
//
//	go -C bench run .               # the comparison
//	go -C bench run . -rows scale   # Keel as it grows
//
// # Rows
//
//   - flushed, unflushed, slow, large: the reference run on each system: flushed, with flushing off, with 2 ms
//     added to each flush, and with 20 kB of text.
//   - sessions: Keel, flushed, with each run a turn of a named session and the tool behind NATS.
//   - sustained: each system, flushed, for five minutes.
//   - stored: Keel with 1,000,000 ended runs, against an empty store. fill only makes that store.
//   - waiting: Keel with 100,000 runs that wait for approval, against an empty store.
//   - stream: 1,000 runs that stream at once, flushed, with a Client.Follow for each. A token's delay counts from
//     when it was due, not from when the model got to send it.
//   - steps: a run of 100 steps against one of 10, one at a time. Bytes are the growth of the store's folder.
//
// stored, waiting and steps use --sync 1s, because waiting for the disk would hide a cost that grows. All else
// about the store is the default in every row, so sealing and the index are on. CPU and memory (peak PSS, read
// twice a second) are of the whole process tree, with the load generator.
//
// # Five minutes of load
//
// sustained takes one sample of each system, one after the other, and reports the rate and the memory in each
// minute. Each peer does its upkeep, such as checkpoints and compaction, by its defaults.
//
//   - Flat memory: the fifth minute's peak is at most 1.1 times the second's. The first includes the growth from
//     an empty store.
//   - Backlog: at the end of each minute: the messages by which the log is more than 1% over its bound, and those
//     that the index has not read.
//   - Keeping up: both backlogs are gone within 2% of the load's time after it ends, which is 6 s.
//
// # Named sessions, before and after
//
// In sessions, each session takes 10 turns, and the model checks that it is given them all. The tool is a service
// tool whose service is in the same process, and connects over TCP on loopback.
//
// -before adds the Keel worker of another commit as one more system, in any row that compares systems. For
// sessions, that commit must have bench/workers/keel/sessions.go:
//
//	git worktree add ../earlier COMMIT
//	go -C ../earlier/bench build -o /tmp/keel-before ./workers/keel
//	go -C bench run . -rows sessions -systems keel -before /tmp/keel-before
//
// # Large stores
//
// Real runs fill the stores. -store keeps the ended runs in a folder, so that they are made only once. Filling
// shows and saves its progress every 10 s. It may be interrupted at any moment, and a later run or build goes on
// from there.
//
//	go -C bench run . -rows fill -store /var/tmp/million -fill-for 20m   # up to -stored runs; repeat to go on
//	go -C bench run . -rows stored -store /var/tmp/million -fill-for 0 -warm 5s -load 10s
//
// The report gives the size that was measured, and marks each verdict on a store smaller than its target's. A
// sample uses the store in place, with its files in the page cache: it starts a process, reads, puts it under
// load, kills it, and starts another. So each sample adds some ended runs to the store. Samples of a new, empty
// store take turns with these. An empty store seals nothing until it has about 2,500 runs, so give both a warm-up
// that long.
//
//   - Memory: the higher of the peak under load and the peak while this run filled the store. For waiting runs,
//     also the peak while their approvals are listed.
//   - Disk for a run: the whole data folder, index included, divided by its runs, once sealing and indexing have
//     caught up. Nothing is subtracted: the unsealed end of the log, the chunks and the reserve count too, so a
//     small store overstates it. A table gives each part.
//   - Ready after kill -9: from the start of the process until host.Start returns. The kill follows the load at
//     once. The first run and the first list after it are timed too.
//   - An old run read: Client.Replay to its end, of a run picked at random from the older half.
//   - A list or a search: the first 50 runs, by the client and over HTTP, for each of 15 queries, once the index
//     is ready. The number found is checked. The target judges the slowest list and the slowest search.
//   - Rare and common words: each stored prompt has one word of its own, which adds 11 bytes to it. Every run has
//     the common word in its tool calls.
//
// Each read's figure is the median of 31 tries, or of as many as begin within a second.
//
// # Peers and flushes
//
// The first run installs Restate and LangGraph.js with npm into the user's cache folder. PostgreSQL is the
// machine's own, or else conda-forge's, through micromamba. A peer that cannot be installed is skipped, and the
// report says so.
//
// Restate looks for updates whenever it starts, so it runs in a network namespace that has only loopback, or not
// at all.
//
// A seccomp notifier counts flushes: fsync, fdatasync, and opening a file with O_SYNC. It leaves out files in
// memory, and takes a short sample of its own. For the slow disk it holds each of them for 2 ms; those of
// different threads overlap, and the table gives the time really added. Other system calls never leave the kernel.
// go -C bench test ./internal/probe -bench Cost measures its cost.
package main
