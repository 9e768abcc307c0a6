package kv

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
)

// Wait is a call of wait_for_event that has no result yet.
type Wait struct {
	Run     string `json:"run"`
	CallID  string `json:"call_id"`
	Subject string `json:"subject"`
	Filter  string `json:"filter"`
	// Since is the time of the oldest event that can end the wait.
	Since time.Time `json:"since"`
	// Until, unless it is zero, is that of the newest.
	Until time.Time `json:"until"`
}

// Match is the event that ends a wait.
type Match struct {
	// Output is the event as the model is shown it.
	Output string
	// Time is when it was stored.
	Time time.Time
}

func waitKey(run, callID string) key {
	return key{bucket: waits, name: bus.Escape(run) + "." + naming.Digest(callID)}
}

// SaveWait stores a wait, even if no process has had the triggers role yet.
func (s *Store) SaveWait(ctx context.Context, w Wait) error {
	k := waitKey(w.Run, w.CallID)
	err := put(ctx, s, k, w)
	if !errors.Is(err, jetstream.ErrNoStreamResponse) {
		return err
	}
	replicas, err := s.replicas(ctx)
	if err != nil {
		return fmt.Errorf("store a wait: %w", err)
	}
	if err := s.ProvisionTriggers(ctx, replicas); err != nil {
		return err
	}
	return put(ctx, s, k, w)
}

// replicas is how many the sessions have, and so how many a bucket that is created late gets.
func (s *Store) replicas(ctx context.Context) (int, error) {
	model, err := s.bus.JetStream().Stream(ctx, sessions.stream())
	if err != nil {
		return 0, err
	}
	return model.CachedInfo().Config.Replicas, nil
}

// WaitChanges yields the waits that were saved or removed after a revision.
func (s *Store) WaitChanges(ctx context.Context, after uint64) iter.Seq2[Change[Wait], error] {
	return changes[Wait](ctx, s, waits, after)
}

// RemoveWaits removes the wait of a run's call, if it is there. An empty id matches all its calls.
func (s *Store) RemoveWaits(ctx context.Context, run, callID string) error {
	filter := waitKey(run, callID).name
	if callID == "" {
		filter = bus.Escape(run) + ".*"
	}
	for msg, err := range s.bus.Walk(ctx, waits.stream(), waits.subject(filter), 0) {
		if err == nil && len(msg.Data) > 0 {
			_, err = s.bus.JetStream().PublishMsg(ctx, removal(key{bucket: waits, name: strings.TrimPrefix(msg.Subject, waits.subject(""))}))
		}
		if err != nil && !errors.Is(err, bus.ErrNoStreams) {
			return fmt.Errorf("remove a wait: %w", err)
		}
	}
	return nil
}
