package backup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// A restored store is behind the world: events have been handled and tools have run since the
// backup. This file keeps it from doing those things again.

// pauseTriggers keeps the events since the backup from starting their runs again. Waits go on.
func pauseTriggers(ctx context.Context, b *bus.Bus) (paused []string, err error) {
	store := kv.New(b)
	all, err := store.Triggers(ctx)
	if errors.Is(err, bus.ErrNoStreams) {
		return nil, nil
	}
	for _, t := range all {
		if t.Agent != "" && err == nil {
			_, err = store.UpdateTrigger(ctx, t.ID, func(t *kv.Trigger) error { t.Paused = true; return nil })
			paused = append(paused, t.ID)
		}
	}
	return paused, err
}

// stopDeliveries fails each delivery that waited, and has those of the events that an endpoint had yet
// to read stored as failed too. They may all have been sent since. It returns the endpoints.
func stopDeliveries(ctx context.Context, b *bus.Bus) (stopped []string, _ error) {
	store := kv.New(b)
	waiting, err := store.AllOutgoing(ctx, "", "", "")
	if err != nil {
		return nil, err
	}
	for _, delivery := range waiting {
		if delivery.Failed() {
			continue
		}
		delivery.Fail(kv.RestoredError)
		if err := store.SaveOutgoing(ctx, delivery); err != nil {
			return nil, fmt.Errorf("stop a delivery: %w", err)
		}
	}
	log, err := b.Streams.Info(ctx, bus.RunStream)
	if err != nil {
		return nil, err
	}
	endpoints, err := store.Endpoints(ctx)
	if err != nil {
		return nil, err
	}
	for _, endpoint := range endpoints {
		endpoint.Restored = log.State.LastTime
		if err := store.SaveEndpoint(ctx, endpoint); err != nil {
			return nil, fmt.Errorf("stop the deliveries to %s: %w", endpoint.Name, err)
		}
		if endpoint.Removed.IsZero() {
			stopped = append(stopped, endpoint.Name)
		}
	}
	slices.Sort(stopped)
	return stopped, nil
}

// claimOpenCalls writes a tool.start for each call that was free to run, and is not
// idempotent. It will have run since the backup, so its worker finds it unknown.
func claimOpenCalls(ctx context.Context, b *bus.Bus) (unknown []string, err error) {
	runs, err := b.Runs.Unended(ctx)
	if err != nil {
		return nil, err
	}
	for _, run := range runs {
		open, err := claimCallsOf(ctx, b, run)
		if err != nil {
			return nil, fmt.Errorf("see to the open calls of %s: %w", run, err)
		}
		if open {
			unknown = append(unknown, run)
		}
	}
	return unknown, nil
}

// openCall is a call that nothing holds back any more.
type openCall struct {
	events.ToolCall
	// cleared says that it has the approval or the answer that it waited for.
	cleared, released, started bool
}

type openCalls struct {
	last  bus.Record
	spec  string
	byID  map[string]openCall
	ended bool
}

func (o *openCalls) note(rec bus.Record) {
	o.last = rec
	switch d := rec.Event.Data.(type) {
	case events.StepStart:
		o.spec = d.Spec
	case events.ApprovalRequested:
		o.byID[d.CallID] = openCall{ToolCall: events.ToolCall{CallID: d.CallID, Name: d.Name, Arguments: d.Arguments}}
	case events.ApprovalResolved:
		call := o.byID[d.CallID].ToolCall
		if d.Correction != nil {
			call.Arguments = d.Correction.Final
		}
		o.byID[d.CallID] = openCall{ToolCall: call, cleared: d.Approved}
	case events.ToolCall:
		o.byID[d.CallID] = openCall{ToolCall: d, released: true}
	case events.ToolStart:
		o.byID[d.CallID] = openCall{ToolCall: o.byID[d.CallID].ToolCall, released: true, started: true}
	case events.AnswerRequested:
		switch {
		case d.Resume != "": // Its tool is called again with the answer.
			o.byID[d.CallID] = openCall{ToolCall: o.byID[d.CallID].ToolCall}
		case !d.Held: // No tool's worker has it any more.
			delete(o.byID, d.CallID)
		}
	case events.AnswerGiven:
		if call, open := o.byID[d.CallID]; open {
			call.cleared = true
			o.byID[d.CallID] = call
		}
	case events.ToolResult:
		delete(o.byID, d.CallID)
	case events.CancelRequested, events.LogDamaged:
		o.ended = true // It starts no more calls.
	}
}

func claimCallsOf(ctx context.Context, b *bus.Bus, run string) (open bool, err error) {
	calls := openCalls{byID: map[string]openCall{}}
	for rec, err := range b.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return false, err
		}
		calls.note(rec)
	}
	if calls.ended || len(calls.byID) == 0 {
		return false, nil
	}
	// Without its agent no call is known to be idempotent.
	agent, _ := kv.New(b).Spec(ctx, calls.spec)
	for _, id := range slices.Sorted(maps.Keys(calls.byID)) {
		c := calls.byID[id]
		harmless := slices.ContainsFunc(agent.Tools, func(t events.ToolSpec) bool { return t.Name == c.Name && (t.Idempotent || t.InLoop || t.Client) })
		if harmless || !c.cleared && !c.released {
			continue
		}
		open = true
		if !c.released {
			err = calls.append(ctx, b, c.ToolCall)
		}
		if err == nil && !c.started {
			err = calls.append(ctx, b, events.ToolStart{CallID: c.CallID, Name: c.Name, Claim: events.Claim{Holder: "restore"}})
		}
		if err != nil {
			return false, err
		}
	}
	return open, nil
}

func (o *openCalls) append(ctx context.Context, b *bus.Bus, data events.Data) (err error) {
	e := o.last.Event
	e.Sequence.Number++
	e.Time, e.Data = time.Now().UTC(), data
	o.last, err = b.Runs.Append(ctx, e, o.last.Seq)
	return err
}
