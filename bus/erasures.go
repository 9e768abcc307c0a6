package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/internal/iterate"
)

// ErasureStream holds an [Erasure] for each of the latest 100,000 runs that were erased. An
// erasure leaves no trace in the log, so this is how an index learns of it.
const ErasureStream = "KEEL_ERASURES"

const erasureSubject = "keel.erasure"

// Erasure tells each index to forget a run, if that started before a sequence of the log.
type Erasure struct {
	Run    string `json:"run,omitempty"`
	Before uint64 `json:"before,omitempty"`
	// Scrub, in place of a run, has it overwrite what its files still hold of the runs that it forgot.
	Scrub bool `json:"scrub,omitempty"`
	// Msg has the Seq and Time of its message.
	Msg Msg `json:"-"`
}

// ProvisionErasures creates [ErasureStream] if it is missing. An index calls it before it reads
// the log. Until one has, erasures are not announced.
func (st *Store) ProvisionErasures(ctx context.Context, replicas int) error {
	return st.EnsureStream(ctx, jetstream.StreamConfig{
		Name:        ErasureStream,
		Description: "The runs that were erased lately, for each index to forget",
		Subjects:    []string{erasureSubject},
		AllowDirect: true,
		MaxMsgs:     100_000,
		Replicas:    replicas,
	})
}

// ErasuresAfter yields the erasures after a sequence of [ErasureStream], oldest first.
func (r *Runs) ErasuresAfter(ctx context.Context, after uint64) iter.Seq2[Erasure, error] {
	return iterate.Over(func(emit func(Erasure) error) error {
		for msg, err := range r.streams.Scan(ctx, ErasureStream, erasureSubject, after) {
			if err != nil {
				return err
			}
			erasure := Erasure{Msg: Msg{Seq: msg.Seq, Time: msg.Time}}
			_ = json.Unmarshal(msg.Data, &erasure) // Another program's message names no run.
			if err := emit(erasure); err != nil {
				return err
			}
		}
		return nil
	})
}

// wasErased reports whether one of the latest erasures names a run. It reads them all.
func (r *Runs) wasErased(ctx context.Context, run string) (bool, error) {
	for erasure, err := range r.ErasuresAfter(ctx, 0) {
		if errors.Is(err, ErrNoStreams) {
			break
		}
		if err != nil || erasure.Run == run {
			return err == nil, err
		}
	}
	return false, nil
}

// Erasures counts the runs that have been erased through this bus. A reader that holds some
// results can tell by it that they may be out of date.
func (r *Runs) Erasures() uint64 { return r.erasures.Load() }

// ScrubIndexes has each index overwrite the bytes of the runs that have been erased. One that is
// up does so within seconds, and before it answers a list. Any other does when it next starts.
func (r *Runs) ScrubIndexes(ctx context.Context) error {
	return r.publishErasure(ctx, Erasure{Scrub: true})
}

// announceErasure comes before a run's log is erased. After it, a kill in between would leave
// the run in every index, with nothing in the store for a second try to find.
func (r *Runs) announceErasure(ctx context.Context, run string, before uint64) error {
	defer r.erasures.Add(1)
	if before == 0 { // A later run with the same id must not be forgotten too.
		last, err := r.streams.end(ctx, RunStream, ">")
		if err != nil {
			return err
		}
		before = last.Seq + 1
	}
	return r.publishErasure(ctx, Erasure{Run: run, Before: before})
}

func (r *Runs) publishErasure(ctx context.Context, erasure Erasure) error {
	body, _ := json.Marshal(erasure) // All its fields always encode.
	_, err := r.streams.publish(ctx, &nats.Msg{Subject: erasureSubject, Data: body}, jetstream.WithRetryAttempts(0))
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		if _, err := r.streams.Info(ctx, ErasureStream); errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil // No runtime with an index has started on this store.
		}
	}
	// Erasing is the way out of a full store, so it cannot wait for room. An index on a full disk has removed itself.
	if code := errorCode(err); err == nil || code == errServerFull || code == errAccountFull {
		return nil
	}
	return fmt.Errorf("tell the indexes of an erasure: %w", err)
}
