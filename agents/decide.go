package agents

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
)

// input is what a worker knows that the log does not. Time and the outcomes of
// I/O come in here, which keeps the decisions pure.
type input struct {
	now time.Time
	// handoff is the number of the delivered event, and claim names the delivery.
	handoff int
	claim   events.Claim
	// agent is the pinned agent, or the one to pin. If there is none, unresolved says why.
	agent      *pinned
	unresolved error
	// past is the session before the run, once it is loaded.
	past *events.View
	// guide is the workspace's AGENTS.md, once it is read.
	guide *string
	// rewrites says that there is middleware for arguments, and rewritten is its latest work.
	rewrites  bool
	rewritten *events.ToolRewritten
	// warnings is those of the latest call that needed a look.
	warnings *callWarnings
	// skillPlan and skillUse are what the skills on this worker's disk gave.
	skillPlan *skillPlan
	skillUse  *skillUse
	// outcome is how this delivery's latest model call ended.
	outcome *outcome
	// slot is this delivery's turn under a rate limit.
	slot *slot
}

// callWarnings is what a person must be told before a call runs, which may be nothing.
type callWarnings struct {
	callID string
	all    []string
}

// A decision is the next thing for a worker to do.
type decision interface{ isDecision() }

type (
	// write appends an event.
	write struct{ data events.Data }
	// loadAgent fetches the pinned agent, or resolves one if hash is empty.
	loadAgent struct{ hash string }
	// loadPast fetches the session as it stood before the run.
	loadPast struct{}
	// planSkills looks at the skills, for those that the run begins with.
	planSkills struct{}
	// useSkills answers a call of a skill tool.
	useSkills struct{ call events.ToolCall }
	// rewrite passes a call's arguments through middleware.
	rewrite struct{ call events.ToolCall }
	// findWarnings asks a call's tool, and the logs of the run's lineage, whether it needs approval.
	// It has the call as the model made it, and the arguments that the tool would get.
	findWarnings struct {
		events.ToolCall
		arguments json.RawMessage
	}
	// readGuide reads the workspace's AGENTS.md.
	readGuide struct{}
	// callModel makes a call under the step's latest claim: the step's own, or
	// one for the summary that a compaction needs.
	callModel struct {
		model      events.ModelSpec
		request    providers.Request
		compaction *events.ContextCompacted
		// summaryTokens is the most of the answer that the compaction keeps.
		summaryTokens int
	}
	// callTool runs the delivered call.
	callTool struct{ call call }
	// reserve takes a turn under a rate limit.
	reserve struct{ model events.ModelSpec }
	// park schedules timers, registers waits, starts or cancels sub-agents, and
	// acknowledges. Any of them may have been done before.
	park struct {
		timers   []timer
		waits    []kv.Wait
		children []events.Event
	}
	// queue takes a ticket for one of the agent's places, and acknowledges.
	queue struct{}
	// hold keeps a ticket unacknowledged, since its run is at work.
	hold struct{}
	// finish answers, moves the session on, and acknowledges.
	finish struct{}
	// rest acknowledges: a stored event will bring the run back.
	rest struct{}
	// yield leaves the message, unacknowledged, to the later delivery that took it over.
	yield struct{}
	// refuse turns down a request to control the run.
	refuse struct{ err error }
)

// timer is when to come back to the event with a number.
type timer struct {
	number int
	at     time.Time
}

func (write) isDecision()        {}
func (loadAgent) isDecision()    {}
func (callModel) isDecision()    {}
func (callTool) isDecision()     {}
func (reserve) isDecision()      {}
func (queue) isDecision()        {}
func (hold) isDecision()         {}
func (planSkills) isDecision()   {}
func (useSkills) isDecision()    {}
func (park) isDecision()         {}
func (readGuide) isDecision()    {}
func (loadPast) isDecision()     {}
func (rewrite) isDecision()      {}
func (findWarnings) isDecision() {}
func (refuse) isDecision()       {}
func (finish) isDecision()       {}
func (rest) isDecision()         {}
func (yield) isDecision()        {}

// decide says what the holder of a hand-off does next.
func (s *state) decide(in input) decision {
	switch {
	case in.handoff != s.handoff:
		return rest{} // Otherwise each of several parallel results would begin the next step.
	case s.ended != nil:
		return finish{}
	case s.claim.Delivery > in.claim.Delivery, in.outcome != nil && s.claim != in.claim:
		return yield{}
	case s.cancel != nil:
		return s.windDown()
	case s.started.Cancelled != nil:
		return write{*s.started.Cancelled}
	case s.started.Refused != "":
		return s.reject(s.started.Refused)
	case s.waiting:
		return park{timers: []timer{{s.last.Sequence.Number, s.timer.Until}}}
	case s.spec == "" && in.unresolved != nil:
		return s.reject(in.unresolved.Error())
	case in.agent == nil, s.spec != "" && s.spec != in.agent.hash:
		return loadAgent{s.spec}
	case in.agent.MaxRunning > 0 && !s.placed && !s.idle():
		return queue{}
	case !s.step.open:
		return s.betweenSteps(in)
	case s.step.response == nil:
		return s.attempt(in)
	default:
		return s.runCalls(in)
	}
}

func (s *state) betweenSteps(in input) decision {
	repair, guide := "", ""
	switch agent, response := in.agent, s.step.response; {
	case s.step.number == 0:
		if next := s.admitState(in.past); next != nil {
			return next
		}
		if next := s.takeUpSkills(in.skillPlan, in.now); next != nil {
			return next
		}
		if err := s.admit(agent); err != nil {
			return s.reject(err.Error())
		}
		if in.guide == nil {
			return readGuide{}
		}
		guide = *in.guide
	case s.step.err != nil:
		return s.end(events.RunEnded{Status: events.StatusError, Error: s.step.err})
	case response == nil: // The budget ran out between attempts.
	case len(response.ToolCalls) == 0:
		ended, fault := s.conclude(agent)
		if fault == nil || s.repaired || s.step.number >= agent.MaxSteps {
			return s.end(ended)
		}
		repair = fmt.Sprintf("Your answer was not accepted: %v. Answer again, with only JSON that is valid against the schema.", fault)
	case s.step.number >= agent.MaxSteps:
		return s.end(events.RunEnded{Status: events.StatusMaxSteps})
	}
	if limit := s.spent(in.agent); limit != "" {
		return s.end(events.RunEnded{Status: events.StatusOverBudget, Spent: limit})
	}
	model := s.preferred(in.agent)[0]
	return s.throttle(in, model, nil, events.StepStart{Spec: in.agent.hash, Model: model.Name(), Repair: repair, Guide: guide, Claim: in.claim})
}

// windDown closes what a cancel left open, so that the history stays valid.
func (s *state) windDown() decision {
	if !s.step.open {
		return s.end(s.cancelled())
	}
	children := false
	for _, c := range s.step.calls {
		switch {
		case c.result != nil:
		case c.release != nil && c.release.ChildRun != "":
			children = true // It is cancelled in turn, and reports what it spent.
		default:
			return write{s.cutShort(c)}
		}
	}
	if children {
		return s.park()
	}
	return s.endStep()
}

func (s *state) endStep() decision { return write{events.StepEnd{Usage: s.step.usage}} }

func (s *state) end(ended events.RunEnded) decision {
	ended.Usage, ended.UnknownCalls = s.usage, s.unknown
	if s.step.response != nil {
		ended.Output = s.step.response.Text
	}
	return write{ended}
}

// reject ends a run whose prompt cannot be run.
func (s *state) reject(message string) decision {
	return s.end(events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourcePrompt, Message: message}})
}
