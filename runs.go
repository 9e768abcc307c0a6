package keel

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
)

var (
	// ErrBadFilter means that a [Filter] or an [ApprovalFilter] passes a limit, or has a value that means nothing.
	ErrBadFilter = listing.ErrBadFilter
	// ErrBadCursor means that a filter's After is not a Cursor from a list with the same order.
	ErrBadCursor = listing.ErrBadCursor
)

// Run is a summary of a run at one moment. Ended is zero until it has ended.
type Run struct {
	ID      string `json:"run"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	// Caller and Labels are those of its prompt.
	Caller events.Caller     `json:"caller,omitzero"`
	Labels map[string]string `json:"labels,omitempty"`
	// ParentRun is set in a sub-agent's run.
	ParentRun string `json:"parent_run,omitempty"`
	// Joined is the run that took its prompt in, under when_busy: steer. That one has the steps and the usage.
	Joined string `json:"joined,omitempty"`
	// Origin is set in a fork or a retry.
	Origin *RunOrigin `json:"origin,omitempty"`
	// Trigger is the id of the skill whose trigger started it, or the run that it retries.
	Trigger string        `json:"trigger,omitempty"`
	Status  events.Status `json:"status"`
	Input   string        `json:"input"`
	// Time is when the run started, or its prompt was stored if it is queued.
	Time  time.Time     `json:"time"`
	Ended time.Time     `json:"ended,omitzero"`
	Steps int           `json:"steps"`
	Usage events.Usage  `json:"usage"`
	Error *events.Error `json:"error,omitempty"`
	// UnknownCalls counts the tool calls whose outcome is unknown.
	UnknownCalls int `json:"unknown_calls,omitempty"`
	// Cursor is its position in [Client.Runs], for [Filter.After].
	Cursor string `json:"-"`
}

// RunOrigin is the run and step from which a fork or a retry continues.
type RunOrigin struct {
	Kind events.OriginKind `json:"kind"`
	Run  string            `json:"run"`
	Step int               `json:"step"`
}

func runOf(r listing.Run, cursor string) Run {
	run := Run{
		ID: r.ID, Agent: r.Agent, Session: r.Session, Caller: r.Caller, Labels: r.Labels, ParentRun: r.ParentRun, Joined: r.Joined, Status: r.Status,
		Input: r.Input, Time: r.Time, Ended: r.Ended, Steps: r.Steps, Usage: r.Usage, Error: r.Error, UnknownCalls: r.UnknownCalls, Cursor: cursor,
		Trigger: r.Trigger,
	}
	if r.Origin != nil {
		run.Origin = new(RunOrigin(*r.Origin))
	}
	return run
}

// Run returns the summary of a run, whether it is queued, under way or ended.
// It returns [ErrUnknownRun] if there is no such run, or it has been erased.
func (c *Client) Run(ctx context.Context, id string) (Run, error) {
	run, err := listing.Find(ctx, c.bus, id)
	return runOf(run, ""), err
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

// Filter narrows [Client.Runs], and sets its order. A run must meet every field that is set, so
// the zero value matches every run. The caller of [Client.For] does not narrow it.
type Filter struct {
	Agent string
	// Agents keeps the runs of the agents that match any of these glob patterns. Nil leaves
	// them all, and an empty list leaves none.
	Agents []string
	// Session is a session's name, whoever's it is.
	Session string
	// Sessions, unless it is empty, keeps the runs whose session has any of these names. There may be 100.
	Sessions []string
	// Origin keeps the forks and retries of a run, once they have started.
	Origin string
	// Trigger keeps the runs that the trigger of a skill started, and their retries.
	Trigger string
	// Tenant and User are those of a run's caller. User alone matches that name in every
	// tenant. NoTenant keeps the runs whose caller has no tenant, or that have no caller.
	Tenant, User string
	NoTenant     bool
	// Labels keeps the runs that have all of these.
	Labels map[string]string
	// Status and Statuses keep the runs that have any status that either names.
	Status   events.Status
	Statuses []events.Status
	// Since and Until bound a run's Time, inclusively. A zero time is no bound.
	Since, Until time.Time
	// Unknown keeps the runs that have a tool call whose outcome is unknown.
	Unknown bool
	// Search keeps the runs that have all of its words, in their prompt, their answers, their error,
	// or the names and arguments of their tool calls. Case, accents and punctuation do not count.
	// It may have 256 bytes.
	Search string
	// SkipErrors leaves a run's error out of Search, for someone who may not read it.
	SkipErrors bool
	// Skill keeps the runs that a skill led or was loaded in, and Tool those whose model called a tool.
	Skill, Tool string
	// Model keeps the runs that used a model, named as "provider/id" or by its id alone.
	Model string
	// Scores keeps the runs that have, for each of these conditions, a score that meets it. A condition is
	// a name, or a name with <, <=, =, !=, >= or > and a number, such as "helpful<1". There may be 16.
	Scores []string
	// OwnScores leaves out of Scores all but those that a run's own user gave, for someone who may not read others.
	OwnScores bool

	// Sort is [SortNewest] by default.
	Sort Sort
	// After is the Cursor of the last run that was seen, which need not exist any more.
	After string
	// Brief cuts each run's Input and the message of its Error to 1,000 bytes. It saves
	// reading a longer one from the store.
	Brief bool
}

// Sort is the order of [Client.Runs]. Runs that tie come newest first.
type Sort string

// The orders.
const (
	// SortNewest puts the latest to start first.
	SortNewest Sort = "newest"
	// SortCost puts the dearest first. Runs that have no price follow, by their tokens.
	SortCost Sort = "cost"
	// SortTime puts the one that took longest first. Runs that have not ended come last.
	SortTime Sort = "time"
)

func (f Filter) forListing() listing.Filter {
	statuses := f.Statuses
	if f.Status != "" {
		statuses = append(slices.Clip(statuses), f.Status)
	}
	return listing.Filter{
		Agent: f.Agent, Agents: f.Agents, Session: f.Session, Tenant: f.Tenant, User: f.User, NoTenant: f.NoTenant, Labels: f.Labels,
		Statuses: statuses, Since: f.Since, Until: f.Until, Unknown: f.Unknown, Search: f.Search, SkipErrors: f.SkipErrors,
		Skill: f.Skill, Tool: f.Tool, Model: f.Model, Scores: f.Scores, OwnScores: f.OwnScores,
		Sessions: f.Sessions, Origin: f.Origin, Trigger: f.Trigger,
	}
}

// Runs yields the runs that match, queued ones too. It reads as the loop goes on, so stopping early
// is cheap. A runtime's index answers it; with none, it reads the store, which gives the same
// list more slowly. It may yield [ErrBadFilter] or [ErrBadCursor].
func (c *Client) Runs(ctx context.Context, f Filter) iter.Seq2[Run, error] {
	return func(yield func(Run, error) bool) {
		for run, err := range listing.Runs(ctx, c.bus, f.forListing(), listing.Sort(f.Sort), f.After, f.Brief) {
			if !yield(runOf(run.Run, run.Cursor), err) {
				return
			}
		}
	}
}

// Totals is what some runs add up to.
type Totals struct {
	Runs int `json:"runs"`
	// Usage counts each sub-agent once, though its parent's usage includes it.
	Usage events.Usage `json:"usage"`
}

// Total counts the runs that match, and adds up what they spent. It ignores f.Sort and f.After,
// and may return [ErrBadFilter].
func (c *Client) Total(ctx context.Context, f Filter) (Totals, error) {
	totals, err := listing.Total(ctx, c.bus, f.forListing())
	return Totals(totals), err
}

// Events yields every logged event of a run so far. Unlike [Client.Replay], it yields no chunks,
// and nothing for a run that is unknown.
func (c *Client) Events(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return eventsOf(c.bus.Runs.Log(ctx, run, bus.Record{}))
}

// History yields every event that has been logged in any run, sealed or not, about oldest first.
// Each run's come in order. It needs no runtime.
func (c *Client) History(ctx context.Context) iter.Seq2[events.Event, error] {
	return eventsOf(c.bus.Runs.AllEvents(ctx))
}

func eventsOf(records iter.Seq2[bus.Record, error]) iter.Seq2[events.Event, error] {
	return func(yield func(events.Event, error) bool) {
		for rec, err := range records {
			if !yield(rec.Event, err) {
				return
			}
		}
	}
}
