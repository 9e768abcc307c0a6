package bus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

// Unended returns the runs whose log has begun and not ended, whatever their sessions
// say. It asks for the subjects of every run, which holds up writes, so it is only for
// upkeep that a person asks for.
func (r Runs) Unended(ctx context.Context) ([]string, error) {
	stream, err := r.bus.js.Stream(ctx, runStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, ErrNoStreams
	}
	runs := map[string]bool{}
	for _, kind := range []events.Type{events.TypeRunStarted, events.TypeRunEnded} {
		var info *jetstream.StreamInfo
		if err == nil {
			listing, cancel := context.WithTimeout(ctx, blobTimeout)
			info, err = stream.Info(listing, jetstream.WithSubjectFilter(logPrefix+"*.*.*."+string(kind)))
			cancel()
		}
		if err != nil {
			return nil, fmt.Errorf("list the runs: %w", err)
		}
		for subject := range info.State.Subjects {
			if runs[runOf(subject)] = true; kind == events.TypeRunEnded {
				delete(runs, runOf(subject))
			}
		}
	}
	return slices.Sorted(maps.Keys(runs)), nil
}

// recentEvents is how far back [Runs.Recent] looks.
const recentEvents = 1000

// Recent returns the runs that have one of the log's latest events, and have not ended.
func (r Runs) Recent(ctx context.Context) (runs []string, _ error) {
	met, read := map[string]bool{}, 0
	for msg, err := range r.bus.WalkBack(ctx, runStream, ">") {
		if read++; err != nil || read > recentEvents {
			return runs, err
		}
		run := runOf(msg.Subject)
		if !met[run] && !strings.HasSuffix(msg.Subject, "."+string(events.TypeRunEnded)) {
			runs = append(runs, run)
		}
		met[run] = true
	}
	return runs, nil
}

// Done returns the sequence up to which a queue has no more to deliver, or 0 if there is no such queue.
func (qs Queues) Done(ctx context.Context, q Queue) (uint64, error) {
	consumer, err := qs.bus.js.Consumer(ctx, q.stream, q.name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	return Floor(consumer.CachedInfo()), nil
}

// Floor returns the sequence up to which a consumer has no more to deliver.
func Floor(c *jetstream.ConsumerInfo) uint64 {
	if c.NumAckPending == 0 {
		return c.Delivered.Stream
	}
	return c.AckFloor.Stream
}

// Consumers returns all of a stream's.
func (qs Queues) Consumers(ctx context.Context, name string) ([]*jetstream.ConsumerInfo, error) {
	stream, err := qs.bus.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	return consumersOf(ctx, stream)
}

// Info returns the settings and the state of the stream that holds the runs.
func (r Runs) Info(ctx context.Context) (*jetstream.StreamInfo, error) {
	stream, err := r.bus.js.Stream(ctx, runStream)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}
