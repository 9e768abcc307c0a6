package bus

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// The directory is a hash table on JetStream, from each run and session to its newest record.
// It has a fixed number of pages, each one subject, so its cost in the server's memory does
// not grow. A page is only ever compared and set, and is never removed.

const (
	// DirectoryStream holds the archive's directory and its checkpoint.
	DirectoryStream = "KEEL_DIRECTORY"

	directoryPrefix   = "keel.directory."
	pagePrefix        = directoryPrefix + "page."
	checkpointSubject = directoryPrefix + "checkpoint"

	// directoryPages gives pages of 2 kB for a million runs, and fills them at about 500 million.
	directoryPages = 1 << 14
	// An entry is an owner's hash and a [Position], each of 8 bytes and big-endian.
	entryBytes = 16
)

func directoryConfig(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:               DirectoryStream,
		Description:        "Where each sealed run and session is in the archive",
		Subjects:           []string{directoryPrefix + ">"},
		AllowDirect:        true,
		AllowAtomicPublish: true,
		Duplicates:         noDuplicateWindow,
		MaxMsgsPerSubject:  1,
		Replicas:           replicas,
	}
}

// hashOwner returns an owner's page, and the hash that tells it from the others there.
func hashOwner(owner string) (page int, hash uint64) {
	sum := sha256.Sum256([]byte(owner))
	return int(binary.BigEndian.Uint16(sum[:])) % directoryPages, binary.BigEndian.Uint64(sum[2:])
}

// page is one page of the directory, as it was read.
type page struct {
	number   int
	revision uint64
	entries  map[uint64]Position
	// changed says that it must be written. Writing one whose entries are the same still fails
	// the compare-and-set of whoever read it before.
	changed bool
}

func newPage(number int, revision uint64) *page {
	return &page{number: number, revision: revision, entries: map[uint64]Position{}}
}

func pageSubject(number int) string { return fmt.Sprintf("%s%04x", pagePrefix, number) }

func pageNumber(subject string) (_ int, ok bool) {
	number, _ := strconv.ParseUint(strings.TrimPrefix(subject, pagePrefix), 16, 16)
	return int(number), number < directoryPages && subject == pageSubject(int(number))
}

func (p *page) find(owner string) Position {
	_, hash := hashOwner(owner)
	return p.entries[hash]
}

// set points an owner at a record, or with 0, removes it.
func (p *page) set(owner string, at Position) {
	_, hash := hashOwner(owner)
	p.entries[hash], p.changed = at, true
	if at == 0 {
		delete(p.entries, hash)
	}
}

// dropAfter removes the entries that point past a position.
func (p *page) dropAfter(end Position) {
	entries := len(p.entries)
	maps.DeleteFunc(p.entries, func(_ uint64, at Position) bool { return at > end })
	p.changed = p.changed || len(p.entries) < entries
}

func (p *page) encode() *nats.Msg {
	msg := &nats.Msg{Subject: pageSubject(p.number), Data: make([]byte, 0, len(p.entries)*entryBytes)}
	for hash, at := range p.entries {
		msg.Data = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(msg.Data, hash), uint64(at))
	}
	guard(msg, msg.Subject, p.revision)
	return msg
}

func decodePage(number int, msg Msg) *page {
	p := &page{number: number, revision: msg.Seq, entries: make(map[uint64]Position, len(msg.Data)/entryBytes)}
	maps.Insert(p.entries, entriesOf(msg))
	return p
}

// entriesOf yields the hashes and positions in a stored page.
func entriesOf(msg Msg) iter.Seq2[uint64, Position] {
	return func(yield func(uint64, Position) bool) {
		for rest := msg.Data; len(rest) >= entryBytes; rest = rest[entryBytes:] {
			if !yield(binary.BigEndian.Uint64(rest), Position(binary.BigEndian.Uint64(rest[8:]))) {
				return
			}
		}
	}
}

// readPage returns an empty page if it was never written, or the store has no directory yet.
func (a *Archive) readPage(ctx context.Context, number int) (*page, error) {
	msg, err := a.streams.Last(ctx, DirectoryStream, pageSubject(number))
	switch {
	case errors.Is(err, ErrNotFound), errors.Is(err, ErrNoStreams):
		return newPage(number, 0), nil
	case err != nil:
		return nil, err
	case isCorruptPage(msg):
		return nil, errDirectoryDamaged
	}
	return decodePage(number, msg), nil
}

