package bus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// holdMark is the metadata of the consumers that [Archive.Hold] makes.
	holdMark = "keel.hold"
	// holdExpiry is how long a hold outlasts a process that was killed.
	holdExpiry = time.Minute
)

// Hold keeps the log and the sessions' bucket from being trimmed, so that a backup can copy the
// archive and then them, and miss nothing between the two. Sealing goes on. release ends the
// hold, and returns an error if it had lapsed meanwhile.
//
// A hold is a consumer on each stream that acknowledges nothing.
func (a *Archive) Hold(ctx context.Context) (release func() error, _ error) {
	var releases []func() error
	release = func() (err error) {
		for _, f := range releases {
			err = errors.Join(err, f())
		}
		return err
	}
	for _, stream := range sealedStreams {
		f, err := a.holdStream(ctx, stream)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			continue
		}
		if err != nil {
			return nil, errors.Join(fmt.Errorf("keep %s from being trimmed: %w", stream, err), release())
		}
		releases = append(releases, f)
	}
	return release, nil
}

func (a *Archive) holdStream(ctx context.Context, stream string) (release func() error, _ error) {
	consumer, err := a.streams.js.CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		Description: "Keeps the stream from being trimmed during a backup", Metadata: map[string]string{holdMark: "true"},
		HeadersOnly: true, MaxAckPending: 1, AckWait: 24 * time.Hour, InactiveThreshold: holdExpiry, MemoryStorage: true,
	})
	if err != nil {
		return nil, err
	}
	pulling, err := consumer.Consume(func(jetstream.Msg) {}) // Its pulls keep it from expiring.
	if err != nil {
		return nil, err
	}
	return func() error {
		pulling.Stop()
		if err := a.streams.js.DeleteConsumer(context.WithoutCancel(ctx), stream, consumer.CachedInfo().Name); err != nil {
			return fmt.Errorf("%s may have been trimmed meanwhile; try again: %w", stream, err)
		}
		return nil
	}, nil
}

// IsHold reports whether a consumer is one of [Archive.Hold].
func IsHold(c *jetstream.ConsumerInfo) bool { return c.Config.Metadata[holdMark] != "" }

// IsHeld reports whether any process has an [Archive.Hold], as a backup does while it copies.
func (a *Archive) IsHeld(ctx context.Context) (held bool, _ error) {
	log, err := a.streams.js.Stream(ctx, RunStream)
	if err != nil {
		return false, err
	}
	consumers := log.ListConsumers(ctx)
	for consumer := range consumers.Info() {
		held = held || IsHold(consumer)
	}
	return held, consumers.Err()
}
