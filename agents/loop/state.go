package loop

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// State is all that is known of a run: a fold over its log. The zero value is a run that has
// not started, and every prefix of a log gives a valid one. Only [State.Apply] changes it.
//
// All its methods are in this file. Each part has its own, beside its type.
type State struct {
	// First and Last are the log's first and latest events, and Started is the data of the first.
	First, Last events.Event
	Started     events.RunStarted
	// Handoff is the number of the latest event that gave the run to the loop.
	Handoff int
	// Spec is the hash of the pinned agent, or "" before the first step.
	Spec string
	// Cancel is set once the run is being wound down, and Ended once it has ended.
	Cancel *events.CancelRequested
	Ended  *events.RunEnded
	// HasGaps says that the store has lost events of the log.
	HasGaps bool

	step       step           // step.go
	transcript transcript     // request.go
	spent      spending       // usage.go
	changes    sessionChanges // session.go
	skills     runSkills      // skills.go
	waits      waitHistory    // looptools.go
	steering   steering       // steering.go
	timer      runTimer
	slot       slot

	// claim is the latest delivery of the hand-off to have begun a model call.
	claim events.Claim
	// instructions is the workspace's AGENTS.md, as the first step logged it.
	instructions string
	// notes is the user's, likewise.
	notes string
	// checked says that hooks check the run's answer.
	checked bool
	// controlRequests is the ids of the requests that have resolved an approval or given an answer.
	controlRequests []string
	// jobTokens outlasts each step, so that a job's second result can be told from a stranger's.
	jobTokens []jobToken
	// unfinishedChildren is the sub-agents' runs that did not complete.
	unfinishedChildren []string
	// recorded names the original's calls whose results a recorded fork has had.
	recorded []string
	// unknownCalls counts the calls whose outcome is unknown.
	unknownCalls int
	// damage describes the log's gaps, until a cancel has been appended for them.
	damage string
}

// runTimer is the latest timer.set since a model call began.
type runTimer struct {
	events.TimerSet
	// pending says that it has not fired.
	pending bool
}

// slot is a run's hold on one of its agent's max_running slots. It means nothing for an agent with no limit.
type slot struct {
	held bool
	// ticket is the one that gave the run its latest slot, and releasedAt the number of the event at which it let go.
	ticket     uint64
	releasedAt int
}

// Fold returns the state after a log.
func Fold(log []events.Event) *State {
	s := &State{}
	for _, e := range log {
		s.Apply(e)
	}
	return s
}

// Apply folds in the log's next event. It ignores the data of a type that it does not know.
func (s *State) Apply(e events.Event) {
	if s.step.calling && endsAttempt(e.Data) {
		s.spent.worked += max(e.Time.Sub(s.Last.Time), 0)
	}
	s.Last = e
	if slices.Contains(events.HandoffTypes(), e.Type()) {
		s.Handoff, s.claim = e.Sequence.Number, events.Claim{}
	}
	switch d := e.Data.(type) {
	// The run.
	case events.RunStarted:
		s.start(d)
	case events.RunResumed:
		s.slot.held, s.slot.ticket = true, d.Ticket
	case events.RunSteered:
		s.steering.add(d)
		s.transcript.add(d.Message())
	case events.CancelRequested:
		s.Cancel, s.timer.pending, s.damage = &d, false, ""
	case events.LogDamaged:
		if s.First.Data == nil {
			s.First = e // Its run.started is among what was lost.
		}
		s.damage, s.HasGaps = "its log is damaged: "+d.Reason, true
	case events.RunEnded:
		s.Ended = &d
	case events.SkillIndexed, events.SkillMatched, events.SkillLoaded:
		s.skills.apply(d)

	// A step, and its model call.
	case events.StepStart:
		s.openStep(d)
	case events.LLMRetry:
		s.addFailure(d.Failure)
		s.beginAttempt(d.Attempt, d.Model, d.Claim)
	case events.TimerSet:
		s.addFailure(d.Failure)
		s.timer, s.step.calling = runTimer{d, true}, false
	case events.TimerFired:
		s.timer.pending = false
	case events.ContextCompacted:
		s.transcript.compact(d)
		s.step.overflowed, s.step.callStart, s.step.reserved = false, markOf(e), events.TimerSet{}
		s.spend(d.Usage)
	case events.LLMResponse:
		s.step.respond(d, e.Time)
		s.transcript.noteResponse(d)
		s.steering.unanswered = nil
		s.transcript.lessons = append(s.transcript.lessons, s.step.lessons(len(s.transcript.messages))...)
		s.spend(d.Usage)
		s.checked = s.checked || d.Withheld
	case events.HookResult:
		s.addHookResult(d)
	case events.StepEnd:
		s.closeStep(d)

	// The step's tool calls.
	case events.ToolRewritten:
		s.step.update(d.CallID, func(c *call) { c.rewritten = &d })
	case events.ApprovalRequested:
		s.step.update(d.CallID, func(c *call) { c.approval, c.event, c.times.Asked = &d, e.Sequence.Number, e.Time })
		s.waits.any = s.waits.any || d.VoidOn != nil
	case events.ApprovalResolved:
		s.step.update(d.CallID, func(c *call) { c.verdict, c.times.Answered = &d, e.Time })
		s.controlRequests = append(s.controlRequests, d.Request)
	case events.ToolCall:
		s.step.update(d.CallID, func(c *call) {
			c.dispatchAgain()
			c.dispatchEvent = e.Sequence.Number
			c.dispatched, c.event, c.since, c.times.Dispatched = &d, e.Sequence.Number, waitStart(s, d.Awaits), e.Time
		})
		s.waits.any = s.waits.any || d.Awaits != ""
	case events.ToolStart:
		s.step.update(d.CallID, func(c *call) { c.begin(d) })
		if d.TokenHash != "" {
			s.jobTokens = append(s.jobTokens, jobToken{d.TokenHash, d.CallID})
		}
	case events.AnswerRequested:
		s.step.update(d.CallID, func(c *call) { c.request, c.given, c.event = &d, nil, e.Sequence.Number })
	case events.AnswerGiven:
		s.step.update(d.CallID, func(c *call) { c.given = &d })
		s.controlRequests = append(s.controlRequests, d.Request)
	case events.ToolResult:
		s.addResult(d)
	}
	if s.slot.held && s.isIdle() {
		s.slot.held, s.slot.releasedAt = false, e.Sequence.Number
	}
}

