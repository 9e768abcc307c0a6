package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// EventStream holds the watched subjects that no other stream does.
const EventStream = "KEEL_EVENTS"

// idleSubject stays when nothing is watched, because a stream must have a subject.
const idleSubject = "keel.events"

// eventStream returns [EventStream], and creates it if it is missing.
func (ss Sources) eventStream(ctx context.Context, replicas int) (jetstream.Stream, error) {
	stream, err := ss.bus.js.Stream(ctx, EventStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		defer ss.bus.Store.LiftLimit()()
		stream, err = ss.bus.js.CreateStream(ctx, jetstream.StreamConfig{
			Name:        EventStream,
			Description: "Events for triggers and waiting runs, on subjects that no other stream holds",
			Subjects:    []string{idleSubject},
			NoAck:       true, // An ack would reach a requester before its service's reply.
			// Without an ack, nobody would learn that two subjects happened to share a message id.
			Duplicates: 100 * time.Millisecond,
			Discard:    jetstream.DiscardNew,
			Replicas:   replicas,
		})
		if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			stream, err = ss.bus.js.Stream(ctx, EventStream)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("create the stream %s: %w", EventStream, err)
	}
	return stream, nil
}

// EventSource returns a pattern's source in [EventStream], which takes the pattern
// in once a reader is attached.
func (ss Sources) EventSource(ctx context.Context, pattern string, replicas int) (Source, error) {
	stream, err := ss.eventStream(ctx, replicas)
	if err != nil {
		return Source{}, err
	}
	// Checked first, so that a pattern which cannot be taken in does not block the others.
	for _, subject := range disjoint(append(stream.CachedInfo().Config.Subjects, pattern)) {
		if !Within(pattern, subject) {
			continue
		}
		others, err := ss.overlapping(ctx, subject)
		if err != nil {
			return Source{}, err
		}
		for _, other := range others {
			if other.Config.Name != EventStream {
				return Source{}, fmt.Errorf("%s and a watched pattern that it overlaps can be stored only as %s, which partly overlaps the stream %s",
					pattern, subject, other.Config.Name)
			}
		}
	}
	return newSource(stream.CachedInfo(), pattern), nil
}

// CaptureAhead has [EventStream] take a pattern in at once, since attaching a reader takes
// several flushes. It does nothing if a stream holds any of the pattern.
// If no reader follows, [Sources.TrimEvents] lets the pattern go.
func (ss Sources) CaptureAhead(ctx context.Context, pattern string, replicas int) error {
	if err := CheckPattern(pattern); err != nil || strings.HasPrefix(pattern, publicPrefix) {
		return err
	}
	if holders, err := ss.overlapping(ctx, pattern); err != nil || len(holders) > 0 {
		return err
	}
	stream, err := ss.eventStream(ctx, replicas)
	if err != nil {
		return err
	}
	config := stream.CachedInfo().Config
	config.Subjects = disjoint(append(config.Subjects, pattern))
	return ss.bus.Store.updateStream(ctx, config)
}

// capture has [EventStream] hold the subjects that its consumers read, and with only, no
// others. An update has no guard, so it looks again after each: rivals end up agreeing.
func (ss Sources) capture(ctx context.Context, only bool) (jetstream.Stream, []*jetstream.ConsumerInfo, error) {
	for {
		stream, err := ss.bus.js.Stream(ctx, EventStream)
		if err != nil {
			return nil, nil, err
		}
		consumers, err := consumersOf(ctx, stream)
		if err != nil {
			return nil, nil, err
		}
		wanted := []string{idleSubject}
		for _, c := range consumers {
			if c.Config.Metadata[readerMark] != "" {
				wanted = append(wanted, c.Config.FilterSubject)
			}
		}
		config := stream.CachedInfo().Config
		if !only {
			wanted = append(wanted, config.Subjects...) // Some may be captured ahead of their readers.
		}
		if wanted = disjoint(wanted); slices.Equal(config.Subjects, wanted) {
			return stream, consumers, nil
		}
		config.Subjects = wanted
		if err := ss.bus.Store.updateStream(ctx, config); err != nil {
			return nil, nil, fmt.Errorf("set the subjects of %s: %w", EventStream, err)
		}
	}
}

// consumersOf returns all or fails, where ListConsumers leaves out one that is between leaders.
func consumersOf(ctx context.Context, stream jetstream.Stream) ([]*jetstream.ConsumerInfo, error) {
	var consumers []*jetstream.ConsumerInfo
	lister := stream.ListConsumers(ctx)
	for info := range lister.Info() {
		consumers = append(consumers, info)
	}
	var failed error
	names := stream.ConsumerNames(ctx)
	for name := range names.Name() {
		if slices.ContainsFunc(consumers, func(c *jetstream.ConsumerInfo) bool { return c.Name == name }) {
			continue
		}
		if c, err := stream.Consumer(ctx, name); err == nil {
			consumers = append(consumers, c.CachedInfo())
		} else if !errors.Is(err, jetstream.ErrConsumerNotFound) {
			failed = err
		}
	}
	return consumers, errors.Join(lister.Err(), names.Err(), failed)
}

// Spared is the events on some patterns since a time.
type Spared struct {
	Patterns []string
	Since    time.Time
}

// TrimEvents frees the subjects of [EventStream] that nobody watches, and removes the
// events from before a time that every consumer is done with, except those that are spared.
func (ss Sources) TrimEvents(ctx context.Context, before time.Time, spared Spared) error {
	stream, consumers, err := ss.capture(ctx, true)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	old, err := ss.Seek(ctx, newSource(info, ">"), before)
	if err != nil {
		return err
	}
	beforeSpared, err := ss.Seek(ctx, newSource(info, ">"), spared.Since)
	if err != nil {
		return err
	}
	// Subject by subject, so that a paused trigger holds back only its own.
	for _, subject := range append([]string{">"}, info.Config.Subjects...) {
		done := old.Seq
		if slices.ContainsFunc(spared.Patterns, func(pattern string) bool { return Overlap(pattern, subject) }) {
			done = min(done, beforeSpared.Seq)
		}
		for _, c := range consumers {
			if filter := c.Config.FilterSubject; lag(c) > 0 && (filter == "" || Overlap(filter, subject)) {
				done = min(done, c.AckFloor.Stream)
			}
		}
		if done < max(info.State.FirstSeq, 1) {
			continue
		}
		if err := stream.Purge(ctx, jetstream.WithPurgeSubject(subject), jetstream.WithPurgeSequence(done+1)); err != nil {
			return fmt.Errorf("trim %s: %w", EventStream, err)
		}
	}
	return nil
}
