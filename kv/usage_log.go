package kv

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// UsageKey is what one row of the totals is about.
type UsageKey struct {
	// Day is in UTC, as 2006-01-02.
	Day    string `json:"day"`
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
	Agent  string `json:"agent"`
	Model  string `json:"model,omitempty"`
	// Spec is the start of the hash of the agent's definition. A run's start has none yet.
	Spec string `json:"spec,omitempty"`
}

// shortSpec keeps enough of a hash to tell an agent's definitions apart.
func shortSpec(hash string) string { return hash[:min(len(hash), 12)] }

// UsageRow is an amount of usage. Several rows may have the same key, and then add up.
type UsageRow struct {
	Key UsageKey `json:"key"`
	// Runs counts the runs that started, sub-agents' included, and not the prompts that were refused.
	Runs int `json:"runs,omitempty"`
	// Pinned counts the runs that pinned the key's Spec, and FirstPinned is when the first did, in Unix milliseconds.
	Pinned      int   `json:"pinned,omitempty"`
	FirstPinned int64 `json:"first_pinned,omitempty"`
	// Own is what the agent's own model calls consumed.
	Own events.Usage `json:"own"`
	// DelegatedTokens and DelegatedDollars are what its sub-agents reported to it. Their own rows have that too.
	DelegatedTokens  int     `json:"delegated_tokens,omitempty"`
	DelegatedDollars float64 `json:"delegated_dollars,omitempty"`
}

// Plus returns the sum of two rows, under the key of the first.
func (r UsageRow) Plus(other UsageRow) UsageRow {
	r.Runs, r.Own = r.Runs+other.Runs, r.Own.Plus(other.Own)
	r.Pinned, r.FirstPinned = r.Pinned+other.Pinned, cmp.Or(min(r.FirstPinned, other.FirstPinned), r.FirstPinned, other.FirstPinned)
	r.DelegatedTokens, r.DelegatedDollars = r.DelegatedTokens+other.DelegatedTokens, r.DelegatedDollars+other.DelegatedDollars
	return r
}

// UsageCursor is a position in the log, up to which usage has been counted.
type UsageCursor struct {
	Seq uint64 `json:"seq"`
	// Time is that of the message at Seq or, if that was erased unread, of one before it.
	Time time.Time `json:"time"`
	// Calling has each model call that is under way, by run, since a response names neither its model nor its spec.
	Calling map[string]modelCall `json:"calling,omitempty"`
}

type modelCall struct {
	Model string `json:"model"`
	Spec  string `json:"spec"`
}

// ErrUsageErased means that events were erased before they were read. The stored totals have them.
var ErrUsageErased = errors.New("the log no longer has all the usage after the cursor")

// UsageAfter passes add the usage that was logged after a cursor, and moves the cursor to the
// log's end. After any error, [ErrUsageErased] included, begin again with [Store.Usage].
func (s *Store) UsageAfter(ctx context.Context, at *UsageCursor, add func(UsageRow)) error {
	complete, err := s.readUsage(ctx, at, add, func() bool { return false })
	if err == nil && !complete {
		return ErrUsageErased
	}
	return err
}

// readUsage reads the log after a cursor, to its end or until enough says so. complete is false
// if some of the messages that the cursor has passed were gone.
func (s *Store) readUsage(ctx context.Context, at *UsageCursor, add func(UsageRow), enough func() bool) (complete bool, _ error) {
	log, err := s.bus.Streams.Info(ctx, bus.RunStream)
	if err != nil {
		return false, fmt.Errorf("count usage: %w", err)
	}
	end := log.State.LastSeq
	if end == at.Seq && !log.State.LastTime.After(at.Time) {
		return true, nil
	}
	if err := s.realign(ctx, at, end); err != nil {
		return false, err
	}
	calling := make(map[string]modelCall, len(at.Calling))
	maps.Copy(calling, at.Calling) // The caller may have kept the cursor as it was.
	at.Calling = calling
	from, read := at.Seq, uint64(0)
	for msg, err := range s.bus.Runs.History(ctx, bus.Msg{Seq: at.Seq, Time: at.Time}) {
		if err == nil {
			err = s.countMessage(ctx, msg, calling, add)
		}
		if err != nil {
			return false, err
		}
		read++
		if msg.Seq > at.Seq {
			at.Seq, at.Time = msg.Seq, msg.Time
		}
		if !msg.Sealed && enough() { // The archive is not in order of sequence, so no cursor can point into it.
			return read == at.Seq-from, nil
		}
	}
	at.Seq = max(at.Seq, end) // The log's last messages may have been erased.
	return read == at.Seq-from, nil
}