// lookUp returns the key of an owner's newest record, whose position is 0 if there is none. Every new
// run asks, so the process that embeds the server remembers which hashes each page has, and reads
// none to find that it lacks one.
func (a *Archive) lookUp(ctx context.Context, owner string) (recordKey, error) {
	number, hash := hashOwner(owner)
	hints := a.streams.embedded.Sealed()
	if hints.Lacks(number, hash) {
		return recordKey{}, nil
	}
	p, err := a.readPage(ctx, number)
	if err != nil {
		return recordKey{}, err
	}
	hints.Note(number, p.revision, maps.Keys(p.entries))
	return recordKey{owner, p.entries[hash], p.revision}, nil
}

// pages is the part of the directory that one change has read, by number.
type pages map[int]*page

func (a *Archive) pageOf(ctx context.Context, read pages, owner string) (*page, error) {
	number, _ := hashOwner(owner)
	if p := read[number]; p != nil {
		return p, nil
	}
	p, err := a.readPage(ctx, number)
	if err == nil {
		read[number] = p
	}
	return p, err
}

// savePages writes the pages that have changed. If another write to one came first, it
// still writes the others, and returns [ErrConflict].
func (a *Archive) savePages(ctx context.Context, read pages) error {
	var msgs []*nats.Msg
	for _, p := range read {
		if p.changed {
			a.streams.embedded.Sealed().Note(p.number, p.revision, maps.Keys(p.entries))
			msgs = append(msgs, p.encode())
		}
	}
	var conflict error
	for batch := range batches(msgs) {
		err := a.streams.publishAll(ctx, DirectoryStream, batch)
		if err == nil {
			continue
		}
		if !errors.Is(err, ErrConflict) {
			return fmt.Errorf("write the archive's directory: %w", err)
		}
		for _, msg := range batch {
			_, err := a.streams.PublishGuarded(ctx, msg, msg.Subject, guardOf(msg.Header))
			if err != nil && !errors.Is(err, ErrConflict) {
				return fmt.Errorf("write the archive's directory: %w", err)
			}
			conflict = cmp.Or(conflict, err)
		}
	}
	return conflict
}

// checkpoint is how far sealing has got.
type checkpoint struct {
	// End is the last record that the directory accounts for. Any after it are a sealer's
	// unfinished work, and nothing that they hold has been trimmed.
	End Position `json:"end"`
	// Streams is by name.
	Streams map[string]sealedRange `json:"streams"`
	// Subjects is how many the directory had. It never has fewer, unless it has lost a page.
	Subjects uint64 `json:"subjects"`
	// OpenCalls has, for each tool, the last sealed call of a run that had not ended. See archive_queues.go.
	OpenCalls map[string]uint64 `json:"open_calls,omitempty"`

	revision uint64
	stored   time.Time
}

// sealedRange is how much of a stream is in the archive.
type sealedRange struct {
	// UpTo is the sequence up to which every message is.
	UpTo uint64 `json:"up_to"`
	// Highest is a sequence past which none is.
	Highest uint64 `json:"highest"`
}

// checkpoint returns an empty one if nothing was ever sealed.
func (a *Archive) checkpoint(ctx context.Context) (checkpoint, error) {
	msg, err := a.streams.Last(ctx, DirectoryStream, checkpointSubject)
	done := checkpoint{Streams: map[string]sealedRange{}, revision: msg.Seq, stored: msg.Time}
	switch {
	case errors.Is(err, ErrNotFound), errors.Is(err, ErrNoStreams):
		return done, nil
	case err != nil:
		return done, err
	}
	if err := json.Unmarshal(msg.Data, &done); err != nil {
		return done, fmt.Errorf("%w: its checkpoint is corrupt", errDirectoryDamaged)
	}
	return done, nil
}

// saveCheckpoint returns [ErrConflict] if another sealer has saved one since done was read.
func (a *Archive) saveCheckpoint(ctx context.Context, done *checkpoint) error {
	subjects, err := a.directorySubjects(ctx)
	if err != nil {
		return err
	}
	done.Subjects = max(done.Subjects, subjects)
	body, _ := json.Marshal(done) // Numbers always encode.
	done.revision, err = a.streams.PublishGuarded(ctx, &nats.Msg{Subject: checkpointSubject, Data: body}, checkpointSubject, done.revision)
	return err
}

func (a *Archive) directorySubjects(ctx context.Context) (uint64, error) {
	info, err := a.streams.Info(ctx, DirectoryStream)
	if err != nil {
		return 0, fmt.Errorf("look at the stream %s: %w", DirectoryStream, err)
	}
	a.streams.embedded.Sealed().ForgetUnless(info.Created)
	return info.State.NumSubjects, nil
}
