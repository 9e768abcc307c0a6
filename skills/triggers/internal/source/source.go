// Package source reads the subjects that triggers watch, from whichever stream holds them: a
// user's own, the log of runs, or else [bus.EventStream].
//
// [Find] returns a pattern's [Source], in which a caller picks a [kv.Position]. [Attach] then
// returns a [Reader] from that position. capture.go has Keel store the subjects that no stream does.
package source

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

// Source is a pattern that someone watches, and the stream that holds it.
type Source struct {
	// End is the position after the stream's newest message, when the source was found.
	End kv.Position

	bus *bus.Bus
	// filter is the pattern as the stream stores it.
	filter string
	// direct says that the stream allows batched reads.
	direct bool
}

func newSource(b *bus.Bus, info *jetstream.StreamInfo, pattern string) Source {
	end := kv.Position{Pattern: pattern, Stream: info.Config.Name, Created: info.Created, Seq: info.State.LastSeq, Time: info.TimeStamp}
	return Source{End: end, bus: b, filter: bus.StoredPattern(pattern), direct: info.Config.AllowDirect}
}

// UnreadableError says why a pattern cannot be read from the stream that has it.
type UnreadableError string

func (e UnreadableError) Error() string { return string(e) }

// Find returns the source of a pattern that [bus.CheckPattern] allows. It returns
// [bus.ErrNotFound] if no stream holds it, and then [InEventStream] gives one. It returns an
// [UnreadableError] if the stream that does is unsuitable.
func Find(ctx context.Context, b *bus.Bus, pattern string) (Source, error) {
	filter := bus.StoredPattern(pattern)
	streams, err := b.Streams.Overlapping(ctx, filter)
	if err != nil {
		return Source{}, err
	}
	for _, info := range streams {
		switch config := info.Config; {
		case slices.ContainsFunc(config.Subjects, func(subject string) bool { return naming.Within(filter, subject) }):
			return newSource(b, info, pattern), checkReadable(config, filter)
		case config.Name != bus.EventStream:
			return Source{}, UnreadableError(fmt.Sprintf("%s only partly overlaps the stream %s, which holds %s; watch a subject within one of those, or widen the stream",
				pattern, config.Name, strings.Join(config.Subjects, ", ")))
		}
	}
	return Source{}, bus.ErrNotFound
}

func checkReadable(config jetstream.StreamConfig, filter string) error {
	switch rename := config.SubjectTransform; {
	case config.Retention == jetstream.WorkQueuePolicy:
		return UnreadableError(fmt.Sprintf("the stream %s is a work queue, and reading %s would take messages from its workers; "+
			"have it republish them on another subject, and watch that", config.Name, filter))
	case rename != nil && (rename.Source == "" || naming.Overlap(rename.Source, filter)):
		return UnreadableError(fmt.Sprintf("the stream %s stores %s under other subjects; have it republish them, and watch those", config.Name, filter))
	}
	return nil
}

// Holds reports whether a position lies in the source's stream as it is now. It does not if that
// stream was replaced, or restored to an earlier state.
func (s Source) Holds(ctx context.Context, p kv.Position) (bool, error) {
	if !p.SameStream(s.End) || p.Seq <= s.End.Seq {
		return p.SameStream(s.End), nil
	}
	err := s.bus.Streams.AwaitLeader(ctx, p.Stream, p.Seq)
	if errors.Is(err, bus.ErrBehind) && ctx.Err() == nil {
		return false, nil
	}
	return err == nil, err
}

// Seek returns the position just before the source's first message at or after a time.
func (s Source) Seek(ctx context.Context, since time.Time) (kv.Position, error) {
	first, err := s.bus.Streams.NextSince(ctx, s.End.Stream, s.filter, since)
	for sealed, err := range s.trimmedSince(ctx, since) { // Second, so that nothing is trimmed between the two.
		return s.before(sealed, err)
	}
	return s.before(first, err)
}

// Since yields the source's messages from a time on, in order and as a subscriber saw them. It may
// go on past End. It changes nothing in the stream, whatever its retention.
func (s Source) Since(ctx context.Context, since time.Time) iter.Seq2[bus.Msg, error] {
	return published(ctx, s.bus, s.End.Stream, func(yield func(bus.Msg, error) bool) {
		from, err := s.Seek(ctx, since)
		if err != nil {
			yield(bus.Msg{}, err)
			return
		}
		after := bus.Msg{Seq: from.Seq, Time: since}
		for more := s.End.Stream == bus.RunStream; more; { // More may be trimmed while the archive is read.
			more = false
			for msg, err := range s.bus.Runs.Trimmed(ctx, s.filter, after, time.Time{}) {
				if !yield(msg, err) || err != nil {
					return
				}
				after, more = bus.Msg{Seq: msg.Seq, Time: msg.Time.Add(-time.Second)}, true // Leaders' clocks differ.
			}
		}
		read := s.bus.Streams.Walk
		if s.direct {
			read = s.bus.Streams.Scan
		}
		read(ctx, s.End.Stream, s.filter, after.Seq)(yield)
	})
}

