package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// Purge removes the messages that match filter and come before a sequence, or all that match
// if before is 0. The filter ">" trims the whole stream. A missing stream is no error.
func (s *Streams) Purge(ctx context.Context, stream, filter string, before uint64) error {
	if filter == ">" {
		return s.trim(ctx, stream, before)
	}
	return s.purge(ctx, stream, filter, before)
}

// trim works round a fault of nats-server before 2.15.4. If a purge with no filter ends in the
// stream's last block, and all that followed there was deleted, the server goes on counting the
// purged messages. A later such purge then drops live ones. A purge by subject is sound, but reads
// every block, so it is used only for what comes close to the stream's end.
//
// That also keeps the server from purging all of a stream, for which it replaces the stream's
// folder. A crash in the middle would start the sequences again.
func (s *Streams) trim(ctx context.Context, stream string, before uint64) error {
	info, err := s.Info(ctx, stream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("look at the stream %s: %w", stream, err)
	}
	if next := info.State.LastSeq + 1; before == 0 || before > next {
		before = next
	}
	if before <= max(info.State.FirstSeq, 1) {
		return nil
	}
	if bulk := s.leavingPlenty(info.State, before); bulk > info.State.FirstSeq {
		if err := s.purge(ctx, stream, "", bulk); err != nil || bulk == before {
			return err
		}
	}
	return s.trimBySubject(ctx, stream, before)
}

func (s *Streams) trimBySubject(ctx context.Context, stream string, before uint64) error {
	if stream == EventStream { // No other has a subject of one token.
		if err := s.purge(ctx, stream, "*", before); err != nil {
			return err
		}
	}
	if err := s.purge(ctx, stream, "*.>", before); err != nil {
		return err
	}
	info, err := s.Info(ctx, stream)
	if err != nil {
		return fmt.Errorf("look at the stream %s: %w", stream, err)
	}
	if info.State.Msgs > 0 && info.State.FirstSeq < before { // That is a corrupt record, which no filter matches.
		return s.purge(ctx, stream, "", before)
	}
	return nil
}

// leavingPlenty returns the highest sequence up to before from which on a stream is sure to have more
// than fits a block, or than others could delete while one request is on its way. That may be its first.
func (s *Streams) leavingPlenty(state jetstream.StreamState, before uint64) uint64 {
	const messages, bytes = 1000, 16 << 20
	byCount := max(state.Msgs, messages) - messages
	bySize := (max(state.Bytes, bytes) - bytes) / uint64(max(s.nc.MaxPayload(), 1))
	return min(before, state.FirstSeq+max(byCount, bySize))
}

// renumber empties a stream, and has its next message get a sequence that is past its last.
func (s *Streams) renumber(ctx context.Context, stream string, next uint64) error {
	return s.purge(ctx, stream, "", next)
}

func (s *Streams) purge(ctx context.Context, stream, filter string, before uint64) error {
	_, err := s.call(ctx, "STREAM.PURGE."+stream, fmt.Appendf(nil, `{"filter":%q,"seq":%d}`, filter, before))
	if err != nil && errorCode(err) != jetstream.JSErrCodeStreamNotFound {
		return fmt.Errorf("purge %s: %w", stream, err)
	}
	return nil
}

// delete removes the message at a sequence, if it is still there.
func (s *Streams) delete(ctx context.Context, stream string, seq uint64) error {
	_, err := s.call(ctx, "STREAM.MSG.DELETE."+stream, fmt.Appendf(nil, `{"seq":%d,"no_erase":true}`, seq))
	if hasType[*jetstream.APIError](err) {
		// The server has several ways to say that another worker came first, so look.
		_, readErr := s.get(ctx, stream, getRequest{Seq: seq})
		err = cmp.Or(readErr, err)
	}
	return ignoreNotFound(err)
}