// endsAttempt reports whether an event comes from the worker that made the model call. One
// that took the call over writes after downtime, which must not count against the budget.
func endsAttempt(data events.Data) bool {
	switch d := data.(type) {
	case events.LLMRetry:
		return d.Failure != nil
	case events.TimerSet:
		return d.Failure != nil
	case events.LLMResponse, events.ContextCompacted, events.StepEnd:
		return true
	default:
		return false
	}
}

func (s *State) start(started events.RunStarted) {
	s.First, s.Started = s.Last, started
	s.transcript.messages = []events.Message{{Role: events.RoleUser, Text: started.Input, Attachments: started.Attachments}}
	s.slot.held, s.slot.ticket = started.Parent == nil, started.Ticket // A prompt's run is given its slot before it starts.
	if origin := started.Origin; origin != nil {
		s.transcript.inherit(*origin)
		s.changes = sessionChanges{patches: slices.Clone(origin.Patches), plan: origin.Plan, files: slices.Clone(origin.Files)}
	}
}

func (s *State) openStep(start events.StepStart) {
	s.Spec, s.instructions = start.Spec, cmp.Or(start.Instructions, s.instructions)
	s.notes = cmp.Or(start.Notes, s.notes)
	s.checked = s.checked || start.Checked
	s.step = step{number: s.Last.Step, began: s.Last.Time, open: true, uncompacted: s.transcript.view}
	s.beginAttempt(1, start.Model, start.Claim)
	if start.Repair != "" {
		s.transcript.add(events.Message{Role: events.RoleUser, Text: start.Repair, Internal: true})
		s.transcript.corrected = true
	}
}

func (s *State) beginAttempt(attempt int, model string, claim events.Claim) {
	s.step.attempt, s.step.model, s.step.calling, s.step.callStart = attempt, model, true, markOf(s.Last)
	s.claim, s.step.reserved, s.timer.TimerSet = claim, s.timer.TimerSet, events.TimerSet{}
}

func (s *State) addFailure(f *events.Failure) {
	if f == nil {
		return
	}
	s.spend(f.Usage)
	s.step.failures = append(s.step.failures, failure{Failure: *f, at: s.Last.Time})
	switch {
	case f.Repair == nil && isOverflow(*f) && !f.RetryAt.IsZero():
		s.step.overflowed = true
	case f.Repair != nil && !isRepaired(*f) && f.Model == s.step.model:
		s.transcript.view = s.step.uncompacted // No repair helped, so none may cost the session its history.
	}
}

func (s *State) spend(usage events.Usage) {
	s.spent.usage, s.step.usage = s.spent.usage.Plus(usage), s.step.usage.Plus(usage)
}

func (s *State) addHookResult(result events.HookResult) {
	s.Spec = cmp.Or(result.Spec, s.Spec)
	s.step.noteHooks(result)
	if result.Verdict == events.HookAnswered { // No step will close, and add it.
		s.transcript.add(s.step.response.Message())
	}
}

