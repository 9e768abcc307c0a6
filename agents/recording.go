package agents

import (
	"errors"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
)

// recording is a run's log, and what its events only name.
type recording struct {
	log  []events.Event
	past *events.View
	// agent is nil if the run has taken no step.
	agent *pinned
}

// openRecording takes the session and the agent back out of the events that hold them.
func openRecording(all []events.Event) (recording, error) {
	var r recording
	for _, e := range all {
		switch d := e.Data.(type) {
		case events.LLMChunk, events.Raw:
			continue
		case events.RunStarted:
			r.past, d.View = d.View, nil
			e.Data = d
		case events.StepStart:
			if err := r.pin(d); err != nil {
				return r, err
			}
			d.Agent = nil
			e.Data = d
		}
		if due := len(r.log) + 1; e.Sequence.Number != due || (due == 1) != (e.Type() == events.TypeRunStarted) || e.Run != all[0].Run {
			return r, fmt.Errorf("event %d of %s, %s, stands where event %d of one run should", e.Sequence.Number, e.Run, e.Type(), due)
		}
		r.log = append(r.log, e)
	}
	if len(r.log) > 0 && r.past == nil {
		return r, errors.New("the events lack the session's earlier view; save the run with kctl replay --json")
	}
	return r, nil
}

func (r *recording) pin(step events.StepStart) error {
	if r.agent != nil {
		return nil
	}
	if step.Agent == nil || len(step.Agent.Models) == 0 {
		return errors.New("the first step lacks its agent; save the run with kctl replay --json")
	}
	hash, err := kv.HashSpec(*step.Agent)
	if err == nil {
		r.agent, err = compile(hash, *step.Agent)
	}
	return err
}

// asksLast reports whether an event is the one after which its step made its last request.
func (r recording) asksLast(i int) bool {
	for _, later := range r.log[i+1:] {
		if later.Step != r.log[i].Step {
			break
		}
		if later.BeginsCall() {
			return false
		}
	}
	return r.log[i].BeginsCall()
}

// Request returns the last request that a step of a recorded run sent, other than for a summary, and the model that it went to.
func Request(all []events.Event, step int) (events.ModelSpec, providers.Request, error) {
	r, err := openRecording(all)
	if err != nil {
		return events.ModelSpec{}, providers.Request{}, err
	}
	s := &state{}
	var sent *callModel
	for _, e := range r.log {
		if s.apply(e); e.Step != step || !e.BeginsCall() || r.agent == nil {
			continue
		}
		if call, ok := s.nextCall(input{now: e.Time, agent: r.agent, past: r.past}).(callModel); ok && call.compaction == nil {
			sent = &call
		}
	}
	switch {
	case sent != nil:
		return sent.model, sent.request, nil
	case step < 1 || step > s.step.number:
		err = fmt.Errorf("%w %d: the run has taken %d", ErrNoStep, step, s.step.number)
	default:
		err = fmt.Errorf("%w %d that sent a request: it did not get as far as its model call; replay it to see why", ErrNoStep, step)
	}
	return events.ModelSpec{}, providers.Request{}, err
}

// ErrNoStep means that a run has not taken a step, or sent no request in it.
var ErrNoStep = errors.New("there is no step")
