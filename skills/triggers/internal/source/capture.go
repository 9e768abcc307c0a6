package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
)

// NATS drops an event on a subject that no stream holds. So Keel captures such subjects in
// [bus.EventStream], whose subjects follow the filters of its consumers.

// idleSubject stays when nothing is watched, because a stream must have a subject.
const idleSubject = "keel.events"

// InEventStream returns a pattern's source in [bus.EventStream], which begins to capture the
// pattern once a reader is attached. replicas applies if that stream must be created.
func InEventStream(ctx context.Context, b *bus.Bus, pattern string, replicas int) (Source, error) {
	stream, err := eventStream(ctx, b, replicas)
	if err != nil {
		return Source{}, err
	}
	// Checked first, so that a pattern which cannot be taken in does not block the others.
	for _, subject := range disjoint(append(stream.CachedInfo().Config.Subjects, pattern)) {
		if !naming.Within(pattern, subject) {
			continue
		}
		others, err := b.Streams.Overlapping(ctx, subject)
		if err != nil {
			return Source{}, err
		}
		for _, other := range others {
			if other.Config.Name != bus.EventStream {
				return Source{}, fmt.Errorf("%s and a watched pattern that it overlaps can be stored only as %s, which partly overlaps the stream %s",
					pattern, subject, other.Config.Name)
			}
		}
	}
	return newSource(b, stream.CachedInfo(), pattern), nil
}

// CaptureAhead has [bus.EventStream] capture a pattern at once, since attaching a reader takes
// several flushes. It does nothing if a stream holds any of the pattern. If no reader follows,
// [Trim] gives the pattern up.
func CaptureAhead(ctx context.Context, b *bus.Bus, pattern string, replicas int) error {
	if err := bus.CheckPattern(pattern); err != nil {
		return err
	}
	if strings.HasPrefix(pattern, "keel.run.") {
		return nil // The log of runs holds it.
	}
	holders, err := b.Streams.Overlapping(ctx, pattern)
	if err != nil || len(holders) > 0 {
		return err
	}
	if _, err := eventStream(ctx, b, replicas); err != nil {
		return err
	}
	return b.Store.UpdateStream(ctx, bus.EventStream, func(config *jetstream.StreamConfig) (bool, error) {
		return setSubjects(config, append(config.Subjects, pattern)), nil
	})
}

// Keep is the events on some patterns since a time.
type Keep struct {
	Patterns []string
	Since    time.Time
}

// Trim gives up the subjects of [bus.EventStream] that nobody watches. It then removes the events
// from before a time that every consumer has acknowledged, except those in keep.
func Trim(ctx context.Context, b *bus.Bus, before time.Time, keep Keep) error {
	err := capture(ctx, b, true)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	info, err := b.Streams.Info(ctx, bus.EventStream)
	if err != nil {
		return err
	}
	consumers, err := b.Streams.Consumers(ctx, bus.EventStream)
	if err != nil {
		return err
	}
	all := newSource(b, info, ">")
	old, err := all.Seek(ctx, before)
	if err != nil {
		return err
	}
	beforeKept, err := all.Seek(ctx, keep.Since)
	if err != nil {
		return err
	}
	// Subject by subject, so that a paused trigger holds back only its own.
	for _, subject := range append([]string{">"}, info.Config.Subjects...) {
		done := old.Seq
		if slices.ContainsFunc(keep.Patterns, func(pattern string) bool { return naming.Overlap(pattern, subject) }) {
			done = min(done, beforeKept.Seq)
		}
		for _, c := range consumers {
			behind := c.NumPending > 0 || c.NumAckPending > 0
			if filter := c.Config.FilterSubject; behind && (filter == "" || naming.Overlap(filter, subject)) {
				done = min(done, c.AckFloor.Stream)
			}
		}
		if done < max(info.State.FirstSeq, 1) {
			continue
		}
		if err := b.Streams.Purge(ctx, bus.EventStream, subject, done+1); err != nil {
			return fmt.Errorf("trim %s: %w", bus.EventStream, err)
		}
	}
	return nil
}

// eventStream returns [bus.EventStream], and creates it if it is missing.
func eventStream(ctx context.Context, b *bus.Bus, replicas int) (jetstream.Stream, error) {
	stream, err := b.JetStream().Stream(ctx, bus.EventStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		defer b.Store.LiftLimit()()
		stream, err = b.JetStream().CreateStream(ctx, jetstream.StreamConfig{
			Name:        bus.EventStream,
			Description: "Events for triggers and waiting runs, on subjects that no other stream holds",
			Subjects:    []string{idleSubject},
			NoAck:       true, // An ack would reach a requester before its service's reply.
			// Without an ack, nobody would learn that two subjects happened to share a message id.
			Duplicates: 100 * time.Millisecond,
			Discard:    jetstream.DiscardNew,
			Replicas:   replicas,
		})
		if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			stream, err = b.JetStream().Stream(ctx, bus.EventStream)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("create the stream %s: %w", bus.EventStream, err)
	}
	return stream, nil
}

// capture has [bus.EventStream] hold the subjects that its consumers read, and with only, no others.
// It checks again after each update, since one that outlasted its lease may have undone another.
func capture(ctx context.Context, b *bus.Bus, only bool) error {
	for changed := true; changed; {
		err := b.Store.UpdateStream(ctx, bus.EventStream, func(config *jetstream.StreamConfig) (bool, error) {
			wanted, err := watchedSubjects(ctx, b)
			if err != nil {
				return false, err
			}
			if !only {
				wanted = append(wanted, config.Subjects...) // Some may be captured ahead of their readers.
			}
			changed = setSubjects(config, wanted)
			return changed, nil
		})
		if err != nil {
			return fmt.Errorf("set the subjects of %s: %w", bus.EventStream, err)
		}
	}
	return nil
}

// watchedSubjects returns the filters of the readers of [bus.EventStream], and [idleSubject].
func watchedSubjects(ctx context.Context, b *bus.Bus) ([]string, error) {
	consumers, err := b.Streams.Consumers(ctx, bus.EventStream)
	if err != nil {
		return nil, err
	}
	subjects := []string{idleSubject}
	for _, c := range consumers {
		if c.Config.Metadata[readerMark] != "" {
			subjects = append(subjects, c.Config.FilterSubject)
		}
	}
	return subjects, nil
}

// setSubjects has a stream hold some patterns, and reports whether its subjects were others before.
func setSubjects(config *jetstream.StreamConfig, patterns []string) (changed bool) {
	before := config.Subjects
	config.Subjects = disjoint(patterns)
	return !slices.Equal(before, config.Subjects)
}

// disjoint returns patterns that match all that the given ones do, and that do not
// overlap, as a stream's subjects may not.
func disjoint(patterns []string) []string {
	var apart []string
	for _, pattern := range slices.Sorted(slices.Values(patterns)) {
		overlaps := func(other string) bool { return naming.Overlap(pattern, other) }
		for i := slices.IndexFunc(apart, overlaps); i >= 0; i = slices.IndexFunc(apart, overlaps) {
			pattern = widen(pattern, apart[i])
			apart = slices.Delete(apart, i, i+1)
		}
		apart = append(apart, pattern)
	}
	slices.Sort(apart)
	return apart
}

// widen returns the narrowest pattern that holds two which overlap.
func widen(a, b string) string {
	as, bs := strings.Split(a, "."), strings.Split(b, ".")
	for i := range as {
		if as[i] == ">" || bs[i] == ">" {
			return strings.Join(append(as[:i], ">"), ".")
		}
		if as[i] != bs[i] {
			as[i] = "*"
		}
	}
	return strings.Join(as, ".")
}
