package bus

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Source is a pattern that someone watches, and the stream that holds it.
type Source struct {
	// End is the place after the stream's newest message, when the source was found.
	End Place
	// filter is the pattern as the stream stores it.
	filter string
}

// Place is how far a pattern has been read.
type Place struct {
	Pattern string `json:"pattern"`
	Stream  string `json:"stream"`
	// Created tells the stream from an earlier one of its name.
	Created time.Time `json:"created"`
	// Seq is the last message that is dealt with.
	Seq uint64 `json:"seq"`
	// Time, by the server's clock, finds the place again in another stream.
	Time time.Time `json:"time"`
}

// SameStream reports whether the sequences of two places can be compared.
func (p Place) SameStream(other Place) bool {
	return p.Stream == other.Stream && p.Created.Equal(other.Created)
}

// InUserStream reports whether the stream is someone else's than Keel's.
func (p Place) InUserStream() bool {
	return p.Stream != "" && p.Stream != EventStream && p.Stream != runStream
}

func newSource(info *jetstream.StreamInfo, pattern string) Source {
	end := Place{Pattern: pattern, Stream: info.Config.Name, Created: info.Created, Seq: info.State.LastSeq, Time: info.TimeStamp}
	return Source{End: end, filter: filterOf(pattern)}
}

func filterOf(pattern string) string {
	if strings.HasPrefix(pattern, publicPrefix) {
		return storedPattern(pattern)
	}
	return pattern
}

// UnreadableError says why a pattern cannot be read from the stream that has it.
type UnreadableError string

func (e UnreadableError) Error() string { return string(e) }

// Find finds the stream that holds a pattern which [CheckPattern] allows. It
// returns [ErrNotFound] if there is none, and [Sources.EventSource] may make one.
func (ss Sources) Find(ctx context.Context, pattern string) (Source, error) {
	filter := filterOf(pattern)
	streams, err := ss.overlapping(ctx, filter)
	if err != nil {
		return Source{}, err
	}
	for _, info := range streams {
		switch config := info.Config; {
		case slices.ContainsFunc(config.Subjects, func(subject string) bool { return Within(filter, subject) }):
			return newSource(info, pattern), checkReadable(config, filter)
		case config.Name != EventStream:
			return Source{}, UnreadableError(fmt.Sprintf("%s only partly overlaps the stream %s, which holds %s; watch a subject within one of those, or widen the stream",
				pattern, config.Name, strings.Join(config.Subjects, ", ")))
		}
	}
	return Source{}, ErrNotFound
}

func checkReadable(config jetstream.StreamConfig, filter string) error {
	switch rename := config.SubjectTransform; {
	case config.Retention == jetstream.WorkQueuePolicy:
		return UnreadableError(fmt.Sprintf("the stream %s is a work queue, and reading %s would take messages from its workers; "+
			"have it republish them on another subject, and watch that", config.Name, filter))
	case rename != nil && (rename.Source == "" || Overlap(rename.Source, filter)):
		return UnreadableError(fmt.Sprintf("the stream %s stores %s under other subjects; have it republish them, and watch those", config.Name, filter))
	}
	return nil
}

// overlapping returns the streams that hold any of a pattern's subjects.
func (ss Sources) overlapping(ctx context.Context, pattern string) ([]*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Not ListStreams, which leaves out a stream that is between leaders.
	lister := ss.bus.js.StreamNames(ctx, jetstream.WithStreamListSubject(pattern))
	var names []string
	for name := range lister.Name() {
		names = append(names, name)
	}
	if err := lister.Err(); err != nil {
		return nil, fmt.Errorf("find the stream of %s: %w", pattern, err)
	}
	var streams []*jetstream.StreamInfo
	for _, name := range names {
		stream, err := ss.bus.js.Stream(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("look at the stream %s: %w", name, err)
		}
		if info := stream.CachedInfo(); slices.ContainsFunc(info.Config.Subjects, func(s string) bool { return Overlap(s, pattern) }) {
			streams = append(streams, info)
		}
	}
	return streams, nil
}

// Holds reports whether a place lies in a source's stream as it is now. It does not
// if that stream was replaced, or restored to an earlier state.
func (ss Sources) Holds(ctx context.Context, s Source, p Place) (bool, error) {
	if !p.SameStream(s.End) || p.Seq <= s.End.Seq {
		return p.SameStream(s.End), nil
	}
	err := ss.bus.awaitLeader(ctx, p.Stream, p.Seq)
	if errors.Is(err, ErrBehind) && ctx.Err() == nil {
		return false, nil
	}
	return err == nil, err
}

// Seek returns the place just before the source's first message at or after a time.
func (ss Sources) Seek(ctx context.Context, s Source, since time.Time) (Place, error) {
	if epoch := time.Unix(0, 0); since.Before(epoch) {
		since = epoch // The server counts nanoseconds in 64 bits.
	}
	return ss.placeBefore(ctx, s, getRequest{Since: since, Next: s.filter})
}

// Acknowledged returns how far a reader's consumer says that it has got in a source, or [ErrNotFound].
func (ss Sources) Acknowledged(ctx context.Context, name string, s Source) (Place, error) {
	consumer, err := ss.bus.js.Consumer(ctx, s.End.Stream, name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) || err == nil && consumer.CachedInfo().Config.FilterSubject != s.filter {
		return Place{}, ErrNotFound
	}
	if err != nil {
		return Place{}, fmt.Errorf("look at the stream %s: %w", s.End.Stream, err)
	}
	info := consumer.CachedInfo()
	return ss.placeBefore(ctx, s, getRequest{Seq: max(info.AckFloor.Stream+1, info.Config.OptStartSeq), Next: s.filter})
}

// placeBefore returns the place just before the message that a request finds, or else the source's end.
func (ss Sources) placeBefore(ctx context.Context, s Source, req getRequest) (Place, error) {
	place := s.End
	first, err := ss.bus.get(ctx, place.Stream, req)
	if err == nil {
		place.Seq, place.Time = first.Seq-1, first.Time.Add(-time.Nanosecond)
	} else if !errors.Is(err, ErrNotFound) {
		return Place{}, err
	}
	return place, nil
}

// Unread yields what is stored after a place, as a subscriber to its pattern saw it.
func (ss Sources) Unread(ctx context.Context, after Place) iter.Seq2[Msg, error] {
	return func(yield func(Msg, error) bool) {
		for msg, err := range ss.bus.Walk(ctx, after.Stream, filterOf(after.Pattern), after.Seq) {
			if err == nil {
				msg, err = ss.asPublished(ctx, after.Stream, msg)
			}
			if !yield(msg, err) || err != nil {
				return
			}
		}
	}
}

// asPublished gives an event of a run its public subject, and its data if that was stored apart.
func (ss Sources) asPublished(ctx context.Context, stream string, msg Msg) (Msg, error) {
	if stream != runStream {
		return msg, nil
	}
	if bytes.Contains(msg.Data, []byte(blobRefPrefix)) {
		rec, err := ss.bus.Runs.Decode(ctx, msg)
		if err == nil {
			msg.Data, err = rec.Event.MarshalJSON()
		}
		// Data that was erased will not come back, and must not hold up the events behind it.
		if err != nil && !errors.Is(err, ErrUnreadable) {
			return Msg{}, err
		}
	}
	msg.Subject = publicSubject(msg.Subject)
	return msg, nil
}
