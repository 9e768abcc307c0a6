// Package listing defines what a list of runs or approvals holds, and reads such lists.
//
// There are two sources. A runtime's index answers quickly (remote.go), and the store itself
// answers slowly whenever no index does (store.go). They agree because both fold a run's events
// into a [Summary], and both match it against a [Filter] by its [Terms].
//
// Begin with [Summary.Apply], and then [Runs], which chooses the source.
package listing

import (
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Run is what a list shows of a run. The client's Run documents its fields.
type Run struct {
	ID           string
	Agent        string
	Session      string
	Caller       events.Caller     `json:",omitzero"`
	Labels       map[string]string `json:",omitempty"`
	ParentRun    string            `json:",omitempty"`
	Joined       string            `json:",omitempty"`
	Origin       *Origin           `json:",omitempty"`
	Trigger      string            `json:",omitempty"`
	Status       events.Status
	Input        string
	Time         time.Time
	Ended        time.Time `json:",omitzero"`
	Steps        int
	Usage        events.Usage
	Error        *events.Error `json:",omitempty"`
	UnknownCalls int           `json:",omitempty"`

	// Seq is the sequence of its run.started in the log, or 0 if it has none yet.
	Seq uint64
	// Shortened says that Input or Error is only the start of its text.
	Shortened bool `json:",omitempty"`
}

// Origin is the run and step from which a fork or a retry continues.
type Origin struct {
	Kind events.OriginKind
	Run  string
	Step int
}

// BriefText is how many bytes of a prompt or an error an index keeps.
const BriefText = 1000

// Brief returns the run with its prompt and its error cut to [BriefText].
func (r Run) Brief() Run {
	if len(r.Input) > BriefText {
		r.Input, r.Shortened = strings.Clone(text.Prefix(r.Input, BriefText)), true
	}
	if r.Error != nil && len(r.Error.Message) > BriefText {
		r.Error, r.Shortened = &events.Error{Source: r.Error.Source, Message: strings.Clone(text.Prefix(r.Error.Message, BriefText))}, true
	}
	return r
}

// Summary is a run's events, folded. It survives a trip through JSON, so that an index can
// put it aside until the run's next event.
type Summary struct {
	Run
	// Number is that of the latest event that was applied.
	Number int
	// Said holds the terms that events have added. Nothing takes one away. It is nil in a summary
	// that was made without them, which saves splitting its text into words.
	Said Terms
	// Calls holds the calls that have no result yet, by id.
	Calls map[string]Call `json:",omitempty"`
	// PromptSeq is the sequence of the run's prompt. A sub-agent's run has Root in its place.
	PromptSeq uint64
	Root      string `json:",omitempty"`
	// HasTicket says that the run's agent has max_running, and NeedsSlot that the run gave up its slot to wait.
	HasTicket, NeedsSlot bool
}

// Call is a tool call that has no result yet.
type Call struct {
	// Parked says that it waits for something other than a tool.
	Parked bool
	// ChildRun is set if it calls a sub-agent.
	ChildRun string `json:",omitempty"`
	// Approval is set while it waits for approval, or for an answer.
	Approval *Approval `json:",omitempty"`
}

// queued returns the summary of a prompt whose run has not started.
func queued(q bus.Queued, withTerms bool) *Summary {
	s := newSummary(q.Ref, q.Prompt.Text, q.Prompt.PromptOptions)
	s.Status, s.Time = events.StatusQueued, q.Time
	if withTerms {
		s.beginTerms(q.Prompt.Skill, q.Prompt.Model)
	}
	return s
}

// Started returns the summary of a run whose only event is its run.started.
func Started(start bus.Record, withTerms bool) *Summary {
	e := start.Event
	started, _ := e.Data.(events.RunStarted)
	s := newSummary(e.Ref, started.Input, started.PromptOptions)
	s.Status, s.Time, s.ParentRun = events.StatusRunning, e.Time, e.ParentRun
	s.Seq, s.Number = start.Seq, e.Sequence.Number
	s.PromptSeq, s.HasTicket = started.PromptSeq, started.Ticket != 0
	if started.Joined != "" {
		s.Joined, s.Status = started.Joined, events.StatusWaiting
	}
	if started.Parent != nil {
		s.Root = started.Parent.Root
	}
	if o := started.Origin; o != nil {
		s.Origin = &Origin{Kind: o.Kind, Run: o.Run, Step: o.Step}
	}
	if withTerms {
		s.beginTerms(started.Skill, started.Model, started.PromptModel)
	}
	return s
}

func newSummary(ref events.Ref, input string, options events.PromptOptions) *Summary {
	caller := events.Caller{Tenant: ref.Tenant, User: ref.User, Role: options.Caller.Role}
	s := &Summary{Run: Run{ID: ref.Run, Agent: ref.Agent, Session: ref.Session, Caller: caller, Input: input}}
	if len(options.Labels) > 0 {
		s.Labels = options.Labels
	}
	if options.Trigger != nil {
		s.Trigger = options.Skill
	}
	return s
}

func (s *Summary) beginTerms(skill string, models ...string) {
	s.Said = Terms{}
	s.Said.addText(s.Input)
	s.Said.addFacet(facetSkill, skill)
	for _, model := range models {
		s.addModel(model)
	}
}

// Apply folds in the run's next event. It ignores one that is out of order, or follows the end.
func (s *Summary) Apply(rec bus.Record) {
	e := rec.Event
	if !s.Ended.IsZero() || e.Sequence.Number <= s.Number {
		return
	}
	s.Number, s.Steps = e.Sequence.Number, e.Step
	if s.Said != nil {
		s.addTerms(e)
	}
	if end, ok := e.Data.(events.RunEnded); ok {
		s.Status, s.Ended, s.Usage, s.Error, s.UnknownCalls = end.Status, e.Time, end.Usage, end.Error, end.UnknownCalls
		s.Calls = nil
		return
	}
	s.addUsage(e)
	s.trackCalls(rec)
	s.setStatus(e)
}

// Outlasts reports whether events of a type leave a mark on the summary of a run that has
// ended. A reader that has the run's end need not decode the others.
func Outlasts(kind events.Type) bool {
	return slices.Contains([]events.Type{
		events.TypeRunStarted, events.TypeSkillMatched, events.TypeSkillLoaded, events.TypeStepStart,
		events.TypeLLMRetry, events.TypeLLMResponse, events.TypeRunEnded,
	}, kind)
}

// addTerms takes only what the run's own user may see, and keeps its error apart, since a search
// gives away what it matches. So a call's arguments are those that the model wrote: tool.call has
// the bound ones too. Each type of event here must be in [Outlasts].
func (s *Summary) addTerms(e events.Event) {
	switch d := e.Data.(type) {
	case events.SkillMatched:
		s.Said.addFacet(facetSkill, d.ID)
	case events.SkillLoaded:
		s.Said.addFacet(facetSkill, d.ID)
	case events.StepStart:
		s.addModel(d.Model)
	case events.LLMRetry:
		s.addModel(d.Model)
	case events.LLMResponse:
		s.Said.addText(d.Text)
		for _, call := range d.ToolCalls {
			s.Said.addFacet(facetTool, call.Name)
			s.Said.addText(call.Name)
			s.Said.addJSON(call.Arguments)
			s.Said.addText(call.RawArguments)
		}
	case events.RunEnded:
		s.Said.addText(d.Output)
		s.Said.addJSON(d.Result)
		if d.Error != nil {
			s.Said.addError(d.Error.Error())
		}
	}
}

// addModel lets a model be found with or without its provider.
func (s *Summary) addModel(model string) {
	_, id, _ := strings.Cut(model, "/")
	s.Said.addFacet(facetModel, model)
	s.Said.addFacet(facetModel, id)
}

func (s *Summary) addUsage(e events.Event) {
	var failure *events.Failure
	switch d := e.Data.(type) {
	case events.TimerSet:
		failure = d.Failure
	case events.LLMRetry:
		failure = d.Failure
	case events.StepEnd:
		failure = d.Failure
	case events.LLMResponse:
		s.Usage = s.Usage.Plus(d.Usage)
	case events.ContextCompacted:
		s.Usage = s.Usage.Plus(d.Usage)
	case events.ToolResult:
		s.Usage = s.Usage.Plus(d.Usage)
		if d.Status == events.ToolUnknown {
			s.UnknownCalls++
		}
	}
	if failure != nil {
		s.Usage = s.Usage.Plus(failure.Usage)
	}
}

func (s *Summary) trackCalls(rec bus.Record) {
	if s.Calls == nil {
		s.Calls = map[string]Call{}
	}
	switch e := rec.Event; d := e.Data.(type) {
	case events.LLMResponse:
		for _, call := range d.ToolCalls {
			s.Calls[call.CallID] = Call{}
		}
	case events.ApprovalRequested:
		approval := &Approval{Ref: e.Ref, ParentRun: e.ParentRun, Labels: s.Labels, Since: e.Time, Request: d, Seq: rec.Seq}
		s.Calls[d.CallID] = Call{Parked: true, Approval: approval}
	case events.AnswerRequested:
		d.Resume = "" // Only its tool has a use for it.
		wanted := &Approval{Ref: e.Ref, ParentRun: e.ParentRun, Labels: s.Labels, Since: e.Time, Wanted: d, Seq: rec.Seq}
		s.Calls[d.CallID] = Call{Parked: true, Approval: wanted}
	case events.AnswerGiven:
		s.Calls[d.CallID] = Call{}
	case events.ApprovalResolved:
		s.Calls[d.CallID] = Call{}
	case events.ToolCall:
		s.Calls[d.CallID] = Call{Parked: d.Waits(), ChildRun: d.ChildRun}
	case events.ToolResult:
		delete(s.Calls, d.CallID)
	case events.CancelRequested:
		clear(s.Calls)
	}
}

func (s *Summary) setStatus(e events.Event) {
	timer, timerSet := e.Data.(events.TimerSet)
	s.Status = events.StatusRunning
	if timerSet {
		s.Status = events.StatusWaiting
	}
	// Under max_running, a run that has waited queues for a slot again.
	switch {
	case s.parked(), timerSet && timer.ReservedFor == "":
		s.Status, s.NeedsSlot = events.StatusWaiting, s.HasTicket
	case e.Type() == events.TypeRunResumed:
		s.NeedsSlot = false
	case s.NeedsSlot:
		s.Status = events.StatusQueued
	}
}

// parked reports whether there are calls, and all wait for something other than a tool.
func (s *Summary) parked() bool {
	for _, call := range s.Calls {
		if !call.Parked {
			return false
		}
	}
	return len(s.Calls) > 0
}

// Terms returns all that the run can be found by.
func (s *Summary) Terms() Terms {
	terms := s.Facets()
	for term := range s.Said {
		terms.add(term)
	}
	terms.addFacet(facetSession, s.Session)
	terms.addFacet(facetStatus, string(s.Status))
	terms.addFacet(facetTrigger, s.Trigger)
	if s.Origin != nil {
		terms.addFacet(facetOrigin, s.Origin.Run)
	}
	if s.UnknownCalls > 0 {
		terms.add(unknownCallTerm)
	}
	return terms
}

// Facets returns the terms that say whose the run is, which its approvals are found by too.
func (r Run) Facets() Terms {
	terms := Terms{}
	terms.add(facet(facetAgent, r.Agent))
	terms.add(facet(facetTenant, r.Caller.Tenant)) // Having none can be asked for.
	terms.addFacet(facetUser, r.Caller.User)
	for name, value := range r.Labels {
		terms.add(labelTerm(name, value))
	}
	return terms
}
