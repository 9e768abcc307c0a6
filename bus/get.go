package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Msg is a message as a stream holds it.
type Msg struct {
	Subject string
	Seq     uint64
	Time    time.Time
	Header  nats.Header
	Data    []byte
}

// Last returns the newest message that matches filter, or [ErrNotFound].
func (b *Bus) Last(ctx context.Context, stream, filter string) (Msg, error) {
	return b.get(ctx, stream, getRequest{Last: filter})
}

// next returns the first message at or after from that matches filter, or [ErrNotFound].
func (b *Bus) next(ctx context.Context, stream, filter string, from uint64) (Msg, error) {
	return b.get(ctx, stream, getRequest{Seq: from, Next: filter})
}

type getRequest struct {
	Seq  uint64 `json:"seq,omitempty"`
	Last string `json:"last_by_subj,omitempty"`
	Next string `json:"next_by_subj,omitempty"`
	// Since stands in for Seq.
	Since time.Time `json:"start_time,omitzero"`
}

type apiResponse struct {
	Error   *jetstream.APIError `json:"error"`
	Message struct {
		Subject string    `json:"subject"`
		Seq     uint64    `json:"seq"`
		Time    time.Time `json:"time"`
		Header  []byte    `json:"hdrs"`
		Data    []byte    `json:"data"`
	} `json:"message"`
}

// get asks the stream's leader. nats.go asks any replica where the stream allows
// it, and a replica can be behind a write that was already acknowledged.
func (b *Bus) get(ctx context.Context, stream string, req getRequest) (Msg, error) {
	body, err := json.Marshal(req)
	if err != nil {
		return Msg{}, err
	}
	if b.local != nil {
		if msg, answered, err := b.getDirect(ctx, stream, body); answered {
			return msg, err
		}
	}
	resp, err := b.call(ctx, "STREAM.MSG.GET."+stream, body)
	if err != nil {
		return Msg{}, fmt.Errorf("read %s: %w", stream, err)
	}
	if resp.Error != nil {
		return Msg{}, readError(stream, resp.Error)
	}
	m := resp.Message
	msg := Msg{Subject: m.Subject, Seq: m.Seq, Time: m.Time, Data: m.Data}
	if len(m.Header) > 0 {
		msg.Header, _ = nats.DecodeHeadersMsg(m.Header) // A publisher's broken header counts as none.
	}
	return msg, nil
}

// call makes one request to the JetStream API.
func (b *Bus) call(ctx context.Context, endpoint string, body []byte) (apiResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var resp apiResponse
	reply, err := b.nc.RequestWithContext(ctx, jetstream.DefaultAPIPrefix+endpoint, body)
	if err == nil {
		err = json.Unmarshal(reply.Data, &resp)
	}
	return resp, err
}

func readError(stream string, err *jetstream.APIError) error {
	switch err.ErrorCode {
	case jetstream.JSErrCodeMessageNotFound:
		return ErrNotFound
	case jetstream.JSErrCodeStreamNotFound:
		return ErrNoStreams
	default:
		return fmt.Errorf("read %s: %w", stream, err)
	}
}

// awaitLeader returns once a stream's leader has reached a sequence that was
// delivered. A consumer on another replica may deliver it sooner.
func (b *Bus) awaitLeader(ctx context.Context, name string, seq uint64) error {
	for pause := time.Millisecond; ; pause *= 2 {
		_, err := b.get(ctx, name, getRequest{Seq: seq})
		if !errors.Is(err, ErrNotFound) {
			return err
		}
		stream, err := b.js.Stream(ctx, name)
		if err != nil || stream.CachedInfo().State.LastSeq >= seq {
			return err // It is there now, or has been deleted.
		}
		if pause > time.Second || Pause(ctx, pause) != nil {
			return ErrBehind
		}
	}
}

// end is [Bus.Last], but for a whole stream whose last message was deleted it has only that one's sequence.
func (b *Bus) end(ctx context.Context, name, filter string) (Msg, error) {
	last, err := b.Last(ctx, name, filter)
	if filter != ">" || !errors.Is(err, ErrNotFound) {
		return last, err
	}
	stream, err := b.js.Stream(ctx, name)
	if err != nil {
		return Msg{}, fmt.Errorf("read %s: %w", name, err)
	}
	return Msg{Seq: stream.CachedInfo().State.LastSeq}, nil
}

// Walk yields the messages that match filter, from after a sequence up to the
// last that was stored when it began. It finds that end first, because a read
// past the last match of a wildcard scans the rest of the stream.
func (b *Bus) Walk(ctx context.Context, stream, filter string, after uint64) iter.Seq2[Msg, error] {
	return func(yield func(Msg, error) bool) {
		last, err := b.end(ctx, stream, filter)
		for msg := (Msg{Seq: after}); err == nil && msg.Seq < last.Seq; {
			if msg.Seq+1 == last.Seq && last.Subject != "" {
				msg = last
			} else if msg, err = b.next(ctx, stream, filter, msg.Seq+1); err != nil {
				break
			}
			if !yield(msg, nil) {
				return
			}
		}
		if err != nil && !errors.Is(err, ErrNotFound) {
			yield(Msg{}, err)
		}
	}
}

// WalkBack yields the messages that match filter, newest first. A stream reads
// only forwards, so it reads stretches that lie ever further back.
func (b *Bus) WalkBack(ctx context.Context, stream, filter string) iter.Seq2[Msg, error] {
	return b.walkBackFrom(ctx, stream, filter, time.Time{})
}

// walkBackFrom begins at a time, unless that is zero.
func (b *Bus) walkBackFrom(ctx context.Context, stream, filter string, from time.Time) iter.Seq2[Msg, error] {
	return func(yield func(Msg, error) bool) {
		last, err := Msg{}, ErrNotFound
		if !from.IsZero() {
			last, err = b.get(ctx, stream, getRequest{Since: from})
		}
		if errors.Is(err, ErrNotFound) {
			last, err = b.end(ctx, stream, ">")
		}
		for end, length := last.Seq, uint64(64); err == nil && end > 0; {
			start := end - min(end, length)
			var stretch []Msg
			stretch, err = b.between(ctx, stream, filter, start, end)
			for _, msg := range slices.Backward(stretch) {
				if !yield(msg, nil) {
					return
				}
			}
			if end = start; len(stretch) < 16 {
				length *= 2
			}
		}
		if err != nil && !errors.Is(err, ErrNotFound) {
			yield(Msg{}, err)
		}
	}
}

// between returns the messages in (start, end] that match filter.
func (b *Bus) between(ctx context.Context, stream, filter string, start, end uint64) ([]Msg, error) {
	var msgs []Msg
	for {
		msg, err := b.next(ctx, stream, filter, start+1)
		if errors.Is(err, ErrNotFound) || msg.Seq > end {
			return msgs, nil
		}
		if err != nil {
			return nil, err
		}
		msgs, start = append(msgs, msg), msg.Seq
	}
}
