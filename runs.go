package keel

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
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
		for start, err := range c.bus.Runs.Log(ctx, id, bus.Record{}) {
			if err != nil {
				return Run{}, err
			}
			return c.describe(ctx, start)
		}
		if q, err := c.bus.Inbox.Find(ctx, "", id); !errors.Is(err, bus.ErrNotFound) {
			return newRun(q.Ref, events.StatusQueued, q.Prompt.Text, q.Time), err
		}
	}
	return Run{}, ErrUnknownRun
}

// Ended reports whether a run has ended, without reading its log. Its error may be [ErrUnknownRun].
func (c *Client) Ended(ctx context.Context, id string) (bool, error) {
	last, err := c.bus.Runs.LastEvent(ctx, id)
	if errors.Is(err, bus.ErrNotFound) {
		_, err = c.bus.Runs.Locate(ctx, id)
		return false, err
	}
	return err == nil && last.Event.Type() == events.TypeRunEnded, err
}

// Filter narrows [Client.Runs]. The zero value matches every run.
type Filter struct {
	Agent   string
	Session string
	Status  events.Status
	// Since and Until bound a run's Time, and include themselves.
	Since, Until time.Time
	// Unknown keeps the runs that have a tool call whose outcome is unknown.
	Unknown bool
}

func (f Filter) matches(r Run) bool {
	return (f.Session == "" || r.Session == f.Session) && (f.Status == "" || r.Status == f.Status) &&
		!r.Time.Before(f.Since) && (f.Until.IsZero() || !r.Time.After(f.Until)) && (!f.Unknown || r.UnknownCalls > 0)
}

// Runs yields the runs that match, newest first. It reads as the loop goes on,
// so stopping early is cheap.
func (c *Client) Runs(ctx context.Context, f Filter) iter.Seq2[Run, error] {
	return func(yield func(Run, error) bool) {
		f := c.narrow(ctx, f)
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

// storeLag is how long after its own time an event may be stored, with two machines' clocks.
const storeLag = time.Second

// narrow spares a search for runs that have not ended the history before them: each
// still has its prompt in the inbox, or descends from one that has.
func (c *Client) narrow(ctx context.Context, f Filter) Filter {
	if f.Status != events.StatusQueued && f.Status != events.StatusRunning && f.Status != events.StatusWaiting {
		return f
	}
	oldest := time.Now()
	for q, err := range c.bus.Inbox.List(ctx, "") {
		if oldest = q.Time; err != nil {
			return f
		}
		break
	}
	if since := oldest.Add(-time.Minute); since.After(f.Since) {
		f.Since = since
	}
	return f
}

// allRuns merges the queued runs into the started ones. It reads both from their
// newest end, so a page costs the same however many runs are stored or waiting.
func (c *Client) allRuns(ctx context.Context, f Filter) iter.Seq2[Run, error] {
	return func(yield func(Run, error) bool) {
		began, listed := time.Now(), map[string]bool{}
		list := func(run Run, err error) bool {
			if errors.Is(err, ErrUnknownRun) || err == nil && (run.ID == "" || listed[run.ID]) {
				return true
			}
			listed[run.ID] = true
			return yield(run, err) && err == nil
		}
		var from time.Time
		if !f.Until.IsZero() {
			from = f.Until.Add(storeLag)
		}
		nextPrompt, stop := iter.Pull2(c.bus.Inbox.Newest(ctx, f.Agent, f.Session, from))
		defer stop()
		q, failed, more := nextPrompt()
		listQueued := func(after time.Time) bool {
			for ; more && (failed != nil || q.Time.After(after)); q, failed, more = nextPrompt() {
				if failed != nil {
					return list(Run{}, failed)
				}
				if !listed[q.Ref.Run] && !list(c.ifQueued(ctx, q, began)) {
					return false
				}
			}
			return true
		}
		for start, err := range c.bus.Runs.StartsBefore(ctx, f.Agent, f.Session, from) {
			if err != nil {
				list(Run{}, err)
				return
			}
			if !listQueued(start.Event.Time) || !list(c.describe(ctx, start)) {
				return
			}
		}
		listQueued(time.Time{})
	}
}

// ifQueued returns a prompt's run if that had not started at some time, and otherwise none.
func (c *Client) ifQueued(ctx context.Context, q bus.Queued, at time.Time) (Run, error) {
	for start, err := range c.bus.Runs.Log(ctx, q.Ref.Run, bus.Record{}) {
		if err != nil || start.Event.Time.Before(at) {
			return Run{}, err
		}
		return c.describe(ctx, start)
	}
	return newRun(q.Ref, events.StatusQueued, q.Prompt.Text, q.Time), nil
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
	last, err := c.bus.Runs.LastEvent(ctx, run.ID)
	if errors.Is(err, bus.ErrNotFound) {
		err = ErrUnknownRun // It was erased just now.
	}
	if err != nil {
		return Run{}, err
	}
	if last.Event.Type() == events.TypeRunEnded {
		run.note(last.Event)
		return run, nil
	}
	open, unplaced := openCalls{}, false
	for rec, err := range c.bus.Runs.Log(ctx, run.ID, start) {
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

func (r *Run) noteFailure(f *events.Failure) {
	if f != nil {
		r.Usage = r.Usage.Plus(f.Usage)
	}
}

func (r *Run) note(e events.Event) {
	r.Steps, r.Status = e.Step, events.StatusRunning
	switch d := e.Data.(type) {
	case events.TimerSet:
		r.Status = events.StatusWaiting
		r.noteFailure(d.Failure)
	case events.LLMRetry:
		r.noteFailure(d.Failure)
	case events.StepEnd:
		r.noteFailure(d.Failure)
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