// trimmedSince yields the source's messages from a time on that have moved to the archive.
func (s Source) trimmedSince(ctx context.Context, since time.Time) iter.Seq2[bus.Msg, error] {
	if s.End.Stream != bus.RunStream {
		return func(func(bus.Msg, error) bool) {}
	}
	return s.bus.Runs.Trimmed(ctx, s.filter, bus.Msg{Time: since}, time.Time{})
}

// First returns the source's first message from a time on that is wanted, as a subscriber saw it,
// or [bus.ErrNotFound].
func (s Source) First(ctx context.Context, since time.Time, wanted func(bus.Msg) bool) (bus.Msg, error) {
	from, err := s.before(s.bus.Streams.NextSince(ctx, s.End.Stream, s.filter, since))
	if err != nil {
		return bus.Msg{}, err
	}
	first, failure := bus.Msg{}, bus.ErrNotFound
	// The archive has the earlier ones, but is read second, so that nothing is trimmed between the two.
	for _, msgs := range []iter.Seq2[bus.Msg, error]{Unread(ctx, s.bus, from), published(ctx, s.bus, s.End.Stream, s.trimmedSince(ctx, since))} {
		for msg, err := range msgs {
			if err != nil {
				return bus.Msg{}, err
			}
			if wanted(msg) {
				first, failure = msg, nil
				break
			}
		}
	}
	return first, failure
}

// before returns the position just before the message that a read found, or else the source's end.
func (s Source) before(msg bus.Msg, err error) (kv.Position, error) {
	if errors.Is(err, bus.ErrNotFound) {
		return s.End, nil
	}
	if err != nil {
		return kv.Position{}, err
	}
	at := s.End
	at.Seq, at.Time = msg.Seq-1, msg.Time.Add(-time.Nanosecond)
	return at, nil
}

// Acknowledged returns how far the consumer of a [Reader] says that it has got in a source, or
// [bus.ErrNotFound].
func Acknowledged(ctx context.Context, b *bus.Bus, name string, s Source) (kv.Position, error) {
	consumer, err := b.JetStream().Consumer(ctx, s.End.Stream, name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) || err == nil && consumer.CachedInfo().Config.FilterSubject != s.filter {
		return kv.Position{}, bus.ErrNotFound
	}
	if err != nil {
		return kv.Position{}, fmt.Errorf("look at the stream %s: %w", s.End.Stream, err)
	}
	info := consumer.CachedInfo()
	return s.before(b.Streams.Next(ctx, s.End.Stream, s.filter, max(info.AckFloor.Stream+1, info.Config.OptStartSeq)))
}

// Unread yields what its stream has after a position, as a subscriber to its pattern saw it.
func Unread(ctx context.Context, b *bus.Bus, after kv.Position) iter.Seq2[bus.Msg, error] {
	return published(ctx, b, after.Stream, b.Streams.Walk(ctx, after.Stream, bus.StoredPattern(after.Pattern), after.Seq))
}

// published yields a stream's messages as a subscriber saw them, but for those that are void.
func published(ctx context.Context, b *bus.Bus, stream string, stored iter.Seq2[bus.Msg, error]) iter.Seq2[bus.Msg, error] {
	return func(yield func(bus.Msg, error) bool) {
		for msg, err := range stored {
			valid := true
			if err == nil {
				msg, valid, err = asPublished(ctx, b, stream, msg)
			}
			if err != nil {
				yield(bus.Msg{}, err)
				return
			}
			if valid && !yield(msg, nil) {
				return
			}
		}
	}
}

func asPublished(ctx context.Context, b *bus.Bus, stream string, msg bus.Msg) (_ bus.Msg, valid bool, _ error) {
	if stream != bus.RunStream {
		return msg, true, nil
	}
	void, err := b.Runs.IsVoid(ctx, msg)
	if void || err != nil {
		return bus.Msg{}, false, err
	}
	msg, err = b.Runs.AsPublished(ctx, msg)
	return msg, true, err
}

// InUserStream reports whether a position is in a stream that is not Keel's.
func InUserStream(p kv.Position) bool {
	return p.Stream != "" && p.Stream != bus.EventStream && p.Stream != bus.RunStream
}
