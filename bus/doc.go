// Package bus is how Keel uses NATS and JetStream. Applications use the client in the root
// package; this one is for those who extend the runtime, or read its streams directly.
//
// [New] returns a [Bus], whose fields are the parts of the package. Each part is in the
// files that are named for it. A prompt passes through them in this order:
//
//  1. [Inbox] stores the prompt until its session is free.
//  2. [Queues] delivers it, and every later piece of work, to one worker at a time.
//  3. [Runs] holds the log that the run writes, and lets clients read and follow it.
//  4. [Archive] takes the log, and the run's turn in [Sessions], once they are old.
//
// Begin with append.go. Every write to a log is a compare-and-set on the run's last
// sequence, which is why a run survives a killed or frozen worker. Then read
// queues_consumer.go, for how the work of such a worker reaches another.
//
// The parts are built on [Streams], which reads from a stream's leader and guards writes.
// subjects.go has the subjects, and store.go the streams. All handling of a damaged store
// is in damage.go, and can be left for last.
//
// Each round trip to the server times out after 5 seconds, or sooner if its context ends.
// An iterator ends after the first error that it yields.
//
// # Streams
//
// store.go creates those that are missing, and leaves the settings of those that exist. Package kv lists the
// buckets.
//
//   - KEEL_PROMPTS: each session's inbox.
//   - KEEL_LONG_RUNS: a small record for each unended run whose prompt has left the inbox.
//   - KEEL_RUNS: the logs, until they are sealed. It has no age limit, which would delete events that are not.
//   - KEEL_ARCHIVE, KEEL_ARCHIVE_1, …: the archive's volumes: sealed runs and sessions, compressed.
//   - KEEL_DIRECTORY: where the newest record of each sealed run and session is, and how far sealing has got.
//   - KEEL_CHUNKS: llm.chunk, apart so that it costs no flush.
//   - KEEL_TIMERS: message schedules.
//   - KEEL_RESULTS: the results that long jobs have published, until their runs have them.
//   - KEEL_TICKETS: runs that wait for a slot under max_running.
//   - KEEL_TASKS: the output of background tasks.
//   - KEEL_EVENTS: watched subjects that no stream of the user's holds.
//   - KEEL_BATCHES: a copy of each event that waits in a trigger's batch, and hashes of those that ran in the last
//     day. The first such trigger creates it.
//   - KEEL_ASIDE: reports of what was found damaged or lost, for a week.
//   - KEEL_ERASURES: the ids of the latest 100,000 runs that were erased, for each index to forget. An index
//     creates it, and backups leave it out.
//   - KEEL_PROGRESS: a checkpoint for each consumer of KEEL_RUNS, and a receipt for each run whose reply and hooks
//     are done. A consumer that expired or was deleted resumes from them. It costs no flush, and keeps the latest
//     20,000.
//   - KV_KEEL_LEASES: which process runs each trigger, seals, or updates a stream. It costs no flush, and backups
//     leave it out.
//   - KEEL_KEYS: the key with which a trigger signs its reply, so that no publisher can name one.
//   - KEEL_RESTORE: nothing. It exists while a restore is unfinished.
//   - KEEL_BLOBS: payloads over 256 KiB, by session and hash.
//
// # The inbox
//
// Deleting a prompt costs a flush, so no run waits for that. A session's head says which prompts it has passed,
// and each worker sweeps (agents/sweep.go) the inbox once a second.
//
//   - A prompt that its session has passed leaves with the next purge, which takes all before the oldest prompt
//     that is still needed. If it lies behind that one, it is deleted by itself after 3 s.
//   - A prompt whose run has lasted a minute, or seal_after if that is less, leaves in the same way, once the run
//     has a record in KEEL_LONG_RUNS and the head names that. The record goes when the run ends.
//   - A prompt whose run has lasted a second, in a crowded inbox, leaves likewise. Crowded is over 4,096 prompts,
//     or over 256 passed ones that no purge can reach.
//   - A prompt that is queued stays.
//
// So a prompt in the stream may have run already, and code that reads it must ask the head (kv/claims.go) or the
// log. Every unended run has its prompt there, has a record, or descends from a run that does. The backlog's
// gauge, the forecast of the store's growth, the trimming of awaited events and the check after a power cut all go
// by that.
//
// A session's prompts are removed in order, and before its runs or its head are erased. The first rule tells a
// passed prompt from a new one that has its sequence after a power cut. The second keeps a passed prompt from ever
// running again.
//
// # Queues
//
// Each agent has its own consumer of prompts, so that one agent's backlog holds up no other. max_running is the
// MaxAckPending of a consumer of tickets: a worker holds a ticket unacknowledged while its run works, so a crash
// cannot leak a slot.
//
// A ticket first waits under keel.ticket.=waiting.<agent>.t<tenant>, which no consumer reads. When a slot is free,
// a worker's dispatcher (queues_tickets.go) chooses a tenant, publishes its oldest ticket to the consumer, and
// deletes the one that waited. While an agent's consumer of prompts is behind a burst, that of all prompts takes
// other tenants' tickets ahead of it (agents/fairness.go), and first routes (inbox_ahead.go) such a prompt if its body
// names its session.
//
// # Batches
//
// A trigger copies each event that it keeps to keel.batch.<trigger>.events.<batch>, and holds only a tally of each
// batch in memory. The copies go in atomic writes, each guarded by keel.batch.<trigger>.head, which has the
// position of the last event that was copied. So an event is copied once, whoever reads it again. A last message
// on the batch's subject closes it, and fixes its prompt's id. Once that prompt is stored, the events' hashes are
// added to keel.batch.<trigger>.seen.<key>, and the copies are purged
// (skills/triggers/internal/batch).
//
// # Chunks
//
// The model calls of one process take turns to publish their chunks, in rounds of up to 256 calls
// (runs_chunks.go). The server acknowledges only the last chunk of a round. Deltas merge until their call's turn
// comes, so under load chunks get larger and no queue grows. If a round fails, its calls publish no more chunks,
// and llm.response has their whole answers. Keel's readers stop at a chunk that is missing.
//
// # Reading a log
//
// Readers create no consumer. They subscribe to the republished subjects, which carry only what was stored, and
// fill any gap from the stream. To find the next match of a wildcard, the server reads all that lies between. So a
// log is read backwards from its last event, by the sequence in each event's guard: a run that waited a week costs
// no more to read than one that did not.
//
// The sealer, the index and the totals of usage read the whole log in batches (streams_batch.go). In the embedded
// server, a long read has a consumer named keel-scan-… while it lasts, which allocates a quarter of what direct
// gets do.
//
// # Sealing
//
// The server spends memory on each subject, and a run has about nine. So the older messages of KEEL_RUNS and
// KEEL_SESSIONS move to an archive that has five subjects for each volume. docs/operations.md has what an operator
// sees of it. The code begins at archive.go, and host/maintenance.go drives it.
//
// Both streams are sealed alike, as logs. About once a second, a pass takes up to 20,000 of each one's oldest
// messages that are due:
//
//  1. It appends a record for each run and session that has one. A run is sealed as far as it goes, ended or not.
//  2. It points the directory at those records.
//  3. It saves a checkpoint.
//  4. A later pass purges each stream up to that checkpoint, and never past a consumer.
//
// A reader looks in the stream and then in the archive, so it misses nothing. Messages keep their sequences and
// times. Each write is a compare-and-set, so a pass may be killed anywhere, and two sealers only waste work. The
// purge is always up to a sequence: one for each run has each consumer count its backlog again while writes wait.
//
//   - No message is sealed, and no checkpoint trimmed up to, until it has had time to be flushed. Streams are
//     flushed apart, so a power cut could keep the purge and lose the record.
//   - Only the process that embeds a server seals its store, whatever its roles. That process remembers which runs
//     the directory lacks, and so starts a run without reading it. Others know by the server's name,
//     keel-embedded.
//   - On your own NATS, one process with the agents role seals, under the lease keel-sealer. It saves effort.
//   - The sealer has its own connection, and on the embedded server so do reads of the archive. The server answers
//     one connection's reads in turn, and loads a whole block for an old record.
//   - Before a trim, the sealer creates the consumer of a queue that has open work and none. A queue cannot
//     deliver from the archive. The checkpoint names the tools to look for (archive_queues.go).
//   - A trigger's new consumer, and a wait that looks back, first read the archive. They may begin before the
//     trimming (runs_trimmed.go).
//   - A pass reads at most an eighth of the room that the store has left. Nothing is freed until all of a pass is
//     stored.
//
// # Records
//
// A record is one message on keel.archive.<volume>.<kind>: a msgpack map, compressed with zstd and a fixed
// dictionary (archive_dictionary.go). It has consecutive messages of one run or session, up to 512 KiB, and never
// changes. Its kind is session, or run.<start or rest>.<end or open>, so that the server can skip what a reader
// does not want.
//
//   - stream: where its messages were.
//   - owner: the run or session, as the directory names it.
//   - prev: the position of the owner's record before it, or 0.
//   - last: the sequence of the owner's newest message so far.
//   - msgs: [subject, sequence, Unix nanoseconds, data] for each message. Headers are dropped, and a payload in
//     KEEL_BLOBS stays there.
//   - runs: in a session's record, its runs whose start was sealed with it. So a sub-agent's session, which has no
//     values, has a record too.
//   - source, page: a message that it was made from, and its page's revision then. They tell whether its owner was
//     erased while it was being stored.
//
// A position is the volume's number times 2⁴⁰, plus the sequence there. The embedded server begins another volume
// at 200 MiB, since after a kill it reads all of each stream that it was writing. It deletes one that erasures
// have emptied. Other servers keep to one.
//
// # The directory
//
// It is a hash table with 16,384 pages, each the one message on keel.directory.page.<four hex digits>. An owner's
// page is the first two bytes of the SHA-256 of its name, modulo 16,384. Its entry is the next eight bytes and
// then the position of its newest record, both big-endian. keel.directory.checkpoint is JSON: the last record that
// is listed, and the sequence up to which each stream is sealed.
//
// An erasure deletes the owner's records oldest first, purges its messages, and then writes its page even if
// nothing there changes. That fails the compare-and-set of a sealer that had read those messages. A run whose
// entry has no record ends as damaged if it is prompted again, unless KEEL_ERASURES names it. The archive has all
// that the directory says, so one that is damaged is made again (archive_repair.go), at the start or within a
// minute.
//
// # Void writes
//
// Once a run's events are trimmed, its guard is 0 again, and the server would take a second run.started or a stale
// next event. The same goes for a session's head. So a write with a guard of 0 names, in the header Keel-Follows,
// the sealed message that it follows, and counts only if the archive has none later. The writer asks the archive
// before and after (archive_guard.go).
//
// Only a writer that was frozen between the two, while that run went on and was sealed and trimmed, stores one
// that does not count. Such a message is void: Keel's readers, queues and triggers pass over it, it is never
// sealed, and the next writer removes it.
//
// The server keeps no tombstone for a replaced value, so after a kill it can bring one back whose successor was
// purged. Readers therefore take the sealed range of the bucket from the archive alone, and a key is overwritten
// with a delete marker before it is purged.
//
// # Backups
//
// A backup holds the trimming back (archive_hold.go) with a consumer on each of the two streams. It copies the
// directory, then the volumes, and then the other streams. So the archive is never ahead of the log or the
// sessions, whose sequences would be used again, and what is sealed meanwhile is still in them. A delete names its
// session on keel.deleting, which no stream stores. The backup lists those that it hears, and a restore deletes
// them again.
//
// # Damage in the archive
//
//   - The directory has a corrupt or lost page or checkpoint: a runtime makes it again from the archive, as it
//     starts or within a minute. Work that needs a corrupt page waits. A lost page reads as empty until then.
//   - On a server of your own, a message of the directory fails its checksum: the server cannot replace it.
//     Sealing stops, and no runtime starts. Stop them all and delete KEEL_DIRECTORY; the next to start makes it
//     again.
//   - The archive has lost its latest records: what KEEL_RUNS and the sessions' bucket still hold is sealed again.
//   - A run's record is corrupt or lost: its events up to there are lost. If its prompt comes again, it ends with
//     an error and repeats no step. So does the prompt of a run whose erasure was cut short or made in a full
//     store, until it is erased again.
//   - A session's record is corrupt or lost: its turns up to there are lost, since each record names the one
//     before.
//
// # Past one leader
//
// All logs are one stream, so its leader bounds an account. Format 2 has room to partition the log by session,
// which is not built:
//
//   - A hash of the session's key picks one of several log streams, each with its own leader and consumers. Every
//     guard is within one run, and every order that Keel promises is within one session, so no write spans two.
//   - The stored subjects gain the partition as a token. The server republishes them on today's public subjects.
//   - Each record of the archive names the stream that its sequences count, and the checkpoint has a range for
//     each stream. The directory is by run and session, so it does not change.
//   - KEEL_RUNS stays the first partition. A run goes on in the stream where it began, so more can be added with
//     no move.
//
// # A power cut
//
// With --sync 1s, or a NATS server that does not flush each write, a power cut can take a different tail from each
// stream. So a few seconds after it connects, a worker checks runs against their consumers: those whose prompt is
// in the inbox, their sub-agents', and those with one of the log's last 1,000 events. It ends one whose message
// was acknowledged while the event that followed is gone. If the acknowledgement is gone too, nothing shows the
// loss, and the run repeats those steps, their calls included. --sync always rules that out.
//
// Runs that have outlasted their prompts may be many, and sealed. They are checked too, slowly, but only when the
// store can have lost something: after a report of damage, or a start of your own NATS server. With --sync 1s that
// is after a start of the machine on Linux, and of the runtime elsewhere. Keel remembers a check for a day.
//
// Only kctl doctor and restore look at every run that has not ended, so doctor finds any other as stuck.
package bus
