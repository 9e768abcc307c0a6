package batch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// A trigger has these subjects in [bus.BatchStream], after keel.batch.<trigger>.
const (
	// headSubject has the position of the last event that was copied. Every append replaces it, and is guarded by it.
	headSubject = "head"
	// batchPrefix and a batch's id has a copy of each of its events and then, once it has closed, its prompt's id.
	batchPrefix = "events."
	// seenPrefix and a group has that group's [Seen].
	seenPrefix = "seen."
)

// Entry is a copy of an event, with all that its trigger's templates made of it.
type Entry struct {
	Event
	// BatchedEvent is the part that an erasure reads.
	bus.BatchedEvent
	// Identity is the same for two events if they are one.
	Identity string `json:"identity"`
	// Seq is its sequence if it is in [bus.EventStream], and otherwise 0.
	Seq         uint64          `json:"seq,omitempty"`
	Session     string          `json:"session,omitempty"`
	State       json.RawMessage `json:"state,omitempty"`
	TraceParent string          `json:"traceparent,omitempty"`
	// Shown is the event as the model sees it.
	Shown json.RawMessage `json:"shown"`
}

// record is a message on a batch's subject: an entry, or else the close.
type record struct {
	Entry  *Entry `json:"entry,omitempty"`
	Prompt string `json:"prompt,omitempty"`
}

// Log is the stored batches of one trigger. Events are copied there, so that they need not stay
// in memory or in their own stream, and each is in one batch whoever reads it again.
//
// Several processes may open a trigger's log, and only one of them can append: the others get
// [bus.ErrConflict]. After any error, open it again. It is not safe for concurrent use.
type Log struct {
	*Grouper
	bus    *bus.Bus
	prefix string

	head    kv.Position
	headSeq uint64
	// unstored is the entries that were added since the last Commit.
	unstored []write
	// stored is how many of the closed batches are known to be closed in the stream.
	stored int
}

// write is a message to append, and the position that the head has with it.
type write struct {
	msg   *nats.Msg
	after kv.Position
}

// Provision creates the stream, if it is missing.
func Provision(ctx context.Context, b *bus.Bus, replicas int) error {
	return b.Store.EnsureStream(ctx, jetstream.StreamConfig{
		Name:               bus.BatchStream,
		Description:        "Events that wait in the batches of triggers",
		Subjects:           []string{"keel.batch.>"},
		AllowDirect:        true,
		AllowAtomicPublish: true,
		AllowRollup:        true,
		AllowMsgTTL:        true,
		Discard:            jetstream.DiscardNew,
		Duplicates:         100 * time.Millisecond, // No message has an id.
		Replicas:           replicas,
	})
}

func prefixOf(trigger string) string { return "keel.batch." + naming.Digest(trigger) + "." }

// Open reads a trigger's batches. The rule applies to those that are still open.
func Open(ctx context.Context, b *bus.Bus, trigger string, rule Rule) (*Log, error) {
	l := &Log{Grouper: NewGrouper(rule), bus: b, prefix: prefixOf(trigger)}
	// The head first, so that the guard fails if anything is appended during the read.
	head, err := b.Streams.Last(ctx, bus.BatchStream, l.prefix+headSubject)
	if errors.Is(err, bus.ErrNoStreams) {
		return l, nil
	}
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return nil, err
	}
	if err == nil {
		l.headSeq = head.Seq
		l.decode(ctx, head, &l.head) // Without it, events may be copied twice, and Seen drops those.
	}
	if err := l.restore(ctx); err != nil {
		return nil, fmt.Errorf("read the batches: %w", err)
	}
	return l, nil
}

func (l *Log) restore(ctx context.Context) error {
	byID := map[string]*Batch{}
	var opened, closed []*Batch
	for msg, err := range l.bus.Streams.Scan(ctx, bus.BatchStream, l.prefix+batchPrefix+"*", 0) {
		if err != nil {
			return err
		}
		var r record
		if !l.decode(ctx, msg, &r) {
			continue
		}
		id := strings.TrimPrefix(msg.Subject, l.prefix+batchPrefix)
		b := byID[id]
		if b == nil {
			b = new(Batch)
			byID[id], opened = b, append(opened, b)
		}
		switch {
		case r.Entry != nil:
			b.add(r.Entry.Event)
		case b.Prompt == "":
			b.Prompt, closed = r.Prompt, append(closed, b)
		}
		b.ID = id // Its first events may have been erased.
	}
	l.stored = len(closed)
	for _, b := range append(closed, slices.DeleteFunc(opened, func(b *Batch) bool { return b.Prompt != "" })...) {
		l.Grouper.restore(b)
	}
	return nil
}

// decode reports a message that is corrupt, and then returns false.
func (l *Log) decode(ctx context.Context, msg bus.Msg, into any) bool {
	err := json.Unmarshal(msg.Data, into)
	if err != nil {
		l.bus.Damage.Report(ctx, bus.BatchStream, msg, err)
	}
	return err == nil
}

// Used reports whether the trigger has ever had a batch.
func (l *Log) Used() bool {
	batches, _ := l.Waiting()
	return l.headSeq > 0 || batches > 0
}

// Has reports whether the event at a position was read before the last one that was copied. The
// trigger's own position is stored after the copies, so a crash has some events read again.
func (l *Log) Has(subject string, at kv.Position) bool {
	if l.head.Pattern == "" || !naming.Within(subject, l.head.Pattern) || at.Time.After(l.head.Time) {
		return false
	}
	return !at.SameStream(l.head) || at.Seq <= l.head.Seq
}

