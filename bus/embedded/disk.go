package embedded

import (
	"bytes"
	"crypto/sha256"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keel-agents/keel/bus"
)

const (
	reserveFile = "reserve"
	// largestReserve is for a disk of 64 MB or more. A smaller one gives an eighth.
	largestReserve = 8 << 20
	// headroom is kept free for the server's own small files, such as the state of consumers.
	headroom = 256 << 10
	// compactionRoom is for the copy of a block that is less than half in use.
	compactionRoom = 4 << 20
	// recoveryTime is how long the room that a start or a delete was given stays free. It spans a compaction.
	recoveryTime = 3 * compactEvery
	// ample is so much spare room that the next poll is soon enough.
	ample    = 1 << 30
	diskPoll = 200 * time.Millisecond
	// unknownSpace stands for the size of a disk that does not tell it.
	unknownSpace = 1 << 50
)

// disk keeps the server's writes from finding the disk full, after which it stores nothing more.
//
// A delete needs room before it gives any back, so a file holds some in reserve. That is released
// only as it is needed, since a program that fills the disk takes whatever is free. And the account's
// limit follows the free space, so the server itself refuses what does not fit.
type disk struct {
	// dir is the account's folder.
	dir     string
	account func() *server.Account

	mu sync.Mutex
	// held is the size of the reserve, and target what it should be.
	held, target int64
	// free is as of the last balance.
	free         int64
	recoverUntil time.Time
	lifts        int
}

func openDisk(dir string, account func() *server.Account) *disk {
	_, size := diskSpace(dir)
	d := &disk{dir: dir, account: account, target: min(size/8, largestReserve)}
	if info, err := os.Stat(d.reservePath()); err == nil {
		d.held = info.Size()
	}
	return d
}

func (d *disk) reservePath() string { return filepath.Join(d.dir, reserveFile) }

// Spare implements [inproc.Disk].
func (d *disk) Spare() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	free, _ := diskSpace(d.dir)
	return d.spare(free)
}

func (d *disk) spare(free int64) int64 { return free + d.held - d.target - headroom }

// LiftLimit implements [inproc.Disk].
func (d *disk) LiftLimit() (restore func()) {
	add := func(n int) {
		d.mu.Lock()
		d.lifts += n
		d.mu.Unlock()
		d.balance()
	}
	add(1)
	return func() { add(-1) }
}

// prepareWrite reacts between polls to a disk that has filled, and to a delete in what a client sends.
func (d *disk) prepareWrite(sent []byte) {
	d.mu.Lock()
	before, tight := d.free, d.spare(d.free) <= ample
	deleting := tight && hasDelete(sent)
	if deleting {
		d.drawOnReserve()
	}
	d.mu.Unlock()
	if !tight {
		return
	}
	if free, _ := diskSpace(d.dir); deleting || free < before-headroom/2 {
		d.balance()
	}
}

// hasDelete reports whether a client sends a purge. One of the sessions does not count: ordinary
// runs make those, and a delete has purged other streams just before.
func hasDelete(sent []byte) bool {
	const purge = "PUB $JS.API.STREAM.PURGE."
	return bytes.Count(sent, []byte(purge)) > bytes.Count(sent, []byte(purge+"KV_KEEL_SESSIONS "))
}

// balance fits the reserve and the account's limit to the free space.
func (d *disk) balance() {
	account := d.account()
	used := int64(account.JetStreamUsage().Store) // It may wait for a flush, so not under the lock that every write takes.
	d.mu.Lock()
	defer d.mu.Unlock()
	d.fitReserve()
	limits := server.JetStreamAccountLimits{
		MaxStore: -1, MaxMemory: -1, MaxStreams: -1, MaxConsumers: -1, MaxAckPending: -1, MemoryMaxStreamBytes: -1, StoreMaxStreamBytes: -1,
	}
	if d.lifts == 0 {
		limits.MaxStore = used + d.allowance()
	}
	_ = account.UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{"": limits}) // It fails only during a restart.
}

// allowance is how many more bytes the server may store. With none to spare, small writes such as a
// cancel still pass. Those that do get smaller as the reserve does, so some is always left for a delete.
func (d *disk) allowance() int64 {
	small := min((d.free+d.held)/256, d.free)
	if d.recovering() {
		small = max(small, headroom/4)
	}
	return max(d.spare(d.free), small)
}

func (d *disk) recovering() bool { return time.Now().Before(d.recoverUntil) }

