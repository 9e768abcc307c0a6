package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
	"github.com/keel-agents/keel/internal/iterate"
	"github.com/keel-agents/keel/internal/naming"
)

// Streams reads and writes any stream by name, with two guarantees that nats.go does not
// give. A read goes to the stream's leader, so it sees every write that was acknowledged.
// And a guarded write, in append.go, returns [ErrConflict] only if it lost to another.
//
// A read of a stream that does not exist returns [ErrNoStreams]. No read leaves a consumer behind.
type Streams struct {
	nc *nats.Conn
	js jetstream.JetStream
	// embedded is nil unless the server runs in this process, where it has no replicas.
	embedded *inproc.Link
}

// Msg is a message as a stream holds it.
type Msg struct {
	Subject string
	Seq     uint64
	Time    time.Time
	Header  nats.Header
	Data    []byte
	// Sealed says that it was read from the [Archive], which keeps no headers.
	Sealed bool
}

// Last returns the newest message that matches filter, or [ErrNotFound].
func (s *Streams) Last(ctx context.Context, stream, filter string) (Msg, error) {
	return s.get(ctx, stream, getRequest{Last: filter})
}

// At returns the message at a sequence, or [ErrNotFound].
func (s *Streams) At(ctx context.Context, stream string, seq uint64) (Msg, error) {
	return s.get(ctx, stream, getRequest{Seq: seq})
}

// Next returns the first message at or after the sequence from that matches filter, or [ErrNotFound].
func (s *Streams) Next(ctx context.Context, stream, filter string, from uint64) (Msg, error) {
	return s.get(ctx, stream, getRequest{Seq: from, Next: filter})
}

// NextSince returns the first message stored at or after a time that matches filter, or [ErrNotFound].
func (s *Streams) NextSince(ctx context.Context, stream, filter string, since time.Time) (Msg, error) {
	if epoch := time.Unix(0, 0); since.Before(epoch) {
		since = epoch // The server counts nanoseconds in 64 bits, and an earlier time may overflow.
	}
	return s.get(ctx, stream, getRequest{Since: since, Next: filter})
}

// Walk yields the messages that match filter, from after a sequence up to the last that was
// stored when it began.
func (s *Streams) Walk(ctx context.Context, stream, filter string, after uint64) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		// The end comes first, because a read past the last match of a wildcard scans the rest of the stream.
		last, err := s.end(ctx, stream, filter)
		if err != nil {
			return ignoreNotFound(err)
		}
		for seq := after; seq < last.Seq; {
			msg := last
			if seq+1 < last.Seq || last.Subject == "" {
				msg, err = s.Next(ctx, stream, filter, seq+1)
				if err != nil {
					return ignoreNotFound(err)
				}
			}
			if err := emit(msg); err != nil {
				return err
			}
			seq = msg.Seq
		}
		return nil
	})
}

// WalkBack yields the messages that match filter, newest first. It begins at about the time
// from, or at the stream's end if that is zero.
func (s *Streams) WalkBack(ctx context.Context, stream, filter string, from time.Time) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		last, err := Msg{}, ErrNotFound
		if !from.IsZero() {
			last, err = s.get(ctx, stream, getRequest{Since: from})
		}
		if errors.Is(err, ErrNotFound) {
			last, err = s.end(ctx, stream, ">")
		}
		if err != nil {
			return ignoreNotFound(err)
		}
		// A stream reads only forwards, so this reads ranges that lie ever further back.
		for end, length := last.Seq, uint64(64); end > 0; {
			start := end - min(end, length)
			msgs, err := s.Between(ctx, stream, filter, start, end)
			if err != nil {
				return err
			}
			for _, msg := range slices.Backward(msgs) {
				if err := emit(msg); err != nil {
					return err
				}
			}
			end = start
			if len(msgs) < 16 {
				length *= 2
			}
		}
		return nil
	})
}

// Between returns the messages with sequences in (start, end] that match filter, oldest first.
func (s *Streams) Between(ctx context.Context, stream, filter string, start, end uint64) ([]Msg, error) {
	var msgs []Msg
	for {
		msg, err := s.Next(ctx, stream, filter, start+1)
		if errors.Is(err, ErrNotFound) || msg.Seq > end {
			return msgs, nil
		}
		if err != nil {
			return nil, err
		}
		msgs, start = append(msgs, msg), msg.Seq
	}
}

