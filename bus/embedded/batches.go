package embedded

import (
	"crypto/sha256"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// What it costs the server to stage a batch in a file store of its own, and so how many
// flushes a batch must save: the work, the flush of that store, and that of the stream.
const (
	stagingWork  = time.Millisecond
	batchFlushes = 2
)

const probeFile = "flush-probe"

// PrepareBatches returns the fewest messages that are worth an atomic batch on this disk.
func (s *Server) PrepareBatches() (smallest int) {
	return 1 + batchFlushes + int(stagingWork/s.flushTime())
}

// Stage implements [bus.Disk]. The server spends four flushes on the config of each staging store,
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

// flushTime is the median of a few. A store that cannot be written to says so later.
func (s *Server) flushTime() time.Duration {
	const least = 100 * time.Microsecond
	file, err := os.Create(filepath.Join(accountPath(s.opts.Dir), probeFile))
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
