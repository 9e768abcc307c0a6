// Package embedded runs a NATS server with JetStream inside the process, and makes its store
// safe against a second server, a kill, a power cut and a full disk. Begin with [Start].
//
// The server has no hooks around its writes to disk. So it opens no port of its own: every client
// comes through a connection of this package's (conn.go), which acts before a write goes in and
// before an acknowledgement comes out. The other files each make up for one thing:
//
//   - store.go locks the store, since two servers on one lose writes.
//   - flush.go and folders.go flush the folders, which the server does not.
//   - disk.go keeps the server's writes from finding the disk full.
//   - repair.go finishes the writes that a kill has cut short.
//   - scrub.go and record.go overwrite the corrupt records that the server cannot remove.
//   - wipe.go overwrites the removed messages that the server leaves in its files.
//   - health.go notices a server that has stopped storing.
//
// process.go has the settings of the Go runtime that suit the server, for a main package to apply.
//
// # What the server lacks
//
//   - The server flushes a new block file, but not its folder, nor that of a new stream or consumer. Keel flushes
//     each changed folder before it passes on anything that the server says. On Linux, inotify tells which for one
//     system call; elsewhere the folders' times do (conn.go, folders.go).
//   - The server replaces a config and then its checksum, and skips a stream whose two differ. Keel finishes that
//     write at the next start (repair.go).
//   - The server cannot remove a record that fails its checksum, and cuts its block off there after a kill. Keel
//     overwrites it in a bucket or the inbox, before the server opens the store (scrub.go).
//   - The server fixes its limit at the start. Keel has the account's limit follow the free space, and holds a
//     reserve for deletes (disk.go).
//   - The server drops stored prompts if a stream's limit is lowered. Keel has KEEL_PROMPTS give up its subjects
//     when the store is nearly full. Workers then answer on them (store_capacity.go).
//   - The server stops a stream after a write error, and only logs that of a delete or a compaction. Keel reads
//     its health and its log, restarts it if the disk was full or a record corrupt, and otherwise exits with the
//     reason (health.go).
//
// # Wiping
//
// A message that is deleted, purged, replaced or expired stays in its block file, and the API can no longer erase
// it. So an erasure ends by overwriting every such record in Keel's streams, whoever it was from (wipe.go).
//
//  1. While the server runs, Keel asks which sequences each stream has lost, and skips the streams that have lost
//     none.
//  2. It copies each block that still has one, with those records in the form that the server's own secure delete
//     leaves, and flushes the copy.
//  3. It waits for the calls of NATS tools that are under way, and holds back new ones. Then it stops the server,
//     which writes its indexes anew. It copies again the blocks that were written meanwhile, and renames the
//     copies into place.
//  4. It starts the server, and this process sends again the reads that were under way. With over 256 MiB of
//     copies, or a quarter of the free space, steps 2 to 4 are repeated.
//
// A record keeps its length and sequence, so a kill leaves each block either old or new, and both fit the index.
//
// # Group commit
//
// A server that flushes every write has no group commit, but it flushes an atomic batch as one. So the writes that
// wait for KEEL_PROMPTS, KEEL_RUNS or KEEL_SESSIONS join a queue for each, and go as one batch. Each write keeps
// its own guard. One stale guard refuses the whole batch, which is then tried in halves.
//
//   - Few messages go singly: under 13 where a flush takes 0.1 ms, under 3 where it takes over 1 ms (disk.go). A
//     batch costs the server two flushes and about 1 ms. Keel times the disk at start.
//   - Keel makes each batch's staging folder, with a config in it (disk.go). The server stages a batch in a file
//     store of its own, and spends four more flushes on that store's config unless it finds one.
//   - Each queue has a connection of its own (commit.go). A read waits out its stream's flush, and holds up all
//     else on its connection.
//   - runtime raises GOMAXPROCS by 3, unless it is set (process.go). Go seldom notices a wait as short as a flush,
//     and leaves that core idle. On two cores and a slow disk, this gives a quarter more runs.
//   - A lone worker stores tool.result, step.end and the next step.start together (withEarlyClaim in
//     toolcalls.go). It is sure to get that hand-off. If another worker does after all, that one takes the call
//     over with an llm.retry.
//
// The server delivers a batch's messages before it has flushed them, so a live subscriber may see an event that a
// power cut then takes back. No acknowledgement, reply or start of a tool comes before the flush: a writer waits
// for the commit, and so does a worker in the same process that is delivered an event from a batch. One in another
// process first reads the event back, which the server holds until it has flushed. Keel's own readers do the same
// for run.ended.
//
// This applies only to the process that embeds the server, and only with --sync always.
//
// # Memory
//
// Under load, most of the heap is the server's blocks. It keeps each for 10 s after its last write, so that part
// is about ten seconds of writes. A block that it has only read goes with a collection.
//
// runtime lets its heap grow between two collections by what the collector must scan, plus an eighth of the rest,
// and by at least 64 MiB (process.go). Go's default is to let it double, which collects a small heap many times a
// second, and doubles the blocks too. There is no limit in bytes, so a heap that must be large never has the
// collector run without pause.
//
// If GOGC or GOMEMLIMIT is set, runtime leaves the collector alone. host.Start never changes it: a Go program that
// wants the same calls embedded.PaceCollector from main.
//
// # A full disk
//
// The embedded server starts on a full disk, and lets deletes through. For that it holds a reserve of 8 MB, or an
// eighth of a smaller disk, in the file jetstream/$G/reserve. With none left, a start makes room by dropping the
// streams' indexes, which are built again, and the stored chunks. Space comes back within 2 s of a delete, or at
// the next --sync, in blocks of up to 8 MB: a stream's newest block stays until it is empty or full, and any other
// until under half of it is in use.
//
// To give back part of a block, the server copies the rest, which takes up to 4 MB. So a store that has no
// reserve, on a disk with nothing free, may need 5 MB freed before it starts or deletes, and then says so.
//
// If a write or a compaction still finds the disk full, as when another program has just filled it, the runtime
// draws on the reserve and reopens the store. Clients reconnect, and a delete of a session that was under way
// tries again. If that program takes the space that was released for deletes too, the store reopens once 5 MB are
// free. After any other write error, but for a corrupt record, it exits with 1 and the reason. Fix the cause and
// start it again; what was acknowledged is still there.
//
// # A record that fails its checksum
//
// NATS cannot remove a record that has changed on disk. In a bucket, every later write of that key fails. And when
// NATS rebuilds a stream's index, as it does after a kill, it drops that record and all that follow it in its
// block of up to 8 MB.
//
// So the embedded server's start reads all of Keel's buckets and the inbox, and overwrites each such record. It
// logs and reports each one, also one that had been replaced or deleted. If a write meets one later, the runtime
// reopens the store to do the same, and logs it. Clients reconnect. Either way, check the disk.
//
//   - One bit of a record's length, sequence, time or subject: the record is restored.
//   - The content of a bucket's value: that value is unreadable, as docs/operations.md says, until its key is next
//     written.
//   - The content of a prompt: the prompt is lost, with its id and reply address. A run in its place ends with the
//     error that it is not text. If its own run had started, that goes on.
//   - Neighbouring records, several bits of a length or a sequence, or a sector of zeros: it is left to NATS,
//     which may drop the rest of the block. If a write meets it, the runtime exits with 1.
//   - Any other stream, KEEL_RUNS included, or your own NATS: it is left to NATS, which skips the record until a
//     rebuild drops the rest of the block.
//
// In the last two cases, restore a backup from before the damage.
package embedded
