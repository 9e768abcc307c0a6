package bus

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	batchIDHeader       = "Nats-Batch-Id"
	batchSequenceHeader = "Nats-Batch-Sequence"
	batchCommitHeader   = "Nats-Batch-Commit"
)

// publishBatch stores all the messages or none, for which nats.go has no helper.
// It returns the sequence of the last. The others come just before it.
func (l *line) publishBatch(msgs []*nats.Msg) (last uint64, err error) {
	id := []string{rand.Text()[:12]}
	discard := l.disk.Stage(l.stream, id[0])
	defer func() {
		if _, refused := errors.AsType[*jetstream.APIError](err); refused {
			discard()
		}
	}()
	var part *nats.Msg
	for i, msg := range msgs {
		if part != nil {
			_ = l.nc.PublishMsg(part) // The server refuses a batch with a gap.
		}
		part = &nats.Msg{Subject: msg.Subject, Data: msg.Data, Header: nats.Header{batchIDHeader: id, batchSequenceHeader: {strconv.Itoa(i + 1)}}}
		maps.Copy(part.Header, msg.Header)
	}
	part.Header.Set(batchCommitHeader, "1")
	reply, err := l.nc.RequestMsg(part, requestTimeout)
	var ack struct {
		Error *jetstream.APIError `json:"error"`
		Seq   uint64              `json:"seq"`
	}
	if err == nil {
		err = json.Unmarshal(reply.Data, &ack)
	}
	if ack.Error != nil {
		return 0, ack.Error
	}
	return ack.Seq, err
}

// AwaitFlush returns once a logged event that was delivered is on disk. The server
// delivers a batch's messages before it has flushed them, but holds back any read.
func (r Runs) AwaitFlush(ctx context.Context, msg Msg) error {
	if msg.Header.Get(batchIDHeader) == "" {
		return nil
	}
	if _, err := r.bus.get(ctx, runStream, getRequest{Seq: msg.Seq}); !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}
