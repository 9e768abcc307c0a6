package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// EventStream holds the watched subjects that no other stream does.
const EventStream = "KEEL_EVENTS"

// idleSubject stays when nothing is watched, because a stream must have a subject.
const idleSubject = "keel.events"

// EventSource returns a pattern's source in [EventStream], which takes the pattern
// in once a reader is attached.
func (b *Bus) EventSource(ctx context.Context, pattern string, replicas int) (Source, error) {
	stream, err := b.js.Stream(ctx, EventStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		stream, err = b.js.CreateStream(ctx, jetstream.StreamConfig{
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
			stream, err = b.js.Stream(ctx, EventStream)
		}
	}
	if err != nil {
		return Source{}, fmt.Errorf("create the stream %s: %w", EventStream, err)
	}
	// Checked first, so that a pattern which cannot be taken in does not block the others.
	for _, subject := range disjoint(append(stream.CachedInfo().Config.Subjects, pattern)) {
		if !Within(pattern, subject) {
			continue
		}
		others, err := b.overlapping(ctx, subject)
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

// capture makes the subjects of [EventStream] those that its consumers read. An
// update has no guard, so it looks again after each: rivals end up agreeing.
func (b *Bus) capture(ctx context.Context) (jetstream.Stream, []*jetstream.ConsumerInfo, error) {
	for {
		stream, err := b.js.Stream(ctx, EventStream)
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
		if wanted = disjoint(wanted); slices.Equal(config.Subjects, wanted) {
			return stream, consumers, nil
		}
		config.Subjects = wanted
		if err := b.updateStream(ctx, config); err != nil {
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
func (b *Bus) TrimEvents(ctx context.Context, before time.Time, spared Spared) error {
	stream, consumers, err := b.capture(ctx)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	old, err := b.Seek(ctx, newSource(info, ">"), before)
	if err != nil {
		return err
	}
	beforeSpared, err := b.Seek(ctx, newSource(info, ">"), spared.Since)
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
