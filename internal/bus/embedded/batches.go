package embedded

import (
	"os"
	"slices"
	"time"
)

// What it costs the server to stage a batch in a file store of its own: the work, and on a disk the flushes.
const (
	stagingWork    = time.Millisecond
	stagingFlushes = 6
)

// PrepareBatches makes atomic batches to some streams as cheap as it can, and returns
// the fewest messages that are worth one on this disk.
//
// The server stages a batch so that it can finish one that a crash has cut short. Keel
// needs no such help: none of that batch was acknowledged, and every prefix of it is
// valid. So where it can, it has them staged in memory. The stream itself is flushed
// as ever, and only speed depends on this.
func (s *Server) PrepareBatches(streams ...string) (smallest int) {
	smallest = 2 + int(stagingWork/s.flushTime())
	if err := s.stageInMemory(streams); err != nil {
		s.nats.Noticef("Batches are staged on disk: %v", err)
		smallest += stagingFlushes
	}
	return smallest
}

// Staging returns the folder outside the store that its messages pass through, or "".
func (s *Server) Staging() string { return s.staging }

// flushTime is the median of a few. A store that cannot be written to says so later.
func (s *Server) flushTime() time.Duration {
	const least = 100 * time.Microsecond
	file, err := os.Create(s.dataPath("flush-probe"))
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