func (s *State) addResult(result events.ToolResult) {
	s.step.update(result.CallID, func(c *call) { c.result, c.times.Ended = &result, s.Last.Time })
	s.spend(result.Usage)
	s.changes.addResult(result)
	if result.Recorded != "" {
		s.recorded = append(s.recorded, result.Recorded)
	}
	if result.Status == events.ToolUnknown {
		s.unknownCalls++
	}
	c := s.step.call(result.CallID)
	if c == nil || c.dispatched == nil {
		return
	}
	if c.dispatched.ChildRun != "" && result.Status != events.ToolOK {
		s.unfinishedChildren = append(s.unfinishedChildren, c.dispatched.ChildRun)
	}
	if !result.EventTime.IsZero() {
		s.waits.consumed = append(s.waits.consumed, consumedEvent{pattern: c.dispatched.Awaits, at: result.EventTime})
	}
}

// closeStep adds the step to the transcript, with its results in the order of the calls.
// The calls ran in parallel, so only the longest counts against the budget.
func (s *State) closeStep(end events.StepEnd) {
	s.step.open, s.step.calling, s.step.err, s.step.partial = false, false, end.Error, end.Partial
	s.addFailure(end.Failure)
	s.spend(end.PartialUsage)
	if end.Partial != "" {
		s.transcript.add(events.Message{Role: events.RoleAssistant, Text: end.Partial, Cut: true})
	}
	if r := s.step.response; r != nil && (r.Text != "" || len(r.ToolCalls) > 0) {
		s.transcript.add(r.Message())
	}
	var images []events.Attachment
	var longest time.Duration
	for _, c := range s.step.calls {
		if c.result != nil {
			s.transcript.add(c.resultMessage())
			s.changes.files = append(s.changes.files, c.fileUses()...)
			images, longest = append(images, c.result.Attachments...), max(longest, c.result.Took)
		}
	}
	s.spent.worked += longest
	// Every provider takes images from the user, and not all from a tool.
	if images != nil {
		s.transcript.add(events.Message{Role: events.RoleUser, Text: "The tools returned these images.", Attachments: images, Internal: true})
	}
}

// Next returns the event that would follow the last one. It does not apply it.
//
// Only step.start may raise Step, since [PlanFork] cuts a log at the first event of a step. An
// event that comes just before a step.start therefore has the number of the step before.
func (s *State) Next(data events.Data, now time.Time) events.Event {
	e := s.Last
	e.Sequence.Number++
	e.Time, e.Data = now, data
	if data.Type() == events.TypeStepStart {
		e.Step++
	}
	return e
}

// Clone returns a copy that stays as it is when events are applied to s, and the other way
// round. Only one of the two may have more applied, since they append to the same slices.
func (s *State) Clone() State {
	clone := *s
	clone.step.calls = slices.Clone(s.step.calls) // All else is only ever appended to.
	return clone
}

// SessionState returns the session's state as the run has left it so far.
func (s *State) SessionState(history *events.View) json.RawMessage {
	merged := text.ApplyPatch(history.State, s.Started.State)
	for _, patch := range s.changes.patches {
		merged = text.ApplyPatch(merged, patch)
	}
	return merged
}

// IsChecked reports whether hooks check the run's answer, so that the store may hold one for it.
func (s *State) IsChecked() bool { return s.checked }

// RunningCall is a tool.call that has no result yet.
type RunningCall struct {
	events.ToolCall
	// Event is its number in the log.
	Event int
	// LeftTool says that it waits for an answer or has got one, and so is with no tool's worker.
	LeftTool bool
}

// RunningCalls returns the calls that have been dispatched and have not ended, waits and sub-agents included.
func (s *State) RunningCalls() []RunningCall {
	var running []RunningCall
	for _, c := range s.step.calls {
		if c.isRunning() {
			running = append(running, RunningCall{*c.dispatched, c.dispatchEvent, c.hasLeftTool()})
		}
	}
	return running
}

// isIdle reports whether the run only waits, and so needs no slot: for a person, an answer, a time, an
// event, a sub-agent or a provider's recovery. Waiting for a reservation under a rate limit
// is not idle, since the reservation would lapse while the run queued for a slot again.
func (s *State) isIdle() bool {
	if s.timer.pending {
		return s.timer.ReservedFor == ""
	}
	return slices.ContainsFunc(s.step.calls, call.isOpen) && !slices.ContainsFunc(s.step.calls, call.isWorking)
}

// depth is how many sub-agents' runs lie between this one and a prompt's, itself included.
func (s *State) depth() int {
	if s.Started.Parent == nil {
		return 0
	}
	return s.Started.Parent.Depth
}

// root is the prompt's run that this one descends from, which may be itself.
func (s *State) root() string {
	if s.Started.Parent == nil {
		return s.First.Run
	}
	return s.Started.Parent.Root
}

// lineage is empty in a run that is no part of a fork or a retry.
func (s *State) lineage() events.Lineage {
	return *cmp.Or(s.Started.Lineage, &events.Lineage{})
}
