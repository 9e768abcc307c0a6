package bus

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
	"github.com/keel-agents/keel/internal/iterate"
)

// A stream takes no write while it answers a batched read, so those are small.
const (
	scanMessages = 256
	scanBytes    = 1 << 20
)

// Scan yields the messages that match filter after a sequence, until there are no more. It reads
// many at a time, so it is much cheaper than [Streams.Walk]. On a cluster it may yield a
// message that was removed a moment ago, since any replica answers.
func (s *Streams) Scan(ctx context.Context, stream, filter string, after uint64) iter.Seq2[Msg, error] {
	return iterate.Over(func(emit func(Msg) error) error {
		emitAll := func(msgs []Msg) error {
			for _, msg := range msgs {
				if err := emit(msg); err != nil {
					return err
				}
				after = msg.Seq
			}
			return nil
		}
		for {
			msgs, err := s.readBatch(ctx, stream, filter, after+1)
			if err != nil {
				return err
			}
			if len(msgs) == 0 { // Only the leader can say that this is the end.
				next, err := s.Next(ctx, stream, filter, after+1)
				if err != nil {
					return ignoreNotFound(err)
				}
				msgs = []Msg{next}
			}
			err = emitAll(msgs)
			if err == nil && len(msgs) == scanMessages && s.embedded != nil {
				err = s.pullBatches(ctx, stream, filter, after+1, emitAll)
			}
			if err != nil {
				return err
			}
		}
	})
}

// readBatch returns consecutive matches from a sequence on, or none if the stream has no direct gets.
func (s *Streams) readBatch(ctx context.Context, stream, filter string, from uint64) ([]Msg, error) {
	request, _ := json.Marshal(getRequest{Seq: from, Next: filter, Batch: scanMessages, MaxBytes: scanBytes})
	previous := uint64(0)
	return s.requestBatch(ctx, "DIRECT.GET."+stream, request, func(reply *nats.Msg) (Msg, bool) {
		takeHeader(reply, "Nats-Num-Pending")
		consecutive := takeHeader(reply, jetstream.LastSequenceHeader) == strconv.FormatUint(previous, 10)
		msg, ok := directMsg(stream, reply)
		previous = msg.Seq
		return msg, ok && consecutive
	})
}

// pullBatches is how a long scan goes on in the embedded server, where a consumer is cheap to make.
// For a direct get the server copies each message's headers six times, which a consumer spares it.
//
// It returns only the errors of emit. At anything else it stops, and the scan goes on without it.
func (s *Streams) pullBatches(ctx context.Context, stream, filter string, from uint64, emit func([]Msg) error) error {
	flushed, err := s.end(ctx, stream, ">") // A consumer would also deliver a batch that is not yet on disk.
	if err != nil || flushed.Seq < from+scanMessages {
		return nil //nolint:nilerr // The scan's next read meets the same error.
	}
	name := scanConsumerPrefix + rand.Text()
	_, err = s.js.CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		Name: name, FilterSubject: filter, DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: from,
		AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, InactiveThreshold: requestTimeout,
	})
	if err != nil {
		return nil //nolint:nilerr // The scan does without.
	}
	defer func() { _ = s.js.DeleteConsumer(context.WithoutCancel(ctx), stream, name) }() // Or it expires.

	request := fmt.Appendf(nil, `{"batch":%d,"max_bytes":%d,"no_wait":true}`, scanMessages, scanBytes)
	delivered, more := uint64(0), true
	for more {
		msgs, _ := s.requestBatch(ctx, "CONSUMER.MSG.NEXT."+stream+"."+name, request, func(reply *nats.Msg) (Msg, bool) {
			meta, err := reply.Metadata()
			if err != nil { // It is the status that ends the batch.
				return Msg{}, false
			}
			delivered++
			more = meta.Sequence.Consumer == delivered && meta.Sequence.Stream <= flushed.Seq
			return Msg{Subject: reply.Subject, Seq: meta.Sequence.Stream, Time: meta.Timestamp.UTC(), Header: reply.Header, Data: reply.Data}, more
		})
		if len(msgs) == 0 {
			return nil
		}
		if err := emit(msgs); err != nil {
			return err
		}
	}
	return nil
}

