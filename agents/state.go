package agents

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/keel-agents/keel/events"
)

// state is all that is known of a run: a fold over its log. Every prefix of a
// log gives a valid one.
type state struct {
	first, last events.Event
	started     events.RunStarted
	// handoff is the number of the latest event that gave the run to the loop.
	handoff int
	// claim is the latest delivery of that event to have begun a model call.
	claim events.Claim
	// spec is the hash of the pinned agent, once there is a step.
	spec   string
	guide  string
	skills runSkills
	step   step
	// timer is the latest timer.set since a model call began, and waiting says
	// that it has not fired.
	timer   events.TimerSet
	waiting bool
	// placed says that the run holds one of its agent's max_running places, if there
	// are such. It got the last by ticket, and gave it up at the event numbered left.
	placed bool
	ticket uint64
	left   int
	// messages is the run's part of the conversation, up to its last closed step.
	messages []events.Message
	memory   memory
	callIDs  []string
	// answers is the control requests that resolved an approval.
	answers []string
	// waits is the calls of wait_for_event.
	waits []string
	// taken is the events that have ended those.
	taken takenEvents
	// unfinished is the sub-agents' runs that did not complete.
	unfinished []string
	// patches, newPlan and files are what tools did to the session.
	patches  []json.RawMessage
	newPlan  []events.PlanItem
	files    []events.FileUse
	repaired bool
	// usage and worked are what the budget counts, sub-agents included.
	usage   events.Usage
	worked  time.Duration
	unknown int
	cancel  *events.CancelRequested
	ended   *events.RunEnded
	// gapped says that the log lacks events, and damage says how until a cancel follows.
	gapped bool
	damage string
}

type step struct {
	number int
	began  time.Time
	open   bool
	// attempt and model are the latest model call's, calling says that it has no
	// outcome yet, and call is where it began.
	attempt  int
	model    string
	calling  bool
	call     mark
	failures []failure
	// overflowed says that the provider found the request too long, and no compaction has followed.
	overflowed bool
	response   *events.LLMResponse
	responded  time.Time
	calls      []call
	usage      events.Usage
	err        *events.Error
}

// mark is an event's number and time.
type mark struct {
	number int
	at     time.Time
}

type failure struct {
	events.Failure
	at time.Time
}

// call is a call as the model made it, and its events so far.
type call struct {
	events.ToolCall
	rewritten *events.ToolRewritten
	request   *events.ApprovalRequested
	answer    *events.ApprovalResolved
	release   *events.ToolCall
	claim     *events.Claim
	result    *events.ToolResult
	// event is the number of its request or release, whichever came last. It names the call's timer.
	event int
	// since is the time from which a wait takes events.
	since time.Time
	times CallTimes
}

func (s *state) apply(e events.Event) {
	if s.step.calling && endsAttempt(e.Data) {
		s.worked += max(e.Time.Sub(s.last.Time), 0)
	}
	s.last = e
	switch d := e.Data.(type) {
	case events.RunStarted:
		s.first, s.started = e, d
		s.messages = []events.Message{{Role: events.RoleUser, Text: d.Input, Attachments: d.Attachments}}
		s.placed, s.ticket = d.Parent == nil, d.Ticket // A prompt's run is given its place before it starts.
		if d.Origin != nil {
			s.inherit(*d.Origin)
		}
		s.handOff()
	case events.RunResumed:
		s.placed, s.ticket = true, d.Ticket
		s.handOff()
	case events.SkillIndexed:
		s.skills.indexed = &d
	case events.SkillMatched:
		s.skills.matched = &d
	case events.SkillLoaded:
		s.skills.loaded = append(s.skills.loaded, d)
	case events.StepStart:
		s.spec, s.guide, s.step = d.Spec, cmp.Or(d.Guide, s.guide), step{number: e.Step, began: e.Time, open: true}
		s.beginCall(1, d.Model, d.Claim)
		if d.Repair != "" {
			s.messages, s.repaired = append(s.messages, events.Message{Role: events.RoleUser, Text: d.Repair, Internal: true}), true
		}
	case events.LLMRetry:
		s.fail(d.Failure)
		s.beginCall(d.Attempt, d.Model, d.Claim)
	case events.LLMResponse:
		s.respond(d)
	case events.ContextCompacted:
		s.compact(d)
		s.step.call = s.here()
		s.spend(d.Usage)
	case events.TimerSet:
		s.fail(d.Failure)
		s.timer, s.waiting, s.step.calling = d, true, false
	case events.TimerFired:
		s.waiting = false
		s.handOff()
	case events.ToolRewritten:
		s.update(d.CallID, func(c *call) { c.rewritten = &d })
	case events.ApprovalRequested:
		s.update(d.CallID, func(c *call) { c.request, c.event, c.times.Asked = &d, e.Sequence.Number, e.Time })
	case events.ApprovalResolved:
		s.update(d.CallID, func(c *call) { c.answer, c.times.Answered = &d, e.Time })
		s.answers = append(s.answers, d.Request)
		s.handOff()
	case events.ToolCall:
		s.update(d.CallID, func(c *call) {
			c.release, c.event, c.since, c.times.Released = &d, e.Sequence.Number, s.waitStart(d.Awaits), e.Time
		})
		if d.Awaits != "" {
			s.waits = append(s.waits, d.CallID)
		}
	case events.ToolStart:
		s.update(d.CallID, func(c *call) { c.claim = &d.Claim })
	case events.ToolResult:
		s.settle(d)
		s.handOff()
	case events.CancelRequested:
		s.cancel, s.waiting, s.damage = &d, false, ""
		s.handOff()
	case events.LogDamaged:
		s.noteDamage(e, d)
	case events.StepEnd:
		s.closeStep(d)
	case events.RunEnded:
		s.ended = &d
	}
	if s.placed && s.idle() {
		s.placed, s.left = false, e.Sequence.Number
	}
}

