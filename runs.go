package keel

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
)

// Run is where a run stands.
type Run struct {
	ID      string `json:"run"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	// ParentRun is set in a sub-agent's run.
	ParentRun string `json:"parent_run,omitempty"`
	// Origin is set in a fork or a retry.
	Origin *RunOrigin    `json:"origin,omitempty"`
	Status events.Status `json:"status"`
	Input  string        `json:"input"`
	// Time is when the run started, or its prompt was stored if it is queued.
	Time  time.Time     `json:"time"`
	Ended time.Time     `json:"ended,omitzero"`
	Steps int           `json:"steps"`
	Usage events.Usage  `json:"usage"`
	Error *events.Error `json:"error,omitempty"`
	// UnknownCalls counts the tool calls whose outcome is unknown.
	UnknownCalls int `json:"unknown_calls,omitempty"`
}

// RunOrigin is the run and step that a fork or a retry took up.
type RunOrigin struct {
	Kind events.OriginKind `json:"kind"`
	Run  string            `json:"run"`
	Step int               `json:"step"`
}

// Run returns where a run stands, or [ErrUnknownRun].
func (c *Client) Run(ctx context.Context, id string) (Run, error) {
	for range 2 { // It may leave the inbox between the two looks.
		for start, err := range c.bus.Log(ctx, id, bus.Record{}) {
			if err != nil {
				return Run{}, err
			}
			return c.describe(ctx, start)
		}
		if q, err := c.bus.FindQueued(ctx, "", id); !errors.Is(err, bus.ErrNotFound) {
			return newRun(q.Ref, events.StatusQueued, q.Prompt.Text, q.Time), err
		}
	}
	return Run{}, ErrUnknownRun
}

// Filter narrows [Client.Runs]. The zero value matches every run.
type Filter struct {
	Agent   string
	Session string
	Status  events.Status
	Since   time.Time
	// Unknown keeps the runs that have a tool call whose outcome is unknown.
	Unknown bool
}

func (f Filter) matches(r Run) bool {
	return (f.Session == "" || r.Session == f.Session) && (f.Status == "" || r.Status == f.Status) &&
		!r.Time.Before(f.Since) && (!f.Unknown || r.UnknownCalls > 0)
}

// Runs yields the runs that match, newest first. It reads as the loop goes on,
// so stopping early is cheap.
func (c *Client) Runs(ctx context.Context, f Filter) iter.Seq2[Run, error] {
	return func(yield func(Run, error) bool) {
		for run, err := range c.allRuns(ctx, f) {
			if err != nil {
				yield(Run{}, err)
				return
			}
			if run.Time.Before(f.Since) || f.matches(run) && !yield(run, nil) {
				return
			}
		}
	}
}

// allRuns merges the queued runs into the started ones.
func (c *Client) allRuns(ctx context.Context, f Filter) iter.Seq2[Run, error] {
	return func(yield func(Run, error) bool) {
		queued, listed, err := c.queued(ctx, f.Agent)
		if err != nil {
			yield(Run{}, err)
			return
		}
		yieldQueued := func(after time.Time) bool {
			for ; len(queued) > 0 && queued[0].Time.After(after); queued = queued[1:] {
				if !yield(queued[0], nil) {
					return false
				}
			}
			return true
		}
		for start, err := range c.bus.Starts(ctx, f.Agent, f.Session) {
			if listed[start.Event.Run] {
				continue // It started just now.
			}
			var run Run
			if err == nil {
				run, err = c.describe(ctx, start)
			}
			if err == nil && !yieldQueued(run.Time) || !yield(run, err) {
				return
			}
		}
		yieldQueued(time.Time{})
	}
}

// queued returns the runs that have a prompt and no log, newest first, and their ids.
func (c *Client) queued(ctx context.Context, agent string) ([]Run, map[string]bool, error) {
	var runs []Run
	ids := map[string]bool{}
	for q, err := range c.bus.Inbox(ctx, agent) {
		if err == nil {
			_, err = c.bus.LastEvent(ctx, q.Ref.Run)
		}
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return nil, nil, err
		}
		if err != nil && !ids[q.Ref.Run] {
			ids[q.Ref.Run] = true
			runs = append(runs, newRun(q.Ref, events.StatusQueued, q.Prompt.Text, q.Time))
		}
	}
	slices.Reverse(runs)
	return runs, ids, nil
}

func newRun(ref events.Ref, status events.Status, input string, at time.Time) Run {
	return Run{ID: ref.Run, Agent: ref.Agent, Session: ref.Session, Status: status, Input: input, Time: at}
}

// describe needs only the last event of a run that has ended.
func (c *Client) describe(ctx context.Context, start bus.Record) (Run, error) {
	started, _ := start.Event.Data.(events.RunStarted)
	run := newRun(start.Event.Ref, events.StatusRunning, started.Input, start.Event.Time)
	run.ParentRun = start.Event.ParentRun
	if o := started.Origin; o != nil {
		run.Origin = &RunOrigin{Kind: o.Kind, Run: o.Run, Step: o.Step}
	}
	last, err := c.bus.LastEvent(ctx, run.ID)
	if err != nil {
		return Run{}, err
	}
	if last.Event.Type() == events.TypeRunEnded {
		run.note(last.Event)
		return run, nil
	}
	open, unplaced := openCalls{}, false
	for rec, err := range c.bus.Log(ctx, run.ID, start) {
		if err != nil {
			return Run{}, err
		}
		run.note(rec.Event)
		open.note(rec.Event)
		// Under max_running, a run that has waited queues for a place again.
		switch timer, set := rec.Event.Data.(events.TimerSet); {
		case open.parked(), set && timer.SlotFor == "":
			run.Status, unplaced = events.StatusWaiting, started.Ticket != 0
		case rec.Event.Type() == events.TypeRunResumed, !run.Ended.IsZero():
			unplaced = false
		case unplaced:
			run.Status = events.StatusQueued
		}
	}
	return run, nil
}

func (r *Run) note(e events.Event) {
	r.Steps, r.Status = e.Step, events.StatusRunning
	switch d := e.Data.(type) {
	case events.TimerSet:
		r.Status = events.StatusWaiting
	case events.LLMResponse:
		r.Usage = r.Usage.Plus(d.Usage)
	case events.ContextCompacted:
		r.Usage = r.Usage.Plus(d.Usage)
	case events.ToolResult:
		if r.Usage = r.Usage.Plus(d.Usage); d.Status == events.ToolUnknown {
			r.UnknownCalls++
		}
	case events.RunEnded:
		r.Status, r.Ended, r.Usage, r.Error, r.UnknownCalls = d.Status, e.Time, d.Usage, d.Error, d.UnknownCalls
	}
}