// fitReserve releases as much as must be free, and takes back what need not be.
func (d *disk) fitReserve() {
	// A program that keeps filling the disk must not get the part that a delete needs.
	kept := min(d.held, d.target/3*2)
	d.free, _ = diskSpace(d.dir)
	size := d.held + d.free - headroom
	if size > d.held && d.recovering() {
		size = max(size-compactionRoom, d.held)
	}
	d.resize(min(max(size, kept), d.target))
}

// drawOnReserve releases what a compaction lacks, and leaves that free for [recoveryTime]. It does so
// once. If each poll released more, a program that is still filling the disk would get all of the reserve.
func (d *disk) drawOnReserve() {
	d.recoverUntil = time.Now().Add(recoveryTime)
	d.free, _ = diskSpace(d.dir)
	if lacking := headroom + compactionRoom - d.free; lacking > 0 {
		d.resize(d.held - lacking)
	}
}

func (d *disk) resize(size int64) {
	const step = 64 << 10
	size = max(size, 0) / step * step
	if size == d.held {
		return
	}
	file, err := os.OpenFile(d.reservePath(), os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return // The next poll tries again.
	}
	defer file.Close()
	if size > d.held {
		if err := allocate(file, d.held, size-d.held); err != nil {
			size = d.held
		}
	}
	if err := file.Truncate(size); err == nil {
		d.held = size
	}
	d.free, _ = diskSpace(d.dir)
}

// makeRoom draws on the reserve, and reports whether the store can then be opened, which may compact a block.
func (d *disk) makeRoom() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.drawOnReserve()
	if err := d.tryWrite(); err != nil {
		d.resize(0) // A quota does not show in the free space.
	}
	err := d.tryWrite()
	return err == nil && d.free >= min(compactionRoom, d.target/2)
}

func (d *disk) tryWrite() error {
	probe := filepath.Join(d.dir, probeFile)
	defer os.Remove(probe)
	return os.WriteFile(probe, make([]byte, headroom/2), 0o600)
}

// prepareStart finds room for the server to open the store. With no reserve
// left, it removes what can be done without: the streams' indexes, which the server
// builds again, and the pieces of answers that the log has whole.
func (d *disk) prepareStart() {
	d.makeRoom()
	if free, _ := diskSpace(d.dir); free >= headroom {
		return
	}
	streams := filepath.Join(d.dir, streamsDir)
	for _, stream := range subdirs(streams) {
		_ = os.Remove(filepath.Join(stream, blocksDir, indexFile)) // After a kill there may be none.
	}
	_ = os.RemoveAll(filepath.Join(streams, bus.ChunkStream, blocksDir))
}

// close takes the reserve back for the next start.
func (d *disk) close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	free, _ := diskSpace(d.dir)
	d.resize(min(d.held+free, d.target))
	return nil
}

// What it costs the server to stage a batch in a file store of its own, and so how many
// flushes a batch must save: the work, the flush of that store, and that of the stream.
const (
	stagingWork  = time.Millisecond
	batchFlushes = 2
)

const probeFile = "flush-probe"

// MinBatch implements [inproc.Disk].
func (d *disk) MinBatch() int {
	return 1 + batchFlushes + int(stagingWork/d.flushTime())
}

// Stage implements [inproc.Disk]. The server spends four flushes on the config of each staging store,
// which it never reads, unless it finds one there. Only speed depends on this.
func (d *disk) Stage(stream, batch string) (discard func()) {
	dir := filepath.Join(d.dir, streamsDir, stream, batchesDir, stagingName(batch))
	if err := os.MkdirAll(dir, 0o700); err == nil {
		_ = os.WriteFile(filepath.Join(dir, server.JetStreamMetaFile), []byte("{}"), 0o600)
	}
	return func() { _ = os.RemoveAll(dir) } // Or the next start does.
}

// stagingName is what the server calls the folder of a batch.
func stagingName(batch string) string {
	const digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	sum := sha256.Sum256([]byte(batch))
	name := sum[:8]
	for i, b := range name {
		name[i] = digits[int(b)%len(digits)]
	}
	return string(name)
}

// flushTime returns the median time of a few flushes. It ignores errors, which the first real write reports.
func (d *disk) flushTime() time.Duration {
	const least = 100 * time.Microsecond
	file, err := os.Create(filepath.Join(d.dir, probeFile))
	if err != nil {
		return least
	}
	defer os.Remove(file.Name())
	defer file.Close()
	var took [5]time.Duration
	for i := range took {
		_, _ = file.WriteString("probe")
		began := time.Now()
		_ = file.Sync()
		took[i] = time.Since(began)
	}
	slices.Sort(took[:])
	return max(took[len(took)/2], least)
}
