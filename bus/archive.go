package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/naming"
)

// Archive holds what has been sealed: the older messages of [RunStream] and of the sessions'
// bucket, in compressed records. A server spends memory on each subject, and those streams have
// several for each run. The archive has a handful in all.
//
// Both streams are sealed alike. A [Sealer] copies their oldest messages into one record for
// each run and session, and points the directory at it. Only later does it trim the streams.
// So a reader that looks in the stream first, and then in the archive, misses nothing.
// A message keeps its sequence, and a run or session that goes on gets further records, each
// of which names the one before.
//
// [Runs] and [Sessions] read and write through the archive, so their callers need not know of it.
// This file reads it. Then read archive_seal.go, and archive_guard.go for the one hard part.
type Archive struct {
	streams *Streams
	store   *Store
	damage  *Damage
	// runs reads through the archive in turn, so [New] sets it last.
	runs *Runs

	// maxVolume is the size at which the embedded server begins another volume.
	maxVolume uint64

	records *cache.Cache[recordKey, *record]
	// reading has a token for each read of a record. The server loads a whole block for one.
	reading chan struct{}
}

const (
	// ArchiveStream is the archive's first volume. The embedded server adds more, whose names
	// end in a number, since after a kill it reads all of each stream that it was writing.
	ArchiveStream = "KEEL_ARCHIVE"

	archivePrefix = "keel.archive." // volume, kind

	recordCacheBytes = 16 << 20
	maxRecordReads   = 4
)

func newArchive(streams *Streams, store *Store, damage *Damage) *Archive {
	return &Archive{
		streams: streams, store: store, damage: damage, maxVolume: 200 << 20,
		records: cache.New[recordKey, *record](recordCacheBytes), reading: make(chan struct{}, maxRecordReads),
	}
}

// Position is where a record is in the archive: its volume, and its sequence there. A later
// record has a higher one, and 0 is before them all.
type Position uint64

const sequenceBits = 40

func positionOf(volume int, seq uint64) Position { return Position(uint64(volume)<<sequenceBits | seq) }

func (p Position) volume() int { return int(p >> sequenceBits) }
func (p Position) seq() uint64 { return uint64(p) & (1<<sequenceBits - 1) }

func volumeName(volume int) string {
	if volume == 0 {
		return ArchiveStream
	}
	return ArchiveStream + "_" + strconv.Itoa(volume)
}

func volumeSubject(volume int, kind string) string {
	return archivePrefix + strconv.Itoa(volume) + "." + kind
}

func volumeConfig(volume, replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:               volumeName(volume),
		Description:        "Sealed runs and sessions",
		Subjects:           []string{volumeSubject(volume, ">")},
		AllowDirect:        true,
		AllowAtomicPublish: true,
		Discard:            jetstream.DiscardNew,
		Duplicates:         noDuplicateWindow,
		MaxMsgsPerSubject:  1 << sequenceBits, // It is never reached, but any such limit halves the size of a block.
		Replicas:           replicas,
	}
}

// noDuplicateWindow is for a stream whose messages have no ids. A server reads that window again as it starts.
const noDuplicateWindow = 100 * time.Millisecond

// selection is some of the messages of one run or session, whether they are in their stream or sealed.
type selection struct {
	stream string
	// owner is the run's or session's name in the directory.
	owner  string
	filter string
}

// recordKey names a record in the cache. An erasure writes its owner's page, so with that
// page's revision in the key, no process finds a record there that another has erased.
type recordKey struct {
	owner        string
	at           Position
	pageRevision uint64
}

// read is [Archive.fetch] through the cache.
func (a *Archive) read(ctx context.Context, key recordKey) (*record, error) {
	if rec, ok := a.records.Get(key); ok {
		return rec, nil
	}
	rec, err := a.fetch(ctx, key.owner, key.at)
	if err == nil {
		a.records.AddSized(key, rec, rec.size())
	}
	return rec, err
}

