package agents

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// shortWait is the longest wait for a rate limit that is not worth a timer.
const shortWait = 250 * time.Millisecond

// onHandoff does what the loop decides, until the run is someone else's or nobody's.
func (w *Worker) onHandoff(d bus.Delivery) error {
	r, rec, err := w.receive(d)
	if err != nil {
		return err
	}
	calling, done := w.calls.begin(w.taking, r.id)
	defer done()

	handoff := rec.Event.Sequence.Number
	in := input{handoff: handoff, claim: r.claimFor(d, handoff), past: r.past.Load(), rewrites: w.rewrites()}
	var endedAt time.Time // Another delivery may store its own run.ended first.
	decide := func(s *state, now time.Time) decision {
		in.now = now
		next := s.decide(in)
		if _, ends := runEndedIn(next); ends {
			endedAt = now
		}
		return next
	}
	var s state
	for err == nil {
		var next decision
		next, s, err = w.advanceWithRetry(w.taking, r, decide)
		if bus.Permanent(err) {
			// If it is being wound down already, no later hand-off would end it.
			next, s, err = w.endBare(r, decide, err)
		}
		switch next := next.(type) {
		case loadAgent:
			in.agent, in.unresolved, err = w.loadAgent(&s, next.hash)
		case loadPast:
			in.past, err = w.history(r, &s)
		case readGuide:
			in.guide, err = w.guide(r, &s, in.agent)
		case planSkills:
			agent, _ := w.config.Catalog.agent(s.first.Agent)
			in.skillPlan = s.planSkills(w.currentSkills(), in.agent, agent.Permissions.Skills)
		case useSkills:
			in.skillUse = s.useSkillTool(w.currentSkills(), next.call, in.agent.MaxLoadBytes)
		case rewrite:
			in.rewritten, err = w.rewrite(calling, &s, in, next.call)
		case findWarnings:
			in.warnings, err = w.findWarnings(calling, &s, in, next)
		case reserve:
			in.slot, err = w.reserve(&s, next.model)
		case callModel:
			in.outcome, err = w.callModel(calling, &s, in, next)
		case park:
			return w.park(r.id, next)
		case queue:
			return w.bus.Queues.TakeTicket(w.life, s.first.Ref, strconv.Itoa(s.left))
		case finish:
			return w.finish(&s, d, !s.last.Time.Equal(endedAt))
		case yield:
			return bus.ErrSuperseded
		case rest:
			return nil
		}
	}
	if errors.Is(err, errCancelled) {
		return nil // cancel.requested is the next hand-off.
	}
	return err
}

func (w *Worker) park(run string, p park) error {
	var errs []error
	for _, t := range p.timers {
		errs = append(errs, w.bus.Queues.SetTimer(w.life, bus.Timer{Run: run, Number: t.number}, t.at))
	}
	for _, wait := range p.waits {
		errs = append(errs, w.ensureWait(wait))
	}
	for _, first := range p.children {
		errs = append(errs, w.ensureChild(first))
	}
	return errors.Join(errs...)
}

// receive reads a delivered event into its run.
func (w *Worker) receive(d bus.Delivery) (*run, bus.Record, error) {
	if r, ok := w.runs.Get(bus.RefOfLogged(d.Msg).Run); ok {
		if rec, own := r.wrote(d.Seq); own {
			return r, rec, nil
		}
	}
	rec, err := w.bus.Runs.Decode(w.life, d.Msg)
	if err == nil {
		err = w.bus.Runs.AwaitFlush(w.life, d.Msg)
	}
	if err != nil {
		return nil, rec, err
	}
	r := w.run(rec.Event.Run)
	r.saw(rec)
	return r, rec, nil
}

func claimOf(d bus.Delivery) events.Claim {
	return events.Claim{Delivery: d.Count, Holder: rand.Text()[:10]}
}

// loadAgent returns the run's agent, or the reason that there is none to be had.
func (w *Worker) loadAgent(s *state, hash string) (agent *pinned, unresolved, err error) {
	if err := w.leaveIfElsewhere(s.first.Agent); err != nil {
		return nil, nil, err
	}
	if hash != "" {
		if agent, err = w.pins.load(w.life, hash); err == nil {
			err = w.leaveIfUnequipped(agent)
		}
		return agent, nil, err
	}
	w.config.Reload()
	if _, err := w.peers(false); err != nil {
		return nil, nil, err
	}
	return w.pins.resolve(w.life, w.config.Catalog, s.first.Agent, s.started)
}

func (w *Worker) reserve(s *state, model events.ModelSpec) (*slot, error) {
	at, err := w.store.ReserveSlot(w.life, model.Provider, slotGap(model.RequestsPerMinute))
	if wait := time.Until(at); err == nil && wait > 0 && wait < shortWait {
		err = bus.Pause(w.taking, wait)
	}
	return &slot{follows: s.last.Sequence.Number, model: model.Name(), at: at}, err
}

// slotGap spaces turns so that no minute holds too many, even if some are used late.
func slotGap(perMinute int) time.Duration {
	return (time.Minute + slotGrace) / time.Duration(perMinute)
}

// callModel makes one attempt. Its error is the worker's; the model's is in the outcome.
func (w *Worker) callModel(ctx context.Context, s *state, in input, call callModel) (*outcome, error) {
	ctx, _ = w.enter(ctx, s.first, Work{Attempt: s.step.call.number})
	req, agent := call.request, in.agent
	req.Run, req.State = s.first.Ref, s.sessionState(in.past)
	if agent.Stream && call.compaction != nil {
		req.OnDelta = func(providers.Delta) {} // It is no part of the answer.
	} else if agent.Stream {
		chunks := w.bus.Runs.Chunks(ctx, s.last)
		defer chunks.Close()
		attempt, restarted := s.step.attempt, false
		req.OnDelta = func(d providers.Delta) {
			// Only llm.retry can void chunks, so a retry inside middleware goes on without them.
			if restarted = restarted || d.Restart; !restarted {
				chunks.Write(events.LLMChunk{Attempt: attempt, Text: d.Text, Reasoning: d.Reasoning})
			}
		}
	}
	out := &outcome{follows: s.last.Sequence.Number, call: call}
	if out.response, out.err = w.generate(ctx, call.model, req); out.err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return out, nil
}

func (w *Worker) generate(ctx context.Context, model events.ModelSpec, req providers.Request) (response events.LLMResponse, err error) {
	defer w.survive("provider", &err)
	var stream streamed
	if onDelta := req.OnDelta; onDelta != nil {
		req.OnDelta = func(d providers.Delta) {
			stream.add(d)
			onDelta(d)
		}
	}
	response, err = w.config.Catalog.models.Generate(ctx, model, req)
	response.Usage = completeUsage(model, req, response, stream, err != nil)
	return response, err
}

// survive, deferred, turns a panic in a user's code into an error, so that it stops nothing else.
func (w *Worker) survive(what string, err *error) {
	if p := recover(); p != nil {
		*err = fmt.Errorf("the %s panicked: %v", what, p)
		w.log.Error((*err).Error(), "stack", string(debug.Stack()))
	}
}

func (w *Worker) onTimer(d bus.Delivery) error {
	timer := bus.ReadTimer(d.Msg)
	r := w.run(timer.Run)
	r.distrust()
	err := w.lastLook(r, timer.Number)
	if err == nil {
		_, _, err = w.advanceWithRetry(w.taking, r, func(s *state, _ time.Time) decision { return s.decideTimer(timer.Number) })
	}
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	return w.failIfPermanent(timer.Run, err)
}
