package agents

import (
	"errors"
	"fmt"
	"hash/crc32"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

// slotGrace is how late a turn under a rate limit may be used. Timers that all
// fire at once, after downtime, must not become a burst.
const slotGrace = time.Second

// usableID is a call id that is safe in a header and a terminal.
var usableID = regexp.MustCompile(`^[\w.:|-]{1,128}$`)

// outcome is how a model call ended.
type outcome struct {
	// follows is the number of the log's last event when the call began.
	follows  int
	call     callModel
	response events.LLMResponse
	err      error
}

// slot is a turn under a rate limit, taken when the log ended at follows.
type slot struct {
	follows int
	model   string
	at      time.Time
}

// attempt decides for a step that has no response yet.
func (s *state) attempt(in input) decision {
	switch out := in.outcome; {
	case !s.step.calling && s.spent(in.agent) != "":
		return s.endStep()
	case !s.step.calling:
		return s.retry(in, nil, s.timer.Reason)
	case s.claim != in.claim:
		return s.retry(in, nil, "the worker that was calling the model stopped")
	case in.past == nil:
		return loadPast{}
	case out == nil || out.follows != s.last.Sequence.Number:
		return s.nextCall(in)
	case out.err != nil:
		return s.afterFailure(in, *out)
	case out.call.compaction != nil:
		return write{summarized(out.call, out.response)}
	default:
		out.response.Request = hashOf(out.call)
		return write{s.tidy(out.response)}
	}
}

// nextCall makes the step's model call, once the conversation fits the model.
func (s *state) nextCall(in input) decision {
	model := s.preferred(in.agent)[0]
	if compacted, ok := s.last.Data.(events.ContextCompacted); ok && compacted.Request != "" {
		switch {
		case s.spent(in.agent) != "":
			return s.endStep()
		case model.RequestsPerMinute > 0: // The summary used up the claim's turn.
			return s.retry(in, nil, "the conversation was compacted")
		}
	}
	c := s.frame(in.agent, model, in.past)
	switch err := c.hopeless(); {
	case err != nil && len(s.preferred(in.agent)) > 1: // Another may have the room.
		return s.retry(in, &events.Failure{Model: model.Name(), Fault: string(providers.Overflow), Message: err.Message}, err.Message)
	case err != nil:
		return write{events.StepEnd{Usage: s.step.usage, Error: err}}
	}
	if next := c.compaction(s.step.overflowed); next != nil {
		return next
	}
	return callModel{model: model, request: c.request()}
}

// afterFailure decides after a call that failed. An overflow is tried once more, on
// the same model, if a compaction can make it shorter.
func (s *state) afterFailure(in input, out outcome) decision {
	failed, model := s.failure(in, out), out.call.model
	again := func(f failure) bool { return f.Model == failed.Model && isOverflow(f.Failure) }
	if !isOverflow(failed) || slices.ContainsFunc(s.step.failures, again) || !s.frame(in.agent, model, in.past).canShrink() {
		return s.retry(in, &failed, failed.Message)
	}
	failed.RetryAt = in.now
	return s.throttle(in, model, &failed, events.LLMRetry{
		Attempt: s.step.attempt + 1, Error: failed.Message, Model: model.Name(), Failure: &failed, Claim: in.claim,
	})
}

func isOverflow(f events.Failure) bool { return f.Fault == string(providers.Overflow) }

// latestModel is the place, among an agent's models, of the one that the run called last, or else 0.
func (s *state) latestModel(agent *pinned) int {
	return max(slices.IndexFunc(agent.Models, named(s.step.model)), 0)
}

// preferred returns the agent's models in the order to try them. The latest one
// called comes first, so a run stays with the fallback that answered it.
func (s *state) preferred(agent *pinned) []events.ModelSpec {
	i := s.latestModel(agent)
	uncountable := func(m events.ModelSpec) bool { return m.Price == nil && s.budget(agent).Dollars > 0 }
	return slices.DeleteFunc(slices.Concat(agent.Models[i:], agent.Models[:i]), uncountable)
}

// failure applies the retry policy to a call that just failed.
func (s *state) failure(in input, out outcome) events.Failure {
	model := out.call.model
	failed := events.Failure{Model: model.Name(), Message: model.Name() + ": " + text.Cut(out.err.Error(), 4000), Request: hashOf(out.call)}
	failed.Usage = out.response.Usage
	if classified, ok := errors.AsType[*providers.Error](out.err); ok {
		failed.Fault, failed.RetryAfter = string(classified.Fault), classified.RetryAfter
	}
	count, since := s.failuresOf(model.Name(), in.now)
	// Jitter from the run's id spreads runs apart, and is the same on a replay.
	jitter := float64(crc32.ChecksumIEEE(fmt.Append(nil, s.first.Run, s.last.Sequence))) / (1 << 32)
	if pause, again := providers.Backoff(out.err, count+1, model.RetryFor-in.now.Sub(since), jitter); again {
		failed.RetryAt = in.now.Add(pause)
	}
	return failed
}

// failuresOf counts a model's logged failures in this step, and says when they began.
func (s *state) failuresOf(model string, now time.Time) (count int, since time.Time) {
	since = now
	for _, f := range slices.Backward(s.step.failures) {
		if f.Model == model {
			count, since = count+1, f.at
		}
	}
	return count, since
}

// retry goes on to the model that can be called soonest: one that has not failed
// in this step, else the first whose pause is over. With none left, the step fails.
func (s *state) retry(in input, failed *events.Failure, reason string) decision {
	latest := map[string]events.Failure{}
	for _, f := range s.step.failures {
		latest[f.Model] = f.Failure
	}
	if failed != nil {
		latest[failed.Model] = *failed
	}
	models := slices.DeleteFunc(s.preferred(in.agent), func(m events.ModelSpec) bool {
		f, hasFailed := latest[m.Name()]
		return hasFailed && f.RetryAt.IsZero()
	})
	if len(models) == 0 {
		return s.giveUp(in, latest, failed)
	}
	if s.spentBy(failed, in.agent) {
		return write{events.StepEnd{Usage: s.stepUsage(failed), Failure: failed}}
	}
	model := slices.MinFunc(models, func(a, b events.ModelSpec) int {
		return latest[a.Name()].RetryAt.Compare(latest[b.Name()].RetryAt)
	})
	// A timer that has fired is proof of the time, even if this worker's clock is behind.
	if at := latest[model.Name()].RetryAt; at.After(in.now) && at.After(s.timer.Until) {
		return write{events.TimerSet{Until: at, Reason: reason, Failure: failed}}
	}
	if n := len(s.step.failures); failed == nil && s.timer.SlotFor != "" && n > 0 {
		reason = s.step.failures[n-1].Message
	}
	return s.throttle(in, model, failed, events.LLMRetry{
		Attempt: s.step.attempt + 1, Error: reason, Model: model.Name(), Failure: failed, Claim: in.claim,
	})
}

// stepUsage is the step's, with that of a failure that is not yet in the log.
func (s *state) stepUsage(failed *events.Failure) events.Usage {
	if failed == nil {
		return s.step.usage
	}
	return s.step.usage.Plus(failed.Usage)
}

func (s *state) giveUp(in input, latest map[string]events.Failure, last *events.Failure) decision {
	var messages []string
	source := events.SourceMemory
	for _, model := range in.agent.Models {
		f, tried := latest[model.Name()]
		if !tried {
			continue
		}
		count, since := s.failuresOf(f.Model, in.now)
		if last != nil && last.Model == f.Model {
			count++
		}
		if count > 1 {
			f.Message += fmt.Sprintf(" (tried %d times in %s)", count, in.now.Sub(since).Round(time.Second))
		}
		if messages = append(messages, f.Message); !isOverflow(f) {
			source = events.SourceProvider
		}
	}
	message := strings.Join(messages, "; ")
	switch called := last != nil && last.Request != ""; {
	case called && in.outcome.call.compaction != nil:
		message += "; that was the call for a summary of the session, which memory.strategy: trim does without"
	case called && source == events.SourceMemory:
		message += "; compacting did not make it fit, so check the model's context_window, or send less"
	}
	return write{events.StepEnd{Usage: s.stepUsage(last), Error: &events.Error{Source: source, Message: message}, Failure: last}}
}

// throttle writes the event that claims a model call, once the provider's rate limit allows.
func (s *state) throttle(in input, model events.ModelSpec, failed *events.Failure, claim events.Data) decision {
	switch slot := in.slot; {
	case model.RequestsPerMinute == 0, s.timer.SlotFor == model.Name() && in.now.Sub(s.timer.Until) < slotGrace:
		return write{claim}
	case slot == nil || slot.follows != s.last.Sequence.Number || slot.model != model.Name() || in.now.Sub(slot.at) >= slotGrace:
		return reserve{model}
	case slot.at.After(in.now):
		reason := fmt.Sprintf("the provider %s takes %d requests a minute", model.Provider, model.RequestsPerMinute)
		return write{events.TimerSet{Until: slot.at, Reason: reason, Failure: failed, SlotFor: model.Name(), PerMinute: model.RequestsPerMinute}}
	default:
		return write{claim}
	}
}

// tidy makes a response keep the log's promises, whatever the provider sent.
func (s *state) tidy(response events.LLMResponse) events.LLMResponse {
	calls, taken := []events.ToolCall{}, map[string]bool{}
	for _, c := range response.ToolCalls {
		id := c.CallID
		for n := len(s.callIDs) + len(calls) + 1; !usableID.MatchString(id) || slices.Contains(s.callIDs, id) || taken[id]; n++ {
			id = fmt.Sprintf("call_%d", n)
		}
		arguments := c.RawArguments
		if arguments == "" {
			arguments = string(c.Arguments)
		}
		calls, taken[id] = append(calls, events.NewToolCall(id, c.Name, arguments)), true
	}
	switch {
	case response.Finish == events.FinishFiltered && len(calls) > 0:
		calls, response.Opaque = calls[:0], nil
	case response.Finish == events.FinishFiltered, response.Finish == events.FinishLength:
	case len(calls) > 0:
		response.Finish = events.FinishToolCalls
	default:
		response.Finish = events.FinishStop
	}
	response.ToolCalls = calls
	return response
}