// scanConsumerPrefix begins the name of the consumer that a scan has while it lasts.
const scanConsumerPrefix = "keel-scan-"

// requestBatch makes a request of the JetStream API that has up to [scanMessages] replies. It
// returns the messages in them, up to the first that parse does not accept.
func (s *Streams) requestBatch(ctx context.Context, endpoint string, request []byte, parse func(*nats.Msg) (Msg, bool)) (msgs []Msg, _ error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	nc := s.bulkConn()
	replies := make(chan *nats.Msg, scanMessages+1) // SubscribeSync would allocate room for 65,536.
	sub, err := nc.ChanSubscribe(nc.NewInbox(), replies)
	if err != nil {
		return nil, err
	}
	defer func() { _ = sub.Unsubscribe() }() // It fails only if the connection is gone.
	if err := nc.PublishRequest(jetstream.DefaultAPIPrefix+endpoint, sub.Subject, request); err != nil {
		return nil, err
	}
	for len(msgs) < scanMessages {
		select {
		case reply := <-replies:
			msg, ok := parse(reply)
			if !ok { // The batch has ended, nobody answers, or a reply was lost.
				return msgs, nil
			}
			msgs = append(msgs, msg)
		case <-ctx.Done():
			return nil, fmt.Errorf("ask for %s: %w", endpoint, ctx.Err())
		}
	}
	return msgs, nil
}

// directMsg returns the message in a reply to a direct get, unless that is only a status.
func directMsg(stream string, reply *nats.Msg) (_ Msg, ok bool) {
	if takeHeader(reply, jetstream.StreamHeader) != stream {
		return Msg{}, false
	}
	subject := takeHeader(reply, jetstream.SubjectHeader)
	seq, seqErr := strconv.ParseUint(takeHeader(reply, jetstream.SequenceHeader), 10, 64)
	stored, timeErr := time.Parse(time.RFC3339Nano, takeHeader(reply, jetstream.TimeStampHeaer))
	return Msg{Subject: subject, Seq: seq, Time: stored, Header: reply.Header, Data: reply.Data}, seqErr == nil && timeErr == nil
}

// takeHeader removes and returns a header that the server has added. Those follow the message's
// own, which may have the same names.
func takeHeader(reply *nats.Msg, name string) string {
	values := reply.Header[name]
	if len(values) == 0 {
		return ""
	}
	reply.Header[name] = values[:len(values)-1]
	if len(values) == 1 {
		delete(reply.Header, name)
	}
	return values[len(values)-1]
}

// connFor returns the connection for a stream's reads and batches.
func (s *Streams) connFor(stream string) *nats.Conn {
	if c := s.embedded.Committer(stream); c != nil {
		return c.Conn
	}
	if stream == DirectoryStream || strings.HasPrefix(stream, ArchiveStream) {
		return s.bulkConn()
	}
	return s.nc
}

// bulkConn returns the connection for reads that may be slow.
func (s *Streams) bulkConn() *nats.Conn {
	if s.embedded != nil {
		return s.embedded.Bulk
	}
	return s.nc
}

// batches splits messages into runs that each fit an atomic batch.
func batches(msgs []*nats.Msg) iter.Seq[[]*nats.Msg] {
	return func(yield func([]*nats.Msg) bool) {
		for len(msgs) > 0 {
			n := 0
			for bytes := 0; n < min(len(msgs), inproc.MaxBatch) && bytes < inproc.MaxBatchBytes; n++ {
				bytes += len(msgs[n].Data)
			}
			if !yield(msgs[:n]) {
				return
			}
			msgs = msgs[n:]
		}
	}
}

// publishAll stores all the messages with one flush, or none. It returns [ErrConflict] if a guard fails.
func (s *Streams) publishAll(ctx context.Context, stream string, msgs []*nats.Msg) (err error) {
	if len(msgs) == 1 {
		_, err = s.publish(ctx, msgs[0])
	} else {
		_, err = s.embedded.PublishBatch(s.connFor(stream), stream, msgs)
	}
	if code := errorCode(err); code == jetstream.JSErrCodeStreamWrongLastSequence || code == jetstream.JSErrCodeStreamWrongLastSequenceConstant {
		return ErrConflict
	}
	return err
}
