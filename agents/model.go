package agents

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

// callModel makes one attempt, and publishes its chunks. Its error is the worker's; the model's is in the outcome.
func (w *Worker) callModel(ctx context.Context, s *loop.State, in loop.Input, call loop.CallModel) (*loop.ModelOutcome, error) {
	ctx, _ = w.startSpan(ctx, s.First, call.Work)
	req, agent := call.Request, in.Agent
	req.Run, req.State = s.First.Ref, s.SessionState(in.History)
	if agent.Stream && (call.IsInternal() || call.Withhold) {
		req.OnDelta = func(providers.Delta) {} // It is no part of the answer, or nobody may see it yet.
	} else if agent.Stream {
		chunks := w.bus.Runs.Chunks(ctx, s.Last)
		defer chunks.Close()
		attempt, restarted := call.Attempt, false
		req.OnDelta = func(d providers.Delta) {
			// Only llm.retry can void chunks, so a retry inside middleware goes on without them.
			restarted = restarted || d.Restart
			if !restarted {
				chunks.Write(events.LLMChunk{Attempt: attempt, Text: d.Text, Reasoning: d.Reasoning, ToolCall: d.ToolCall})
			}
		}
	}
	out := &loop.ModelOutcome{Call: call}
	out.Response, out.Err = w.generate(ctx, call.Model, req)
	if out.Err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return out, w.holdAnswer(s, out)
}

func (w *Worker) generate(ctx context.Context, model events.ModelSpec, req providers.Request) (response events.LLMResponse, err error) {
	defer w.recoverPanic("provider", &err)
	return Generate(ctx, w.config.Catalog.models, model, req)
}

// Generate makes one attempt at a model call as a run does: it refuses an answer that is not whole, and
// estimates any usage that the provider does not report. The response has the usage even beside an error.
func Generate(ctx context.Context, models *providers.Registry, model events.ModelSpec, req providers.Request) (events.LLMResponse, error) {
	var stream loop.UsageMeter
	if onDelta := req.OnDelta; onDelta != nil {
		req.OnDelta = func(d providers.Delta) {
			stream.Add(d)
			onDelta(d)
		}
	}
	response, err := models.Generate(ctx, model, req)
	if err == nil {
		err = checkComplete(response)
	}
	response.Usage = stream.Usage(model, req, response, err)
	return response, err
}

// checkComplete refuses an answer that is empty, or that stopped for an unknown reason. Keel's
// providers do so themselves, but a program's own provider or middleware may not.
func checkComplete(response events.LLMResponse) error {
	incomplete := func(what string) error {
		return &providers.Error{Fault: providers.Incomplete, Message: what + " (ask again in other words, or give the agent a fallback)"}
	}
	switch response.Finish {
	case events.FinishLength, events.FinishFiltered:
		return nil
	case "", events.FinishStop, events.FinishToolCalls:
		if len(response.ToolCalls) == 0 && strings.TrimSpace(response.Text) == "" {
			return incomplete("the model stopped without an answer")
		}
		return nil
	default:
		return incomplete(fmt.Sprintf("the answer ended with the reason %q, which is not known to mean that it is whole", text.Line(string(response.Finish), 40)))
	}
}

// partialTimeout bounds the read of a cut answer's chunks.
const partialTimeout = 5 * time.Second

// loadPartial reads what a model call had streamed, in whichever process it ran, and estimates its
// usage. Chunks may be lost, so a failure to read them does not keep the run from ending.
func (w *Worker) loadPartial(r *run, s *loop.State, next loop.LoadPartial) *loop.Partial {
	ctx, cancel := context.WithTimeout(w.lifetime, partialTimeout)
	defer cancel()
	streamed, err := w.bus.Runs.StreamedText(ctx, s.First.Ref, next.Follows, events.MaxPartial)
	if err != nil {
		w.log.Warn("could not read all of an answer that was cut off", "run", s.First.Run, "error", err)
	}
	partial := &loop.Partial{For: next, Text: streamed}
	if streamed == "" || s.Cancel == nil {
		return partial
	}
	agent, agentErr := w.pins.load(ctx, s.Spec)
	history, historyErr := w.history(r, s)
	if err := errors.Join(agentErr, historyErr); err != nil {
		w.log.Warn("could not count the usage of a call that was cancelled", "run", s.First.Run, "error", err)
		return partial
	}
	partial.Usage = loop.CancelledUsage(s, agent, history, streamed)
	return partial
}

// Generate makes one attempt at a model call outside any run, within the provider's rate limit.
// An empty name means the default agent's model, or else the first agent's. Nothing is stored.
// A provider's error is wrapped, with the model's name.
func (w *Worker) Generate(ctx context.Context, name, system, prompt string) (response events.LLMResponse, err error) {
	model, err := w.config.Catalog.model(name)
	if err != nil {
		return response, err
	}
	if model.RequestsPerMinute > 0 {
		at, err := w.store.ReserveRate(ctx, model.Provider, loop.RateInterval(model.RequestsPerMinute))
		if err == nil {
			err = bus.Pause(ctx, time.Until(at))
		}
		if err != nil {
			return response, err
		}
	}
	req := providers.Request{
		Messages: []events.Message{{Role: events.RoleUser, Text: prompt}},
		OnDelta:  func(providers.Delta) {}, // Streamed as a run is, so that it tests the same path.
	}
	if system != "" {
		req.System = []string{system}
	}
	response, err = w.generate(ctx, model, req)
	if err != nil {
		return response, fmt.Errorf("%s: %w", model.Name(), err)
	}
	response.Opaque = nil
	return response, nil
}

// shortWait is the longest wait for a rate limit that is not worth a timer.
const shortWait = 250 * time.Millisecond

// reserveRate takes the next free time under a provider's rate limit, which all workers share.
func (w *Worker) reserveRate(next loop.ReserveRate) (*loop.Reservation, error) {
	model := next.Model
	at, err := w.store.ReserveRate(w.lifetime, model.Provider, loop.RateInterval(model.RequestsPerMinute))
	if wait := time.Until(at); err == nil && wait > 0 && wait < shortWait {
		err = bus.Pause(w.accepting, wait)
	}
	return &loop.Reservation{For: next, At: at}, err
}

// releaseReservation gives back the time under a rate limit that a cancelled run was waiting for.
func (w *Worker) releaseReservation(timer events.TimerSet) error {
	if timer.ReservedFor == "" || !timer.Until.After(time.Now()) {
		return nil
	}
	provider, _, _ := strings.Cut(timer.ReservedFor, "/")
	return w.store.ReleaseRate(w.lifetime, provider, loop.RateInterval(timer.PerMinute), timer.Until)
}
