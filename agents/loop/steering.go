package loop

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Under when_busy: steer, a run looks in its session's inbox before each step, after each backoff, and
// before it would end with an answer. It logs each prompt that it takes as run.steered, so its own guarded
// log says which prompts it has. One that comes after the last look is still in the inbox, and runs next.
//
// A prompt that was taken has joined the run. It still has a run of its own, so that its id, its
// reply and its waiters work as they do for any prompt. That run waits, and then repeats the other's end.

// ReadSteering asks for the prompts in the session's inbox that the run can take, oldest first.
type ReadSteering struct {
	// After is the sequence of the latest prompt that the run has, and Taken how many it has besides its own.
	After uint64
	Taken int
	// call is the number of the event that began the run's latest model call. An answer is stale once another has begun.
	call int
}

// Steering answers [ReadSteering].
type Steering struct {
	For     ReadSteering
	Prompts []events.RunSteered
}

// ReadJoinedEnd asks for the run.ended of the run that this one's prompt joined.
type ReadJoinedEnd struct{ Run string }

func (ReadSteering) isDecision()  {}
func (ReadJoinedEnd) isDecision() {}

// steering is what a run's log says of the prompts that joined it.
type steering struct {
	// runs is their own runs, and lastSeq the sequence of the latest prompt.
	runs    []string
	lastSeq uint64
	// unanswered is those that came after the model's latest response.
	unanswered []events.RunSteered
}

func (st *steering) add(prompt events.RunSteered) {
	st.runs, st.lastSeq, st.unanswered = append(st.runs, prompt.Run), prompt.PromptSeq, append(st.unanswered, prompt)
}

// takeSteering returns nil once the run has all the prompts that it can take before its next step.
// A run with no budget for that step takes none, so that they run with budgets of their own.
func takeSteering(s *State, in Input) Decision {
	if !in.Agent.Steer || s.Started.Parent != nil || exhaustedLimit(s, in.Agent) != "" {
		return nil
	}
	if call := s.step.callStart.number; in.Steering == nil || in.Steering.For.call != call {
		return ReadSteering{After: cmp.Or(s.steering.lastSeq, s.Started.PromptSeq), Taken: len(s.steering.runs), call: call}
	}
	for _, prompt := range in.Steering.Prompts {
		if !HasTaken(s, prompt.Run) {
			return Append{prompt}
		}
	}
	return nil
}

// endStepForSteering ends a step whose backoff is over if a prompt waits to join, and otherwise returns nil.
// Prompts join only between steps. A retry would have the model act on what its user has since taken back.
func endStepForSteering(s *State, in Input) Decision {
	if s.step.number >= in.Agent.MaxSteps {
		return nil
	}
	next := takeSteering(s, in)
	if _, joins := next.(Append); joins {
		return endStep(s)
	}
	return next
}

// HasTaken reports whether the prompt of a run is this run's own, or has joined it.
func HasTaken(s *State, run string) bool {
	return run == s.First.Run || slices.Contains(s.steering.runs, run)
}

// CanSteer reports whether a prompt, given as the run.started that it would have, can join a run.
// It must ask for the same settings, since a run cannot change them, and to ignore a narrower list
// of tools, say, would give the prompt more than it asked for.
func CanSteer(s *State, agent *PinnedAgent, history *events.View, prompt events.RunStarted) bool {
	if prompt.Follows != "" {
		return false // It may branch the session.
	}
	if prompt.Compact {
		return false // It asks for a compaction of its own, and has nothing to tell the model.
	}
	if lacksVision(agent.Models[0]) && slices.ContainsFunc(prompt.Attachments, isImage) {
		return false // Its own run tells its sender.
	}
	if state := s.SessionState(history); prompt.State != nil && !text.SameJSON(state, text.ApplyPatch(state, prompt.State)) {
		return false
	}
	now := sections(s, history)
	if !maps.Equal(now, sections(&State{Started: prompt}, &events.View{Standing: events.Standing{Sections: now}})) {
		return false
	}
	return prompt.PromptModel == s.Started.PromptModel && text.SameJSON(settingsOf(prompt), settingsOf(s.Started))
}

// settingsOf returns a prompt's options, less those in which a steering prompt may differ. So an
// option that is added later must be the same until it is listed here.
func settingsOf(prompt events.RunStarted) json.RawMessage {
	options := prompt.PromptOptions
	options.Labels, options.Trigger, options.Attachments, options.State, options.Sections = nil, nil, nil, nil, nil
	options.History, options.Follows = nil, "" // The run has the conversation so far.
	encoded, _ := json.Marshal(options)        // They were read as JSON.
	return encoded
}

// JoinedStarts returns the first events of the runs that the latest steering prompts must have, without
// their chains of triggers. Those of earlier prompts were stored before the model call that answered them.
func JoinedStarts(s *State) []events.Event {
	var firsts []events.Event
	for _, p := range s.steering.unanswered {
		ref := s.First.Ref
		ref.Run = p.Run
		firsts = append(firsts, events.Event{Ref: ref, TraceParent: p.TraceParent, Data: events.RunStarted{
			Input: p.Input, PromptID: p.PromptID, PromptSeq: p.PromptSeq, PromptTime: p.PromptTime, Reply: p.Reply, Joined: s.First.Run,
			Model: s.Started.Model, PromptOptions: events.PromptOptions{Caller: s.Started.Caller, Labels: p.Labels, Trigger: p.Trigger},
		}})
	}
	return firsts
}

// DecideJoinedTurn says what follows when a session comes to a prompt that joined an earlier run,
// which has therefore ended. The event is a hand-off, whose holder ends the prompt's run and replies.
func DecideJoinedTurn(s *State) Decision {
	if s.Last.Type() != events.TypeRunStarted {
		return Ack{}
	}
	return Append{events.RunResumed{}}
}

// decideJoined is [Decide] for the run of a prompt that joined another.
func decideJoined(s *State, in Input) Decision {
	switch {
	case s.Last.Type() == events.TypeRunStarted:
		return Park{} // Its session resumes it.
	case in.JoinedEnd == nil:
		return ReadJoinedEnd{s.Started.Joined}
	}
	ended := *in.JoinedEnd
	ended.Usage, ended.UnknownCalls = events.Usage{}, 0 // Totals must count them once.
	ended.Joined = s.Started.Joined
	return Append{ended}
}

// How much steering stays in view, word for word, once a compaction has hidden its part of the turn.
const (
	keptSteering       = 5
	keptSteeringTokens = 2000
)

// latestSteering returns the latest steering prompts among some hidden messages. They change the
// turn's task, so the model would otherwise go on with the prompt as it first was.
func latestSteering(hidden []events.Message) (kept []events.Message) {
	for _, m := range slices.Backward(hidden) {
		if !m.Steering {
			continue
		}
		if len(kept) == keptSteering || tokensOf(m)+tokensOf(kept...) > keptSteeringTokens {
			break
		}
		kept = append(kept, m)
	}
	slices.Reverse(kept)
	return kept
}

// withoutLastSteering returns messages without the steering prompts that they end with.
func withoutLastSteering(messages []events.Message) []events.Message {
	for len(messages) > 0 && messages[len(messages)-1].Steering {
		messages = messages[:len(messages)-1]
	}
	return messages
}
