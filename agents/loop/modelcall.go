package loop

import (
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

// decideModelCall decides for a step that has no response yet. Each attempt is claimed by an
// event, step.start or llm.retry, before it is made. So a worker that finds a claim that is
// not its own knows that the call was interrupted, and logs an attempt of its own.
func decideModelCall(s *State, in Input) Decision {
	out := in.Outcome
	switch {
	case !s.step.calling && exhaustedLimit(s, in.Agent) != "":
		return endStep(s)
	case !s.step.calling: // The timer for the next attempt has fired.
		if next := endStepForSteering(s, in); next != nil {
			return next
		}
		return retryOrFallBack(s, in, nil, s.timer.Reason)
	case s.claim != in.Claim:
		return retryOrFallBack(s, in, nil, "the worker that was calling the model stopped")
	case in.History == nil:
		return LoadHistory{}
	case out == nil || out.Call.follows != s.Last.Sequence.Number:
		return buildModelCall(s, in)
	case out.Call.compaction != nil && (out.Err == nil || isIncomplete(out.Err)):
		return Append{summarized(out.Call, out.Response)}
	case out.Err != nil, out.Call.probe:
		return afterFailure(s, in, *out)
	default:
		response := normalizeResponse(s, in.Agent, out.Response)
		response.Request, response.Withheld = requestHash(out.Call), false
		if out.Call.Withhold {
			response = withhold(response)
		}
		return Append{response}
	}
}

// buildModelCall returns the step's model call, or first a compaction if the conversation does not fit the model.
func buildModelCall(s *State, in Input) Decision {
	models := modelsInOrder(s, in.Agent)
	model := models[0]
	builder := newRequestBuilder(s, in.Agent, model, in.History)
	if builder.compactOnly && len(builder.requestedCuts()) == 0 {
		return endStep(s)
	}
	if compacted, ok := s.Last.Data.(events.ContextCompacted); ok && compacted.Request != "" {
		switch {
		case exhaustedLimit(s, in.Agent) != "":
			return endStep(s)
		case model.RequestsPerMinute > 0: // The call for the summary used up the reservation.
			return retryOrFallBack(s, in, nil, "the conversation was compacted")
		}
	}
	tooLarge := builder.checkSize()
	switch {
	case tooLarge != nil && len(models) > 1: // A fallback may have a larger window.
		return retryOrFallBack(s, in, &events.Failure{Model: model.Name(), Fault: string(providers.Overflow), Message: tooLarge.Message}, tooLarge.Message)
	case tooLarge != nil:
		return Append{events.StepEnd{Usage: s.step.usage, Error: tooLarge}}
	}
	next := builder.next(s.step.overflowed)
	call, isCall := next.(CallModel)
	if !isCall {
		return next
	}
	if call.Model.Name() != model.Name() { // The claim reserved a call of the step's own model, and not of memory.model.
		if wait := awaitRate(s, in, call.Model, s.step.reserved, nil); wait != nil {
			return wait
		}
	}
	call.Withhold = !call.IsInternal() && needsCheck(s, in)
	call.Attempt, call.Work, call.follows = s.step.attempt, Work{Attempt: s.step.callStart.number}, s.Last.Sequence.Number
	return call
}

// next returns a repair's probe, a compaction or the step's own call, whichever is due.
func (b requestBuilder) next(overflowed bool) Decision {
	tried := b.repairs
	switch {
	case tried.isProbing():
		return b.probeCall(tried.refusal, tried.all[len(tried.all)-1].Limit)
	case tried.last == events.RepairDrop && b.canDrop():
		return Append{b.dropped()}
	}
	if compaction := b.compaction(overflowed); compaction != nil {
		return compaction
	}
	return CallModel{Model: b.model, Request: b.request()}
}

// afterFailure decides after a call that failed, or a probe. A request that can be repaired is sent again at once.
func afterFailure(s *State, in Input, out ModelOutcome) Decision {
	failed := describeFailure(s, in, out)
	if out.predatesRepairs {
		return compactOnce(s, in, out.Call.Model, failed)
	}
	failed.Repair = planRepair(s, in, out, !failed.RetryAt.IsZero())
	switch {
	case isRepaired(failed):
		failed.RetryAt = in.Now
	case failed.Repair != nil: // No repair is left, and waiting does not change the request.
		failed.RetryAt = time.Time{}
	}
	return retryOrFallBack(s, in, &failed, failed.Message)
}

// compactOnce is how a failure was handled before there were repairs, and is kept to verify
// those logs. An overflow was tried once more, if a compaction could make it shorter.
func compactOnce(s *State, in Input, model events.ModelSpec, failed events.Failure) Decision {
	again := func(f failure) bool { return f.Model == failed.Model && isOverflow(f.Failure) }
	if !isOverflow(failed) || slices.ContainsFunc(s.step.failures, again) || !newRequestBuilder(s, in.Agent, model, in.History).canShrink() {
		return retryOrFallBack(s, in, &failed, failed.Message)
	}
	failed.RetryAt = in.Now
	return throttle(s, in, model, &failed, events.LLMRetry{
		Attempt: s.step.attempt + 1, Error: failed.Message, Model: model.Name(), Failure: &failed, Claim: in.Claim,
	})
}

func isIncomplete(err error) bool {
	failed, ok := errors.AsType[*providers.Error](err)
	return ok && failed.Fault == providers.Incomplete
}

func isOverflow(f events.Failure) bool { return f.Fault == string(providers.Overflow) }

func isUnavailable(f events.Failure) bool { return f.Fault == string(providers.Unavailable) }

// describeFailure applies the retry policy to a call that just failed. RetryAt stays zero if
// the model is not to be tried again in this step.
func describeFailure(s *State, in Input, out ModelOutcome) events.Failure {
	model := out.Call.Model
	failed := events.Failure{Model: model.Name(), Request: requestHash(out.Call), Usage: out.Response.Usage}
	if out.isAcceptedProbe() {
		failed.Fault, failed.Message = events.FaultProbe, model.Name()+" accepts a test request without the session's history"
		return failed
	}
	failed.Message = model.Name() + ": " + text.Cut(out.Err.Error(), 4000)
	if classified, ok := errors.AsType[*providers.Error](out.Err); ok {
		failed.Fault, failed.RetryAfter = string(classified.Fault), classified.RetryAfter
	}
	count, since := s.step.failuresOf(model.Name(), in.Now)
	// Jitter from the run's id spreads runs apart, and is the same on a replay.
	jitter := float64(crc32.ChecksumIEEE(fmt.Append(nil, s.First.Run, s.Last.Sequence))) / (1 << 32)
	if pause, again := providers.Backoff(out.Err, count+1, model.RetryFor-in.Now.Sub(since), jitter); again {
		failed.RetryAt = in.Now.Add(pause)
	}
	return failed
}

// retryOrFallBack goes on to the model that can be called soonest: one that has not failed in
// this step, or else the first whose backoff is over. With none left, the step fails.
// failed is the failure that led here, if it is not yet in the log.
func retryOrFallBack(s *State, in Input, failed *events.Failure, reason string) Decision {
	latest := map[string]events.Failure{}
	for _, f := range s.step.failures {
		latest[f.Model] = f.Failure
	}
	if failed != nil {
		latest[failed.Model] = *failed
	}
	maps.DeleteFunc(latest, func(_ string, f events.Failure) bool { return isRepaired(f) })
	models := slices.DeleteFunc(modelsInOrder(s, in.Agent), func(m events.ModelSpec) bool {
		f, hasFailed := latest[m.Name()]
		return hasFailed && f.RetryAt.IsZero()
	})
	if len(models) == 0 {
		return failStep(s, in, latest, failed)
	}
	if exhaustedBy(s, failed, in.Agent) {
		return Append{events.StepEnd{Usage: s.step.usageWith(failed), Failure: failed}}
	}
	if latest[models[0].Name()].Fault == string(providers.Incomplete) {
		models = models[:1] // The model is up, and its few retries come before any fallback.
	}
	model := slices.MinFunc(models, func(a, b events.ModelSpec) int {
		return latest[a.Name()].RetryAt.Compare(latest[b.Name()].RetryAt)
	})
	// A timer that has fired is proof of the time, even if this worker's clock is behind.
	if at := latest[model.Name()].RetryAt; at.After(in.Now) && at.After(s.timer.Until) {
		return Append{events.TimerSet{Until: at, Reason: reason, Failure: failed}}
	}
	if n := len(s.step.failures); failed == nil && s.timer.ReservedFor != "" && n > 0 {
		reason = s.step.failures[n-1].Message
	}
	return throttle(s, in, model, failed, events.LLMRetry{
		Attempt: s.step.attempt + 1, Error: reason, Model: model.Name(), Failure: failed, Claim: in.Claim,
	})
}

// failStep ends a step in which every model has failed, with each one's latest failure.
func failStep(s *State, in Input, latest map[string]events.Failure, last *events.Failure) Decision {
	var messages []string
	source := events.SourceMemory
	for _, model := range in.Agent.Models {
		f, tried := latest[model.Name()]
		if !tried {
			continue
		}
		count, since := s.step.failuresOf(f.Model, in.Now)
		if last != nil && last.Model == f.Model {
			count++
		}
		if count > 1 {
			f.Message += fmt.Sprintf(" (tried %d times in %s)", count, in.Now.Sub(since).Round(time.Second))
		}
		messages = append(messages, f.Message)
		if !isOverflow(f) {
			source = events.SourceProvider
		}
	}
	message := strings.Join(messages, "; ")
	called := last != nil && last.Request != ""
	switch {
	case called && in.Outcome.Call.Request.Compaction:
		message += "; that was the call for a summary of the session, which memory.strategy: trim does without"
	case called && last.Repair != nil:
		message += "; " + newRequestBuilder(s, in.Agent, in.Outcome.Call.Model, in.History).adviceOn(*last)
	case called && source == events.SourceMemory:
		message += "; compacting did not make it fit, so check the model's context_window, or send less"
	}
	return Append{events.StepEnd{Usage: s.step.usageWith(last), Error: &events.Error{Source: source, Message: message}, Failure: last}}
}

// modelsInOrder returns the agent's models in the order to try them. The latest one called
// comes first, so a run stays with the fallback that answered it. Under a budget in dollars,
// those with no price are left out.
func modelsInOrder(s *State, agent *PinnedAgent) []events.ModelSpec {
	i := latestModel(s, agent)
	uncountable := func(m events.ModelSpec) bool { return isUncountable(s, agent, m) }
	return slices.DeleteFunc(slices.Concat(agent.Models[i:], agent.Models[:i]), uncountable)
}

// latestModel is the index, among an agent's models, of the one that the run called last, or else 0.
func latestModel(s *State, agent *PinnedAgent) int {
	return max(slices.IndexFunc(agent.Models, func(m events.ModelSpec) bool { return m.Name() == s.step.model }), 0)
}

// safeCallID matches a call id that is safe in a header and a terminal.
var safeCallID = regexp.MustCompile(`^[\w.:|-]{1,128}$`)

// normalizeResponse makes a response keep the log's promises, whatever the provider sent:
// call ids are safe and unique in the run, and the finish reason agrees with the calls.
func normalizeResponse(s *State, agent *PinnedAgent, response events.LLMResponse) events.LLMResponse {
	calls, taken := []events.ToolCall{}, map[string]bool{}
	for _, c := range response.ToolCalls {
		id := c.CallID
		for n := len(s.transcript.callIDs) + len(calls) + 1; !safeCallID.MatchString(id) || slices.Contains(s.transcript.callIDs, id) || taken[id]; n++ {
			id = fmt.Sprintf("call_%d", n)
		}
		arguments := c.RawArguments
		if arguments == "" {
			arguments = string(c.Arguments)
		}
		call := events.NewToolCall(id, c.Name, arguments)
		if object, ok := agent.unwrap(call.RawArguments); ok {
			call.Arguments = object // Later requests then show the model the call that ran.
		}
		calls, taken[id] = append(calls, call), true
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
