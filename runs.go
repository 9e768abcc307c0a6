package keel

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Run is a summary of a run at one moment. Ended is zero until it has ended.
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

// RunOrigin is the run and step from which a fork or a retry continues.
type RunOrigin struct {
	Kind events.OriginKind `json:"kind"`
	Run  string            `json:"run"`
	Step int               `json:"step"`
}

// Run returns the summary of a run, whether it is queued, under way or ended.
// It returns [ErrUnknownRun] if there is no such run, or it has been erased.
func (c *Client) Run(ctx context.Context, id string) (Run, error) {
	for range 2 { // It may leave the inbox between the two looks.
		for start, err := range c.bus.Runs.Log(ctx, id, bus.Record{}) {
			if err != nil {
				return Run{}, err
			}
			return c.describe(ctx, start)
		}
		q, err := c.bus.Inbox.Find(ctx, "", id)
		if !errors.Is(err, bus.ErrNotFound) {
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
	// Since and Until bound a run's Time, inclusively. A zero time is no bound.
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
		f := c.boundSince(ctx, f)
		for run, err := range c.allRuns(ctx, f) {
			if err != nil {
				yield(Run{}, err)
				return
			}
			if run.Time.Before(f.Since) {
				return
			}
			if !f.matches(run) {
				continue
			}
			if !yield(run, nil) {
				return
			}
		}
	}
}

// storeLag is how long after its own time an event may be stored, with two machines' clocks.
const storeLag = time.Second

// boundSince raises Since in a search for runs that have not ended, so that it skips the history:
// each such run still has its prompt in the inbox, or descends from one that has.
func (c *Client) boundSince(ctx context.Context, f Filter) Filter {
	if f.Status != events.StatusQueued && f.Status != events.StatusRunning && f.Status != events.StatusWaiting {
		return f
	}
	oldest := time.Now()
	for q, err := range c.bus.Inbox.List(ctx, "", 0) {
		if err != nil {
			return f
		}
		oldest = q.Time
		break
	}
	if since := oldest.Add(-time.Minute); since.After(f.Since) {
		f.Since = since
	}
	return f
}

// allRuns yields each run once, newest first, whether it is queued or has started.
func (c *Client) allRuns(ctx context.Context, f Filter) iter.Seq2[Run, error] {
	return func(yield func(Run, error) bool) {
		began, listed := time.Now(), map[string]bool{}
		for entry, err := range c.promptsAndStarts(ctx, f) {
			var run Run
			switch {
			case err != nil:
			case entry.start != nil:
				run, err = c.describe(ctx, *entry.start)
			case !listed[entry.prompt.Ref.Run]:
				run, err = c.ifQueued(ctx, entry.prompt, began)
			}
			if errors.Is(err, ErrUnknownRun) {
				continue // It was erased just now.
			}
			if err != nil {
				yield(Run{}, err)
				return
			}
			if run.ID == "" || listed[run.ID] {
				continue
			}
			listed[run.ID] = true
			if !yield(run, nil) {
				return
			}
		}
	}
}

// promptOrStart is a run's first event or, if that is nil, a prompt in the inbox.
type promptOrStart struct {
	start  *bus.Record
	prompt bus.Queued
}

// promptsAndStarts merges the inbox and the runs' first events by time. It reads both from
// their newest end, so a page costs the same however many runs are stored or waiting.
func (c *Client) promptsAndStarts(ctx context.Context, f Filter) iter.Seq2[promptOrStart, error] {
	return func(yield func(promptOrStart, error) bool) {
		var from time.Time
		if !f.Until.IsZero() {
			from = f.Until.Add(storeLag)
		}
		nextPrompt, stop := iter.Pull2(c.bus.Inbox.Newest(ctx, f.Agent, f.Session, from))
		defer stop()
		prompt, promptErr, more := nextPrompt()
		for start, err := range c.bus.Runs.Starts(ctx, f.Agent, f.Session, from) {
			if err != nil {
				yield(promptOrStart{}, err)
				return
			}
			for more && (promptErr != nil || prompt.Time.After(start.Event.Time)) {
				if !yield(promptOrStart{prompt: prompt}, promptErr) {
					return
				}
				prompt, promptErr, more = nextPrompt()
			}
			if !yield(promptOrStart{start: &start}, nil) {
				return
			}
		}
		for more {
			if !yield(promptOrStart{prompt: prompt}, promptErr) {
				return
			}
			prompt, promptErr, more = nextPrompt()
		}
	}
}

// ifQueued returns a prompt's run if that had not started by the given time, and otherwise the zero Run.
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

// describe summarises a run that has started. Of one that has ended, it reads only the last event.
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
		run.apply(last.Event)
		return run, nil
	}
	open, needsSlot := openCalls{}, false
	for rec, err := range c.bus.Runs.Log(ctx, run.ID, start) {
		if err != nil {
			return Run{}, err
		}
		run.apply(rec.Event)
		open.apply(rec.Event)
		// Under max_running, a run that has waited queues for a slot again.
		switch timer, set := rec.Event.Data.(events.TimerSet); {
		case open.parked(), set && timer.ReservedFor == "":
			run.Status, needsSlot = events.StatusWaiting, started.Ticket != 0
		case rec.Event.Type() == events.TypeRunResumed, !run.Ended.IsZero():
			needsSlot = false
		case needsSlot:
			run.Status = events.StatusQueued
		}
	}
	return run, nil
}

func (r *Run) addFailureUsage(f *events.Failure) {
	if f != nil {
		r.Usage = r.Usage.Plus(f.Usage)
	}
}

func (r *Run) apply(e events.Event) {
	r.Steps, r.Status = e.Step, events.StatusRunning
	switch d := e.Data.(type) {
	case events.TimerSet:
		r.Status = events.StatusWaiting
		r.addFailureUsage(d.Failure)
	case events.LLMRetry:
		r.addFailureUsage(d.Failure)
	case events.StepEnd:
		r.addFailureUsage(d.Failure)
	case events.LLMResponse:
		r.Usage = r.Usage.Plus(d.Usage)
	case events.ContextCompacted:
		r.Usage = r.Usage.Plus(d.Usage)
	case events.ToolResult:
		r.Usage = r.Usage.Plus(d.Usage)
		if d.Status == events.ToolUnknown {
			r.UnknownCalls++
		}
	case events.RunEnded:
		r.Status, r.Ended, r.Usage, r.Error, r.UnknownCalls = d.Status, e.Time, d.Usage, d.Error, d.UnknownCalls
	}
}