// realign moves a cursor back if a power cut has taken the log's end, whose sequences are then used again.
// What was counted of that end stays counted, since the model calls were made.
func (s *Store) realign(ctx context.Context, at *UsageCursor, end uint64) error {
	if at.Seq == 0 {
		return nil
	}
	if at.Seq <= end {
		msg, err := s.bus.Streams.At(ctx, bus.RunStream, at.Seq)
		if errors.Is(err, bus.ErrNotFound) {
			return nil
		}
		if err != nil || !msg.Time.After(at.Time) {
			return err
		}
	}
	next, err := s.bus.Streams.NextSince(ctx, bus.RunStream, ">", at.Time.Add(time.Nanosecond))
	if errors.Is(err, bus.ErrNotFound) {
		next.Seq, err = end+1, nil
	}
	if err == nil {
		at.Seq = min(at.Seq, next.Seq-1)
	}
	return err
}

// countMessage adds what one logged event consumed. It takes each amount from the event that first
// has it, and never from the totals of a step or a run, so nothing is counted twice.
func (s *Store) countMessage(ctx context.Context, msg bus.Msg, calling map[string]modelCall, add func(UsageRow)) error {
	run, kind := bus.Logged(msg)
	call := calling[run]
	switch kind {
	case events.TypeLLMResponse, events.TypeTimerSet, events.TypeStepEnd, events.TypeRunEnded:
		delete(calling, run)
	}
	if !mayHaveUsage(kind, msg.Data) {
		return nil
	}
	if !msg.Sealed {
		if void, err := s.bus.Runs.IsVoid(ctx, msg); void || err != nil {
			return err
		}
	}
	rec, err := s.bus.Runs.Decode(ctx, msg)
	if errors.Is(err, bus.ErrUnreadable) {
		return nil // The run's own readers report it.
	}
	if err != nil {
		return err
	}
	e := rec.Event
	if call.Spec == "" && e.Step > 0 && kind != events.TypeStepStart && kind != events.TypeToolResult {
		// The cursor forgets a call while it waits for a timer, since very many may.
		described, err := s.describeRun(ctx, run)
		if err != nil && !errors.Is(err, bus.ErrUnknownRun) && !errors.Is(err, bus.ErrUnreadable) && !errors.Is(err, bus.ErrLogRestarted) {
			return err
		}
		call.Spec = described.Usage.Spec
	}
	count := func(model string, row UsageRow) {
		if row != (UsageRow{}) {
			row.Key = UsageKey{Day: msg.Time.UTC().Format(time.DateOnly), Tenant: e.Tenant, User: e.User, Agent: e.Agent, Model: model, Spec: call.Spec}
			add(row)
		}
	}
	var failed *events.Failure
	switch d := e.Data.(type) {
	case events.RunStarted:
		if d.Refused == "" && d.Cancelled == nil {
			count(d.Model, UsageRow{Runs: 1})
		}
	case events.StepStart:
		call = modelCall{Model: d.Model, Spec: shortSpec(d.Spec)}
		calling[run] = call
		if e.Step == 1 {
			count(d.Model, UsageRow{Pinned: 1, FirstPinned: msg.Time.UnixMilli()})
		}
	case events.LLMRetry:
		calling[run], failed = modelCall{Model: d.Model, Spec: call.Spec}, d.Failure
	case events.TimerSet:
		failed = d.Failure
	case events.LLMResponse:
		count(call.Model, UsageRow{Own: d.Usage})
	case events.ContextCompacted:
		count(cmp.Or(d.Model, call.Model), UsageRow{Own: d.Usage})
	case events.StepEnd:
		failed = d.Failure
		count(call.Model, UsageRow{Own: d.PartialUsage})
	case events.ToolResult:
		count("", UsageRow{DelegatedTokens: d.Usage.Input + d.Usage.Output, DelegatedDollars: d.Usage.Dollars})
	}
	if failed != nil {
		count(failed.Model, UsageRow{Own: failed.Usage})
	}
	return nil
}

// mayHaveUsage saves decoding most events.
func mayHaveUsage(kind events.Type, event []byte) bool {
	has := func(key string) bool { return bytes.Contains(event, []byte(key)) }
	switch kind {
	case events.TypeRunStarted, events.TypeStepStart, events.TypeLLMRetry, events.TypeTimerSet, events.TypeLLMResponse, events.TypeContextCompacted:
		return true
	case events.TypeStepEnd:
		return has(`"failure"`) || has(`"partial_usage"`) || has(`"dataref"`)
	case events.TypeToolResult:
		return has(`"usage"`) || has(`"dataref"`)
	}
	return false
}