// AwaitLeader returns once a stream's leader has stored the message at seq. A consumer on
// another replica can deliver a message sooner, and a read would then not find it.
// It returns [ErrBehind] after about 2 seconds, or if ctx ends during a pause.
func (s *Streams) AwaitLeader(ctx context.Context, name string, seq uint64) error {
	for pause := time.Millisecond; ; pause *= 2 {
		_, err := s.get(ctx, name, getRequest{Seq: seq})
		if !errors.Is(err, ErrNotFound) {
			return err
		}
		info, err := s.Info(ctx, name)
		if err != nil || info.State.LastSeq >= seq {
			return err // It is there now, or has been deleted.
		}
		if pause > time.Second {
			return ErrBehind
		}
		if err := Pause(ctx, pause); err != nil {
			return ErrBehind
		}
	}
}

// Info returns a stream's settings and state, or [jetstream.ErrStreamNotFound].
func (s *Streams) Info(ctx context.Context, name string) (*jetstream.StreamInfo, error) {
	stream, err := s.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

// Spare returns how many more bytes the embedded server's disk has for its streams. For any
// other server it is the largest number.
func (s *Streams) Spare() int64 {
	if s.embedded == nil {
		return math.MaxInt64
	}
	return s.embedded.Disk.Spare()
}

// Names returns the names of Keel's streams, those of its buckets included, sorted.
func (s *Streams) Names(ctx context.Context) ([]string, error) {
	var names []string
	lister := s.js.StreamNames(ctx)
	for name := range lister.Name() {
		if IsKeelStream(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names, lister.Err()
}

// IsKeelStream reports whether a stream's name is one that Keel keeps for itself.
func IsKeelStream(stream string) bool {
	return strings.HasPrefix(strings.TrimPrefix(strings.TrimPrefix(stream, "KV_"), "OBJ_"), "KEEL_")
}

// Captures reports whether some stream stores what is published on subject.
func (s *Streams) Captures(ctx context.Context, subject string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := s.js.StreamNameBySubject(ctx, subject)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Overlapping returns the streams that store any of a pattern's subjects.
func (s *Streams) Overlapping(ctx context.Context, pattern string) ([]*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Not ListStreams, which leaves out a stream that is between leaders.
	lister := s.js.StreamNames(ctx, jetstream.WithStreamListSubject(pattern))
	var names []string
	for name := range lister.Name() {
		names = append(names, name)
	}
	if err := lister.Err(); err != nil {
		return nil, fmt.Errorf("find the stream of %s: %w", pattern, err)
	}
	var streams []*jetstream.StreamInfo
	for _, name := range names {
		info, err := s.Info(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("look at the stream %s: %w", name, err)
		}
		if slices.ContainsFunc(info.Config.Subjects, func(subject string) bool { return naming.Overlap(subject, pattern) }) {
			streams = append(streams, info)
		}
	}
	return streams, nil
}

// Consumers returns all of a stream's consumers, or an error. ListConsumers alone silently
// leaves out one that is between leaders.
func (s *Streams) Consumers(ctx context.Context, name string) ([]*jetstream.ConsumerInfo, error) {
	stream, err := s.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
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

// Lag returns how many messages a stream's consumer has yet to acknowledge.
func (s *Streams) Lag(ctx context.Context, stream, consumer string) (uint64, error) {
	c, err := s.js.Consumer(ctx, stream, consumer)
	if err != nil {
		return 0, fmt.Errorf("look at the stream %s: %w", stream, err)
	}
	return c.CachedInfo().NumPending + uint64(max(c.CachedInfo().NumAckPending, 0)), nil
}

// end is [Streams.Last], except that for a whole stream whose last message was deleted, it
// returns a message with only that sequence.
func (s *Streams) end(ctx context.Context, name, filter string) (Msg, error) {
	last, err := s.Last(ctx, name, filter)
	if filter != ">" || !errors.Is(err, ErrNotFound) {
		return last, err
	}
	info, err := s.Info(ctx, name)
	if err != nil {
		return Msg{}, fmt.Errorf("read %s: %w", name, err)
	}
	return Msg{Seq: info.State.LastSeq}, nil
}

// has reports whether any message matches filter.
func (s *Streams) has(ctx context.Context, stream, filter string) (bool, error) {
	_, err := s.Last(ctx, stream, filter)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

type getRequest struct {
	Seq  uint64 `json:"seq,omitempty"`
	Last string `json:"last_by_subj,omitempty"`
	Next string `json:"next_by_subj,omitempty"`
	// Since is used in place of Seq.
	Since time.Time `json:"start_time,omitzero"`
	// Batch and MaxBytes ask a direct get for several messages.
	Batch    int `json:"batch,omitempty"`
	MaxBytes int `json:"max_bytes,omitempty"`
}

// get is [Streams.askLeader], and asks again if a restart of the embedded server has lost the answer.
func (s *Streams) get(ctx context.Context, stream string, req getRequest) (Msg, error) {
	for {
		attempt, done := s.embedded.WhileConnected(ctx)
		msg, err := s.askLeader(attempt, stream, req)
		done()
		if err == nil || !errors.Is(context.Cause(attempt), inproc.ErrDisconnected) {
			return msg, err
		}
	}
}

// askLeader reads one message. nats.go asks any replica where the stream allows
// it, and a replica can be behind a write that was already acknowledged.
func (s *Streams) askLeader(ctx context.Context, stream string, req getRequest) (Msg, error) {
	body, err := json.Marshal(req)
	if err != nil {
		return Msg{}, err
	}
	request := s.nc.RequestWithContext
	if isPrivate(stream) {
		request = s.requestPrivately
	} else if s.embedded != nil {
		msg, answered, err := s.getDirect(ctx, stream, body)
		if answered {
			return msg, err
		}
	}
	resp, err := callAPI(ctx, request, "STREAM.MSG.GET."+stream, body)
	switch code := errorCode(err); {
	case code == jetstream.JSErrCodeMessageNotFound:
		return Msg{}, ErrNotFound
	case code == jetstream.JSErrCodeStreamNotFound:
		return Msg{}, ErrNoStreams
	case err != nil:
		return Msg{}, fmt.Errorf("read %s: %w", stream, err)
	}
	m := resp.Message
	msg := Msg{Subject: m.Subject, Seq: m.Seq, Time: m.Time, Data: m.Data}
	if len(m.Header) > 0 {
		msg.Header, _ = nats.DecodeHeadersMsg(m.Header) // A publisher's broken header counts as none.
	}
	return msg, nil
}

// getDirect is [Streams.get] at a fraction of the cost, for a server with no replicas that
// could be behind. A stream that does not allow direct gets gives no answer.
func (s *Streams) getDirect(ctx context.Context, stream string, request []byte) (msg Msg, answered bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reply, err := s.connFor(stream).RequestWithContext(ctx, jetstream.DefaultAPIPrefix+"DIRECT.GET."+stream, request)
	if err != nil {
		return Msg{}, !errors.Is(err, nats.ErrNoResponders), fmt.Errorf("read %s: %w", stream, err)
	}
	if msg, ok := directMsg(stream, reply); ok {
		return msg, true, nil
	}
	return Msg{}, len(reply.Data) == 0 && reply.Header.Get("Status") == "404", ErrNotFound
}

// apiResponse has the fields that Keel reads of the JetStream API's answers.
type apiResponse struct {
	Error   *jetstream.APIError `json:"error"`
	Message struct {
		Subject string    `json:"subject"`
		Seq     uint64    `json:"seq"`
		Time    time.Time `json:"time"`
		Header  []byte    `json:"hdrs"`
		Data    []byte    `json:"data"`
	} `json:"message"`
	State struct {
		Subjects map[string]uint64 `json:"subjects"`
		// Lost is missing from nats.go's StreamState.
		Lost struct {
			Msgs []uint64 `json:"msgs"`
		} `json:"lost"`
	} `json:"state"`
}

// call makes one request to the JetStream API. A refusal is a [*jetstream.APIError].
func (s *Streams) call(ctx context.Context, endpoint string, body []byte) (apiResponse, error) {
	return callAPI(ctx, s.nc.RequestWithContext, endpoint, body)
}

func callAPI(ctx context.Context, request func(context.Context, string, []byte) (*nats.Msg, error), endpoint string, body []byte) (resp apiResponse, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reply, err := request(ctx, jetstream.DefaultAPIPrefix+endpoint, body)
	if err != nil {
		return resp, err
	}
	if err := json.Unmarshal(reply.Data, &resp); err != nil {
		return resp, err
	}
	if resp.Error != nil {
		return resp, resp.Error
	}
	return resp, nil
}

// publish stores a message with no guard.
func (s *Streams) publish(ctx context.Context, msg *nats.Msg, opts ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return s.js.PublishMsg(ctx, msg, opts...)
}

func ignoreNotFound(err error) error {
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}
