package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// sealedStreams are the streams whose old messages move to the archive.
var sealedStreams = []string{RunStream, sessionStream}

// trim removes from the streams what a checkpoint from before a time has sealed.
//
// It only ever purges up to a sequence. A purge for each run would have each consumer count its
// backlog again while writes wait, and leave tombstones behind.
func (s *Sealer) trim(ctx context.Context, done checkpoint, settled time.Time, policy SealPolicy) error {
	newest := s.settled
	if n := len(s.settling); n > 0 {
		newest = s.settling[n-1]
	}
	if slices.ContainsFunc(sealedStreams, func(stream string) bool { return done.Streams[stream].UpTo < newest.Streams[stream].UpTo }) {
		s.settled, s.settling, newest = checkpoint{}, nil, checkpoint{} // The store was restored or repaired, and they no longer hold.
	}
	if done.revision != newest.revision {
		done.Streams, done.OpenCalls = maps.Clone(done.Streams), maps.Clone(done.OpenCalls)
		s.settling = append(s.settling, done)
	}
	for len(s.settling) > 0 && !s.settling[0].stored.After(settled) {
		s.settled, s.settling = s.settling[0], s.settling[1:]
	}
	for _, stream := range sealedStreams {
		if err := s.trimStream(ctx, stream, policy); err != nil {
			return fmt.Errorf("trim the stream %s: %w", stream, err)
		}
	}
	return nil
}

// trimStream removes the messages up to the settled checkpoint that no consumer still needs.
func (s *Sealer) trimStream(ctx context.Context, stream string, policy SealPolicy) error {
	a, upTo := s.archive, s.settled.Streams[stream].UpTo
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
	consumers, err := a.streams.Consumers(ctx, stream)
	if err != nil {
		return err
	}
	if stream == RunStream {
		created, err := s.createMissingQueues(ctx, consumers, info.State.FirstSeq, policy)
		if created || err != nil { // The next pass finds them among the consumers.
			return err
		}
	}
	holders, err := a.holders(ctx, consumers, upTo)
	if err != nil {
		return err
	}
	for _, c := range holders {
		upTo = min(upTo, Watermark(c))
	}
	if info.State.FirstSeq > upTo {
		return nil
	}
	if err := a.streams.trim(ctx, stream, upTo+1); err != nil {
		return err
	}
	a.streams.embedded.Sealed().SetTrimmed(stream, upTo)
	return nil
}

// holders returns those of a stream's consumers that may have yet to acknowledge a message up to a sequence.
func (a *Archive) holders(ctx context.Context, consumers []*jetstream.ConsumerInfo, upTo uint64) (holders []*jetstream.ConsumerInfo, _ error) {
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
	tool, isToolQueue := ToolOfQueue(c.Name)
	switch pending := c.NumPending > 0 || c.NumAckPending > 0; {
	case Watermark(c) >= upTo:
		return false, nil
	case pending && isToolQueue && c.NumWaiting == 0: // No worker may ever come for the calls of runs that were cancelled.
		return a.runs.hasOpenCall(ctx, tool, Watermark(c), upTo)
	case pending:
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
// yet to acknowledge an event that has been sealed. It leaves out those of scans, which soon end.
func (a *Archive) Holders(ctx context.Context) ([]*jetstream.ConsumerInfo, error) {
	done, err := a.checkpoint(ctx)
	if err != nil {
		return nil, err
	}
	consumers, err := a.streams.Consumers(ctx, RunStream)
	if err != nil {
		return nil, err
	}
	consumers = slices.DeleteFunc(consumers, func(c *jetstream.ConsumerInfo) bool { return strings.HasPrefix(c.Name, scanConsumerPrefix) })
	return a.holders(ctx, consumers, done.Streams[RunStream].UpTo)
}
