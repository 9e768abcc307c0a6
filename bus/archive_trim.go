package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// sealedStreams are the streams whose old messages move to the archive.
var sealedStreams = []string{RunStream, sessionStream}

// trim removes from the streams what a checkpoint from before a time has sealed.
//
// It only ever purges up to a sequence. A purge by subject has each consumer count its
// backlog again while writes wait, and leaves tombstones behind.
func (s *Sealer) trim(ctx context.Context, done checkpoint, settled time.Time) error {
	newest := s.settled
	if n := len(s.settling); n > 0 {
		newest = s.settling[n-1]
	}
	if slices.ContainsFunc(sealedStreams, func(stream string) bool { return done.Streams[stream].UpTo < newest.Streams[stream].UpTo }) {
		s.settled, s.settling, newest = checkpoint{}, nil, checkpoint{} // The store was restored or repaired, and they no longer hold.
	}
	if done.revision != newest.revision {
		done.Streams = maps.Clone(done.Streams)
		s.settling = append(s.settling, done)
	}
	for len(s.settling) > 0 && !s.settling[0].stored.After(settled) {
		s.settled, s.settling = s.settling[0], s.settling[1:]
	}
	for _, stream := range sealedStreams {
		if err := s.archive.trimStream(ctx, stream, s.settled.Streams[stream].UpTo); err != nil {
			return fmt.Errorf("trim the stream %s: %w", stream, err)
		}
	}
	return nil
}

// trimStream removes the messages up to a sequence that no consumer still needs.
func (a *Archive) trimStream(ctx context.Context, stream string, upTo uint64) error {
	if upTo == 0 {
		return nil
	}
	info, err := a.streams.Info(ctx, stream)
	if err != nil {
		return err
	}
	if info.State.LastSeq < upTo {
		return errors.New("it has lost messages that the archive has; start a runtime again, which numbers it past them")
	}
	if info.State.FirstSeq > upTo {
		return nil
	}
	holders, err := a.holders(ctx, stream, upTo)
	if err != nil {
		return err
	}
	for _, c := range holders {
		upTo = min(upTo, Watermark(c))
	}
	if info.State.FirstSeq > upTo {
		return nil
	}
	if err := a.streams.Purge(ctx, stream, "", upTo+1); err != nil {
		return err
	}
	a.streams.embedded.Sealed().SetTrimmed(stream, upTo)
	return nil
}

// holders returns a stream's consumers that may have yet to acknowledge a message up to a sequence.
func (a *Archive) holders(ctx context.Context, stream string, upTo uint64) (holders []*jetstream.ConsumerInfo, _ error) {
	consumers, err := a.streams.Consumers(ctx, stream)
	if err != nil {
		return nil, err
	}
	for _, c := range consumers {
		holds, err := a.holds(ctx, c, upTo)
		if err != nil {
			return nil, err
		}
		if holds {
			holders = append(holders, c)
		}
	}
	return holders, nil
}

// holds reports whether a consumer may have yet to acknowledge a message up to a sequence.
func (a *Archive) holds(ctx context.Context, c *jetstream.ConsumerInfo, upTo uint64) (bool, error) {
	switch {
	case Watermark(c) >= upTo:
		return false, nil
	case c.NumPending > 0 || c.NumAckPending > 0:
		return true, nil
	case c.Cluster == nil:
		return false, nil
	}
	// It counts what its own server's replica has, and that may be far behind. So ask the stream's leader.
	filters := c.Config.FilterSubjects
	if len(filters) == 0 {
		filters = []string{cmp.Or(c.Config.FilterSubject, ">")}
	}
	for _, filter := range filters {
		next, err := a.streams.Next(ctx, c.Stream, filter, Watermark(c)+1)
		if err == nil && next.Seq <= upTo {
			return true, nil
		}
		if ignoreNotFound(err) != nil {
			return false, err
		}
	}
	return false, nil
}

// Holders returns the consumers of [RunStream] that keep it from being trimmed, since they have
// yet to acknowledge an event that has been sealed.
func (a *Archive) Holders(ctx context.Context) ([]*jetstream.ConsumerInfo, error) {
	done, err := a.checkpoint(ctx)
	if err != nil {
		return nil, err
	}
	return a.holders(ctx, RunStream, done.Streams[RunStream].UpTo)
}