// endsAttempt reports whether the worker that made a model call wrote an event.
// One that takes over does so after downtime, which is not the run's own.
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

func (s *state) handOff() { s.handoff, s.claim = s.last.Sequence.Number, events.Claim{} }

func (s *state) here() mark { return mark{s.last.Sequence.Number, s.last.Time} }

func (s *state) beginCall(attempt int, model string, claim events.Claim) {
	s.step.attempt, s.step.model, s.step.calling, s.step.call = attempt, model, true, s.here()
	s.claim, s.timer = claim, events.TimerSet{}
}

func (s *state) fail(f *events.Failure) {
	if f != nil {
		s.spend(f.Usage)
		s.step.failures = append(s.step.failures, failure{Failure: *f, at: s.last.Time})
		s.step.overflowed = s.step.overflowed || isOverflow(*f) && !f.RetryAt.IsZero()
	}
}

func (s *state) respond(response events.LLMResponse) {
	s.step.response, s.step.responded, s.step.calling = &response, s.last.Time, false
	s.memory.counted, s.memory.countedAt = response.Usage.Input-response.Usage.EstimatedInput, len(s.messages)
	s.spend(response.Usage)
	for _, c := range response.ToolCalls {
		s.step.calls = append(s.step.calls, call{ToolCall: c})
		s.callIDs = append(s.callIDs, c.CallID)
	}
}

func (s *state) spend(usage events.Usage) {
	s.usage, s.step.usage = s.usage.Plus(usage), s.step.usage.Plus(usage)
}

func (s *state) settle(result events.ToolResult) {
	s.update(result.CallID, func(c *call) { c.result, c.times.Ended = &result, s.last.Time })
	s.spend(result.Usage)
	if c := s.call(result.CallID); c != nil && c.release != nil && c.release.ChildRun != "" && result.Status != events.ToolOK {
		s.unfinished = append(s.unfinished, c.release.ChildRun)
	}
	s.taken = s.taken.with(s.call(result.CallID), result)
	if result.Status == events.ToolUnknown {
		s.unknown++
	}
	if result.State != nil {
		s.patches = append(s.patches, result.State)
	}
	if result.Plan != nil {
		s.newPlan = result.Plan
	}
}

// closeStep adds the step to the conversation, with its results in the order of the calls.
func (s *state) closeStep(end events.StepEnd) {
	s.step.open, s.step.calling, s.step.err = false, false, end.Error
	if end.Failure != nil {
		s.spend(end.Failure.Usage)
	}
	if r := s.step.response; r != nil && (r.Text != "" || len(r.ToolCalls) > 0) {
		s.messages = append(s.messages, r.Message())
	}
	var images []events.Attachment
	var longest time.Duration
	for _, c := range s.step.calls {
		if c.result != nil {
			s.messages, s.files = append(s.messages, c.result.Message()), append(s.files, c.fileUses()...)
			images, longest = append(images, c.result.Attachments...), max(longest, c.result.Took)
		}
	}
	s.worked += longest
	// Every provider takes images from the user, and not all from a tool.
	if images != nil {
		s.messages = append(s.messages, events.Message{Role: events.RoleUser, Text: "The tools returned these images.", Attachments: images, Internal: true})
	}
}

// call returns a call of the latest step, or nil.
func (s *state) call(id string) *call {
	for i := range s.step.calls {
		if s.step.calls[i].CallID == id {
			return &s.step.calls[i]
		}
	}
	return nil
}

func (s *state) update(id string, change func(*call)) {
	if c := s.call(id); c != nil {
		change(c)
	}
}

// next makes data the event that follows the last one.
func (s *state) next(data events.Data, now time.Time) events.Event {
	e := s.last
	e.Sequence.Number++
	e.Time, e.Data = now, data
	if data.Type() == events.TypeStepStart {
		e.Step++
	}
	return e
}
