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

// batch is an atomic publish, for which nats.go has no helper.
type batch struct {
	nc *nats.Conn
	id string
}

// openBatch returns once the server has staged a first message.
func (b *Bus) openBatch(first *nats.Msg) batch {
	opened := batch{nc: b.nc, id: rand.Text()[:12]}
	_, _ = b.nc.RequestMsg(opened.part(1, first), requestTimeout) // If this fails, so does the commit.
	return opened
}

func (b batch) part(number int, msg *nats.Msg) *nats.Msg {
	header := nats.Header{batchIDHeader: {b.id}, batchSequenceHeader: {strconv.Itoa(number)}}
	maps.Copy(header, msg.Header)
	return &nats.Msg{Subject: msg.Subject, Header: header, Data: msg.Data}
}

// commit stores all the messages, of which the first is staged already, or none.
// It returns the sequence of the last. The others come just before it.
func (b batch) commit(msgs []*nats.Msg) (uint64, error) {
	for i := 1; i < len(msgs); i++ {
		_ = b.nc.PublishMsg(b.part(i+1, msgs[i])) // The server refuses a batch with a gap.
	}
	end := b.part(len(msgs)+1, &nats.Msg{Subject: msgs[0].Subject, Header: nats.Header{batchCommitHeader: {"eob"}}})
	reply, err := b.nc.RequestMsg(end, requestTimeout)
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
func (b *Bus) AwaitFlush(ctx context.Context, msg Msg) error {
	if msg.Header.Get(batchIDHeader) == "" {
		return nil
	}
	if _, err := b.get(ctx, runStream, getRequest{Seq: msg.Seq}); !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}
