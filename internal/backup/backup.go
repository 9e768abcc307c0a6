// Package backup copies all that Keel stores into one archive while runs go on, and
// makes a working store of such an archive.
//
// JetStream takes a snapshot of one stream at a time, so no archive shows one moment.
// It need not: the consumers' places are read first, and each stream before those
// that its messages lead to. That is a store whose workers were killed before they
// could acknowledge, which they recover from as always.
package backup

import (
	"archive/zip"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
)

// archiveFormat is the version of the archives that this build writes, and the newest that it reads.
const archiveFormat = 1

const (
	manifestName  = "keel-backup.json"
	snapshotEntry = ".snapshot"
	laterEntry    = ".later.jsonl"
	turnsEntry    = "turns" + laterEntry
)

const (
	triggerStream = "KV_KEEL_TRIGGERS"
	sessionStream = "KV_KEEL_SESSIONS"
	runStream     = "KEEL_RUNS"
	chunkStream   = "KEEL_CHUNKS"
	anyOther      = ""
)

// order has each stream before those that hold what follows from it, or what it refers to.
func order() []string {
	return []string{
		"KV_KEEL_DELIVERIES", triggerStream, bus.EventStream, "KEEL_TIMERS", "KEEL_TICKETS", "KV_KEEL_WAITS", "KEEL_PROMPTS",
		sessionStream, anyOther, runStream, chunkStream, "KV_KEEL_SPECS", "OBJ_KEEL_BLOBS",
	}
}

func rank(stream string) int {
	if i := slices.Index(order(), stream); i >= 0 {
		return i
	}
	return slices.Index(order(), anyOther)
}

// fleeting reports whether a stream says only which processes are alive, or where
// the consumers stand, which the manifest has.
func fleeting(stream string) bool {
	return stream == "KV_KEEL_REGISTRY" || stream == "KV_KEEL_LEASES" || stream == bus.ProgressStream
}

type manifest struct {
	Format int       `json:"format"`
	Taken  time.Time `json:"taken"`
	// LastPrompt is the inbox's sequence at the end. The later streams may name any up to it.
	LastPrompt uint64   `json:"last_prompt"`
	Streams    []stream `json:"streams"`
}

type stream struct {
	bus.Snapshot
	Consumers []consumer `json:"consumers,omitempty"`
}

type consumer struct {
	Config jetstream.ConsumerConfig `json:"config"`
	// Floor is the sequence up to which it had acknowledged everything.
	Floor uint64 `json:"floor"`
}

// Summary says what an archive holds, and what restoring it did.
type Summary struct {
	Taken    time.Time `json:"taken"`
	Streams  int       `json:"streams"`
	Messages uint64    `json:"messages"`
	Bytes    int64     `json:"bytes"`
	// Paused is the triggers that a restore paused.
	Paused []string `json:"paused,omitempty"`
	// Unknown is the runs with a call that was open, and that a restore keeps from running again.
	Unknown []string `json:"unknown,omitempty"`
}

func (m manifest) summary() Summary {
	sum := Summary{Taken: m.Taken, Streams: len(m.Streams)}
	for _, s := range m.Streams {
		sum.Messages, sum.Bytes = sum.Messages+s.State.Msgs, sum.Bytes+int64(s.State.Bytes)
	}
	return sum
}

// Write writes an archive. It holds every prompt that was acknowledged before it began.
func Write(ctx context.Context, b *bus.Bus, w io.Writer) (Summary, error) {
	m := manifest{Format: archiveFormat, Taken: time.Now().UTC()}
	var err error
	if m.Streams, err = survey(ctx, b); err != nil {
		return Summary{}, err
	}
	archive := zip.NewWriter(w)
	var sessionsAt uint64
	for i := range m.Streams {
		name := m.Streams[i].Config.Name
		if m.Streams[i].Snapshot, err = copyStream(ctx, b, archive, name); name == sessionStream {
			sessionsAt = m.Streams[i].State.LastSeq
		}
		if name == runStream && err == nil {
			err = copyTurns(ctx, b, archive, sessionsAt)
		}
		if err != nil {
			return Summary{}, fmt.Errorf("copy %s: %w", name, err)
		}
	}
	if m.LastPrompt, err = b.Inbox.LastSequence(ctx); err != nil {
		return Summary{}, err
	}
	entry, err := archive.Create(manifestName)
	if err == nil {
		err = json.NewEncoder(entry).Encode(m)
	}
	return m.summary(), cmp.Or(err, archive.Close())
}

// survey returns the streams to copy, in order, with their consumers' places.
func survey(ctx context.Context, b *bus.Bus) ([]stream, error) {
	names, err := b.Store.Streams(ctx)
	switch {
	case err != nil:
		return nil, err
	case slices.Contains(names, bus.RestoreMark):
		return nil, bus.ErrRestoring
	}
	slices.SortStableFunc(names, func(a, b string) int { return rank(a) - rank(b) })
	var streams []stream
	for _, name := range slices.DeleteFunc(names, fleeting) {
		found, err := b.JetStream().Stream(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("look at %s: %w", name, err)
		}
		s := stream{Snapshot: bus.Snapshot{Config: found.CachedInfo().Config}}
		if name == chunkStream && s.Config.Storage == jetstream.MemoryStorage {
			continue // A cluster does not store them either.
		}
		consumers, err := b.Queues.Consumers(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("list the consumers of %s: %w", name, err)
		}
		for _, c := range consumers {
			if c.Config.Durable != "" {
				s.Consumers = append(s.Consumers, consumer{Config: c.Config, Floor: bus.Floor(c)})
			}
		}
		streams = append(streams, s)
	}
	return streams, nil
}

func copyStream(ctx context.Context, b *bus.Bus, archive *zip.Writer, name string) (bus.Snapshot, error) {
	entry, err := archive.CreateHeader(&zip.FileHeader{Name: name + snapshotEntry, Modified: time.Now()}) // It is compressed already.
	if err != nil {
		return bus.Snapshot{}, err
	}
	snapshot, err := b.Store.WriteSnapshot(ctx, name, entry)
	if err != nil || !replacesValues(snapshot.Config) {
		return snapshot, err
	}
	if entry, err = archive.Create(name + laterEntry); err != nil {
		return snapshot, err
	}
	lines := json.NewEncoder(entry)
	return snapshot, b.Store.Since(ctx, name, snapshot.State.LastSeq, func(msg bus.Msg) error { return lines.Encode(msg) })
}

// copyTurns adds the turns that were stored since the sessions were copied, which the log's
// latest runs follow on from. A turn never changes, so unlike a head it may be newer than the log.
func copyTurns(ctx context.Context, b *bus.Bus, archive *zip.Writer, after uint64) error {
	entry, err := archive.Create(turnsEntry)
	if err != nil {
		return err
	}
	lines := json.NewEncoder(entry)
	return b.Store.Since(ctx, sessionStream, after, func(msg bus.Msg) error {
		if !bus.Within(msg.Subject, "$KV.KEEL_SESSIONS.*.*.turn.*") {
			return nil
		}
		return lines.Encode(msg)
	})
}

// replacesValues reports whether a write removes an older one. A key that is written
// during such a stream's snapshot is in it with neither value, so the later writes are copied too.
func replacesValues(config jetstream.StreamConfig) bool { return config.MaxMsgsPerSubject > 0 }
