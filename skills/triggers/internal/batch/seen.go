package batch

import (
	"crypto/sha256"
	"slices"
	"time"
)

const (
	// KeepSeen is how long a group's [Seen] outlasts its latest batch.
	KeepSeen = 24 * time.Hour
	// maxSeen is more than a batch can hold, so that all of a group's latest batch is remembered.
	maxSeen  = 10_000
	hashSize = 8
)

// Seen is the latest events of a group that went to runs, as hashes of their identities, oldest first.
type Seen []byte

// Unseen returns the events that are not in seen, each once and in their order, and what has been
// seen with them. identity is the same for two events if they are one.
func Unseen[E any](seen Seen, events []E, identity func(E) string) (fresh []E, _ Seen) {
	known := make(map[[hashSize]byte]bool, len(seen)/hashSize+len(events))
	seen = slices.Clip(seen[:len(seen)-len(seen)%hashSize])
	for hash := range slices.Chunk(seen, hashSize) {
		known[[hashSize]byte(hash)] = true
	}
	for _, e := range events {
		sum := sha256.Sum256([]byte(identity(e)))
		if hash := [hashSize]byte(sum[:]); !known[hash] {
			known[hash], fresh, seen = true, append(fresh, e), append(seen, hash[:]...)
		}
	}
	return fresh, seen[max(0, len(seen)-maxSeen*hashSize):]
}
