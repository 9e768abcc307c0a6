package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// The inbox is purged from its oldest end, so the prompt of a run that waits for days would hold
// back all the others. Such a run trades its prompt for a small record. The records share one
// subject for each agent, so they cost the server almost no memory.

// LongRunStream holds a [LongRun] for each run that has outlasted its prompt.
const LongRunStream = "KEEL_LONG_RUNS"

const longRunPrefix = "keel.long." // agent

// LongRun records a run that has not ended, and whose prompt may have left the inbox.
//
// So every unended run has its prompt in [Inbox.List], has a record in [Inbox.LongRuns], or
// descends from a run that does. Read them in that order, since the record is stored first. A run
// may be in both, and after a crash a record may outlast its run for a while.
type LongRun struct {
	Ref events.Ref `json:"ref"`
	// Since is its prompt's [Queued.Since].
	Since time.Time `json:"since"`
	// Seq and Time are those of its message in [LongRunStream].
	Seq  uint64    `json:"-"`
	Time time.Time `json:"-"`
}

func longRunConfig(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:        LongRunStream,
		Description: "Unended runs whose prompts have left the inbox",
		Subjects:    []string{longRunPrefix + "*"},
		AllowDirect: true,
		Discard:     jetstream.DiscardNew,
		Replicas:    replicas,
	}
}

// AddLongRun stores a record of a prompt's run, and returns its sequence.
func (in *Inbox) AddLongRun(ctx context.Context, q Queued) (uint64, error) {
	body, err := json.Marshal(LongRun{Ref: q.Ref, Since: q.Since()})
	if err != nil {
		return 0, err
	}
	ack, err := in.streams.publish(ctx, &nats.Msg{Subject: longRunPrefix + naming.Escape(q.Ref.Agent), Data: body})
	if err != nil {
		return 0, fmt.Errorf("record a long run: %w", err)
	}
	return ack.Sequence, nil
}

// LongRuns yields the records after a sequence, oldest first. A corrupt one has no Ref.
func (in *Inbox) LongRuns(ctx context.Context, after uint64) iter.Seq2[LongRun, error] {
	return func(yield func(LongRun, error) bool) {
		for msg, err := range in.streams.Scan(ctx, LongRunStream, ">", after) {
			if errors.Is(err, ErrNoStreams) {
				return // No runtime of this version has started yet, so every run still has its prompt.
			}
			if !yield(readLongRun(msg), err) {
				return
			}
		}
	}
}

// RemoveLongRun deletes the record at a sequence, if it is still there and is that of run. After
// a power cut, another run's may have the sequence. For the sequence 0 it does nothing.
func (in *Inbox) RemoveLongRun(ctx context.Context, run string, seq uint64) error {
	if seq == 0 {
		return nil
	}
	msg, err := in.streams.get(ctx, LongRunStream, getRequest{Seq: seq})
	if err != nil || readLongRun(msg).Ref.Run != run {
		return ignoreNotFound(err)
	}
	return in.streams.delete(ctx, LongRunStream, seq)
}

func readLongRun(msg Msg) LongRun {
	var run LongRun
	if err := json.Unmarshal(msg.Data, &run); err != nil {
		run = LongRun{Since: msg.Time}
	}
	run.Seq, run.Time = msg.Seq, msg.Time
	return run
}