// fetch returns an owner's record, or [ErrNotFound] if that was erased or is corrupt.
func (a *Archive) fetch(ctx context.Context, owner string, at Position) (*record, error) {
	select {
	case a.reading <- struct{}{}:
		defer func() { <-a.reading }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	msg, err := a.streams.get(ctx, volumeName(at.volume()), getRequest{Seq: at.seq()})
	if errors.Is(err, ErrNoStreams) {
		return nil, ErrNotFound // Its volume was emptied, and deleted.
	}
	if err != nil {
		return nil, err
	}
	rec, ok := a.open(ctx, at.volume(), msg)
	if !ok || rec.Owner != owner {
		return nil, ErrNotFound
	}
	return rec, nil
}

// open decodes a message of a volume, or reports that it is corrupt.
func (a *Archive) open(ctx context.Context, volume int, msg Msg) (_ *record, ok bool) {
	rec, err := decodeRecord(msg.Data)
	if err != nil {
		a.damage.Report(ctx, volumeName(volume), msg, fmt.Errorf("the record is %w: %w", ErrUnreadable, err))
		return nil, false
	}
	rec.at = positionOf(volume, msg.Seq)
	return rec, true
}

// recordsOf yields an owner's records, newest first.
func (a *Archive) recordsOf(ctx context.Context, owner string) iter.Seq2[*record, error] {
	return func(yield func(*record, error) bool) {
		newest, err := a.lookUp(ctx, owner)
		if err != nil {
			yield(nil, err)
			return
		}
		a.chain(ctx, newest)(yield)
	}
}

// chain yields a record and its owner's earlier ones, up to the first that is gone.
func (a *Archive) chain(ctx context.Context, key recordKey) iter.Seq2[*record, error] {
	return iterate.Over(func(emit func(*record) error) error {
		for key.at != 0 {
			rec, err := a.read(ctx, key)
			if err != nil {
				return ignoreNotFound(err)
			}
			if err := emit(rec); err != nil {
				return err
			}
			key.at = rec.Prev
		}
		return nil
	})
}

// backward yields the sealed messages of a selection, newest first.
func (a *Archive) backward(ctx context.Context, sel selection) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		for rec, err := range a.recordsOf(ctx, sel.owner) {
			if err != nil {
				return err
			}
			for _, msg := range slices.Backward(rec.messages()) {
				if !naming.Within(msg.Subject, sel.filter) {
					continue
				}
				if err := emit(msg); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// forward yields an owner's sealed messages after a sequence, oldest first.
func (a *Archive) forward(ctx context.Context, owner string, after uint64) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		newest, err := a.lookUp(ctx, owner)
		if err != nil {
			return err
		}
		var newestFirst []Position // Not the records, which together may be larger than the cache.
		for rec, err := range a.chain(ctx, newest) {
			if err != nil {
				return err
			}
			if rec.Last <= after {
				break
			}
			newestFirst = append(newestFirst, rec.at)
		}
		for _, at := range slices.Backward(newestFirst) {
			rec, err := a.read(ctx, recordKey{owner, at, newest.pageRevision})
			if err != nil {
				return ignoreNotFound(err)
			}
			for _, msg := range rec.messages() {
				if msg.Seq <= after {
					continue
				}
				if err := emit(msg); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// last returns the newest message of a selection, in its stream or else sealed, or [ErrNotFound].
func (a *Archive) last(ctx context.Context, sel selection) (Msg, error) {
	msg, err := a.streams.Last(ctx, sel.stream, sel.filter)
	if err == nil {
		void, err := a.isVoid(ctx, sel, msg)
		if !void {
			return msg, err
		}
	} else if !errors.Is(err, ErrNotFound) {
		return Msg{}, err
	}
	for msg, err := range a.backward(ctx, sel) {
		return msg, err
	}
	return Msg{}, ErrNotFound
}

// scan yields the records of a kind in (after, upTo], oldest first. kind may have wildcards.
func (a *Archive) scan(ctx context.Context, kind string, after, upTo Position) iter.Seq2[*record, error] {
	return iterate.Over(func(emit func(*record) error) error {
		for volume, seq := after.volume(), after.seq(); positionOf(volume, seq) < upTo; volume, seq = volume+1, 0 {
			for msg, err := range a.streams.Scan(ctx, volumeName(volume), volumeSubject(volume, kind), seq) {
				if errors.Is(err, ErrNoStreams) {
					break
				}
				if err != nil || positionOf(volume, msg.Seq) > upTo {
					return err
				}
				rec, ok := a.open(ctx, volume, msg)
				if !ok {
					continue
				}
				if err := emit(rec); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// oldestFirst yields the records of a kind after a position. It covers all that had been trimmed when it began.
func (a *Archive) oldestFirst(ctx context.Context, kind string, after Position) iter.Seq2[*record, error] {
	return func(yield func(*record, error) bool) {
		done, err := a.checkpoint(ctx)
		if err != nil {
			yield(nil, err)
			return
		}
		a.scan(ctx, kind, after, done.End)(yield)
	}
}

// newestFirst yields the records of a kind. It covers all that had been trimmed when it began.
func (a *Archive) newestFirst(ctx context.Context, kind string) iter.Seq2[*record, error] {
	return iterate.Over(func(emit func(*record) error) error {
		done, err := a.checkpoint(ctx)
		if err != nil || done.End == 0 {
			return err
		}
		for volume := done.End.volume(); volume >= 0; volume-- {
			for msg, err := range a.streams.WalkBack(ctx, volumeName(volume), volumeSubject(volume, kind), time.Time{}) {
				if errors.Is(err, ErrNoStreams) {
					break
				}
				if err != nil {
					return err
				}
				rec, ok := a.open(ctx, volume, msg)
				if !ok || rec.at > done.End {
					continue
				}
				if err := emit(rec); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// positionAt returns a position that lies before every record that was stored after a time.
func (a *Archive) positionAt(ctx context.Context, since time.Time, end Position) (Position, error) {
	for volume := 0; volume <= end.volume(); volume++ {
		msg, err := a.streams.NextSince(ctx, volumeName(volume), ">", since)
		if !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrNoStreams) {
			return positionOf(volume, cmp.Or(msg.Seq, 1)-1), err
		}
	}
	return end, nil
}

// Sealed is one record of a run's events.
type Sealed struct {
	At Position
	// Messages are in order. If they do not begin with run.started, an earlier record has the rest.
	Messages []Msg
}

// Records yields the records of runs after a position, oldest first. Their messages may still
// be in [RunStream] too.
func (a *Archive) Records(ctx context.Context, after Position) iter.Seq2[Sealed, error] {
	return func(yield func(Sealed, error) bool) {
		for rec, err := range a.oldestFirst(ctx, anyRun, after) {
			if err != nil {
				yield(Sealed{}, err)
				return
			}
			if !yield(Sealed{At: rec.at, Messages: rec.messages()}, nil) {
				return
			}
		}
	}
}
