package events

import (
	"encoding/binary"
	"iter"
	"time"
)

// Batching says how a trigger gathers a burst of events into one run. The tags are its keys in front matter.
type Batching struct {
	// Key is a template. Events for which it gives the same text share a batch, if they also have the
	// same caller and session. By default all events have one key.
	Key string `json:"key,omitempty"`
	// Quiet is how long a batch waits for another event, such as "30s". By default it is MaxWait
	// if that is set, and otherwise 30 seconds.
	Quiet string `json:"quiet,omitempty"`
	// MaxWait is how long it may wait after its first event. By default it is ten times Quiet.
	MaxWait string `json:"max_wait,omitempty"`
	// Max is the most events in a batch, 500 by default.
	Max int `json:"max,omitempty"`
}

// Batch describes the events that one prompt was made of.
type Batch struct {
	// Events is how many they are.
	Events int `json:"events"`
	// Since is when the earliest was stored, and Until the latest.
	Since time.Time `json:"since"`
	Until time.Time `json:"until"`
	// Stored lets an erasure find those that are in Keel's own stream. It has the differences between
	// their sequences as varints, since it travels in a header.
	Stored []byte `json:"stored,omitempty"`
}

// SetSequences sets Stored.
func (b *Batch) SetSequences(seqs []uint64) {
	b.Stored = nil
	var previous uint64
	for _, seq := range seqs {
		b.Stored, previous = binary.AppendVarint(b.Stored, int64(seq-previous)), seq
	}
}

// Sequences yields the sequences in Stored, up to the first that is malformed.
func (b *Batch) Sequences() iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		var seq uint64
		for rest := b.Stored; ; {
			step, n := binary.Varint(rest)
			seq += uint64(step)
			if n <= 0 || !yield(seq) {
				return
			}
			rest = rest[n:]
		}
	}
}