// Append adds the event at a position to its batch. It is stored by [Log.Commit].
func (l *Log) Append(e Entry, at kv.Position) {
	if at.SameStream(l.head) && at.Time.Before(l.head.Time) { // The clock of a stream's new leader may be behind.
		at.Time = l.head.Time
	}
	l.head = at
	l.queue(l.Add(e.Event), record{Entry: &e})
}

func (l *Log) queue(b *Batch, r record) {
	l.unstored = append(l.unstored, write{msg: l.message(batchPrefix+b.ID, r), after: l.head})
}

func (l *Log) message(subject string, value any) *nats.Msg {
	body, _ := text.JSON(value) // It is strings, numbers, and what was read as JSON.
	return &nats.Msg{Subject: l.prefix + subject, Data: body, Header: nats.Header{}}
}

func (l *Log) headAt(at kv.Position) *nats.Msg {
	head := l.message(headSubject, at)
	head.Header.Set(jetstream.MsgRollup, jetstream.MsgRollupSubject)
	return head
}

// Fence makes the next [Log.Commit] fail in each process that opened the log earlier. Call it before any append.
func (l *Log) Fence(ctx context.Context) (err error) {
	head := l.headAt(l.head)
	l.headSeq, err = l.bus.Streams.PublishGuarded(ctx, head, head.Subject, l.headSeq)
	return err
}

// Commit stores the events that were appended, and which batches have closed. From then on no
// process can add to those batches, so each makes the same prompt of them.
func (l *Log) Commit(ctx context.Context) error {
	for _, b := range l.closed[l.stored:] {
		l.queue(b, record{Prompt: b.Prompt})
	}
	for len(l.unstored) > 0 {
		var msgs []*nats.Msg
		for bytes := 0; len(msgs) < min(len(l.unstored), bus.MaxAtomic-1) && bytes < bus.MaxAtomicBytes; {
			msg := l.unstored[len(msgs)].msg
			msgs, bytes = append(msgs, msg), bytes+len(msg.Data)
		}
		head := l.headAt(l.unstored[len(msgs)-1].after)
		seq, err := l.bus.Streams.SwapAtomic(ctx, bus.BatchStream, head, l.headSeq, msgs)
		if err != nil {
			return fmt.Errorf("store the batches: %w", err)
		}
		l.headSeq, l.unstored = seq, l.unstored[len(msgs):]
	}
	l.unstored, l.stored = nil, len(l.closed)
	return nil
}

// Ready is a closed batch with its events.
type Ready struct {
	*Batch
	// All is its events, but for those that were erased. Entries also leaves out the repeats, so both may be empty.
	All, Entries []Entry

	seen    Seen
	seenSeq uint64
}

// First reads the first closed batch. There must be one, and it must have been committed.
func (l *Log) First(ctx context.Context) (Ready, error) {
	ready := Ready{Batch: l.closed[0]}
	for msg, err := range l.bus.Streams.Scan(ctx, bus.BatchStream, l.prefix+batchPrefix+ready.ID, 0) {
		if err != nil {
			return Ready{}, fmt.Errorf("read a batch: %w", err)
		}
		var r record
		if l.decode(ctx, msg, &r) && r.Entry != nil {
			ready.All = append(ready.All, *r.Entry)
		}
	}
	if len(ready.All) == 0 {
		return ready, nil
	}
	// Second, so that if another process is removing the batch, what is left of it counts as seen.
	seen, err := l.bus.Streams.Last(ctx, bus.BatchStream, l.prefix+seenPrefix+ready.Group)
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return Ready{}, fmt.Errorf("read a batch: %w", err)
	}
	ready.Entries, ready.seen = Unseen(seen.Data, ready.All, func(e Entry) string { return e.Identity })
	ready.seenSeq = seen.Seq
	return ready, nil
}

// Remove deletes the batch that [Log.First] returned, once its prompt is stored. Its events are
// marked as seen first, since a crash during the purge may leave some of them.
func (l *Log) Remove(ctx context.Context, ready Ready) error {
	if len(ready.Entries) > 0 {
		msg := &nats.Msg{Subject: l.prefix + seenPrefix + ready.Group, Data: ready.seen, Header: nats.Header{
			jetstream.MsgRollup: {jetstream.MsgRollupSubject}, jetstream.MsgTTLHeader: {KeepSeen.String()},
		}}
		if _, err := l.bus.Streams.PublishGuarded(ctx, msg, msg.Subject, ready.seenSeq); err != nil {
			return fmt.Errorf("remove a batch: %w", err)
		}
	}
	if err := l.bus.Streams.Purge(ctx, bus.BatchStream, l.prefix+batchPrefix+ready.ID, 0); err != nil {
		return err
	}
	l.Pop()
	l.stored--
	return nil
}

// Oldest returns the cause of the oldest event that waits in a trigger's batches, or the zero value.
func Oldest(ctx context.Context, b *bus.Bus, trigger string) (events.Cause, error) {
	msg, err := b.Streams.Next(ctx, bus.BatchStream, prefixOf(trigger)+batchPrefix+"*", 1)
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return events.Cause{}, nil
	}
	return bus.ReadBatchedEvent(msg).Cause, err
}

// Delete removes all that is stored for a trigger.
func Delete(ctx context.Context, b *bus.Bus, trigger string) error {
	return b.Streams.Purge(ctx, bus.BatchStream, prefixOf(trigger)+">", 0)
}
