// Package chaos holds the tests that put Keel's promises under faults. They run
// real processes, and judge the log by a ledger that is kept outside Keel.
//
// # The fault harness
//
// It runs on Linux, and starts three nats-server processes and three runtime processes on loopback, with toxiproxy
// on every link between them. The model and the tools are HTTP servers that write each call in a ledger, outside
// Keel.
//
//   - Workload: tools of both kinds, approvals, questions, client tools, long jobs, timers, sub-agents, triggers,
//     wait_for_event, cancels, busy sessions, max_running and compaction.
//
//   - Sealing: seal_after is a second. Prompts are repeated meanwhile, and runs and sessions go on after they are
//     trimmed. A durable consumer reads the log, and stops for 5 s now and then.
//
//   - Faults of a server: kill -9, SIGSTOP and a partition, each for about 10 s; slow routes; a change of every
//     leader.
//
//   - Other faults: kill -9 and SIGSTOP of workers; cut, slow and one-way links; provider errors and cut streams;
//     indexes that are removed or overwritten.
//
//   - Checks: the three promises; every run ends as its script says; log and ledger agree, call by call; Watch
//     gives exactly the log; every run verifies; everything ends up sealed and trimmed; the archive has exactly
//     what the consumer got; the list of runs equals the log; every delivery arrives, signed and under one id.
//
//     go test ./internal/chaos -v                                # a short pass of each test
//     KEEL_TEST_LONG=1 go test ./internal/chaos -v               # twice the size or more, as .ci/run does
//     go test ./internal/chaos -v -timeout 1h -run TestClusterUnderFaults -prompts 10000 -faults 100 -seed 0
//     go test ./internal/chaos -v -timeout 1h -run TestACrashAtEvery -stride 1
//     go test ./internal/chaos -v -timeout 1h -run TestAPowerCutAtEveryFlush -stride 1
//     go test ./internal/chaos -v -timeout 30m -run IsCaught -mutants
//
// The seed fixes the workload and the order of the faults, but not the processes' timing; 0 draws a new one. A
// failure prints the seed and the events of the runs at fault, and keeps the logs, the ledger and the stores.
// -keep keeps them anyway. TestEmbeddedServerUnderKills takes the same flags, and kills one runtime on its
// embedded server.
//
// TestACrashAtEveryWrite plays one mixed workload through a proxy that lists each append, bucket write, timer,
// deletion and ack. It then plays it twice for each, and kills the worker just before the server gets that write,
// or just after. It leaves out chunks, advertisements, leases and checkpoints, which go by the clock. The short
// pass takes every 16th write, the long pass every eighth, and -stride 1 all.
//
// TestACrashAtEveryStepOfSealing does the same with a workload that is sealed as it goes. Every pass crashes on
// each side of the records, the directory's pages, the checkpoint and each stream's trimming. Two more tests crash
// the migration of a store of format 1, and the deletion of a sealed session. In package bus, tests kill or freeze
// a sealer, a writer and an eraser before each of their requests, which covers the start of a new volume.
//
// The power cuts are on the embedded server. Seccomp hands each of the runtime's flushes to the test, which notes
// what it would have saved, and takes 1 ms so that writes share their flushes. TestAPowerCutAtEveryFlush cuts the
// power in place of one flush of a first start, one of the mixed workload, and one of its sealing. The short pass
// takes every 128th, and the long pass every 32nd. TestEmbeddedServerUnderPowerCuts mixes cuts and kills under the
// harness's workload.
//
// TestARemovedSafeguardIsCaught builds one runtime without the guard on appends and one without tool.start. It
// passes only if the harness and the crash test each catch both. TestAFolderThatIsNotFlushedIsCaught does the same
// for power cuts. Ten more mutants each lack a safeguard of sealing, such as the wait for consumers or the second
// look after a write.
package chaos
