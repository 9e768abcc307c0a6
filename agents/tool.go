package agents

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

// unservedGrace is how long a call waits for its tool's process or MCP server to come back.
const unservedGrace = 10 * time.Second

// toolJob is a delivered tool.call, with all that is needed to run it.
type toolJob struct {
	agent *pinned
	spec  events.ToolSpec
	call  tools.Call
	// tool is nil if this process does not have it.
	tool tools.Tool
}

func (w *Worker) onToolCall(d bus.Delivery) error {
	r, rec, err := w.receive(d)
	if err != nil {
		return err
	}
	// Before the run is read, so that no cancel falls between. A call that cannot
	// be made again outlives the order to stop.
	calling, done := w.calls.begin(w.life, r.id)
	defer done()
	r.distrust()
	job, err := w.jobFor(r, rec.Event)
	if job == nil || err != nil {
		return err
	}
	in := callInput{id: job.call.ID, idempotent: job.spec.Idempotent, claim: claimOf(d)}
	if in.unserved, err = w.place(job, d.Time); err != nil {
		return err
	}
	if job.spec.Idempotent {
		defer context.AfterFunc(w.taking, done)()
	}

	for {
		next, _, err := w.insist(r, func(s *state, _ time.Time) decision { return s.decideCall(in) })
		switch next := next.(type) {
		case callTool:
			if in.result, err = w.callTool(calling, job, next.call); err != nil {
				return err
			}
		case yield:
			return bus.ErrSuperseded
		default:
			return err
		}
	}
}

// jobFor returns nil for a call that needs nothing of a tool consumer.
func (w *Worker) jobFor(r *run, e events.Event) (*toolJob, error) {
	released, _ := e.Data.(events.ToolCall)
	next, s, err := r.advance(w.life, func(s *state, _ time.Time) decision {
		return s.decideCall(callInput{id: released.CallID, idempotent: true})
	})
	if _, open := next.(callTool); !open {
		return nil, err
	}
	agent, err := w.pins.load(w.life, s.spec)
	if err != nil {
		return nil, err
	}
	spec, _ := agent.tool(released.Name)
	if spec.InLoop {
		return nil, nil // Another config has a tool of this name.
	}
	before, err := w.latestTurn(&s)
	if err != nil {
		return nil, err
	}
	job := &toolJob{agent: agent, spec: spec, call: s.toolCall(agent, before, released)}
	if w.config.Tools {
		job.tool, _ = w.config.Catalog.tools.Get(released.Name)
	}
	return job, nil
}

func (s *state) toolCall(agent *pinned, before *past, c events.ToolCall) tools.Call {
	return tools.Call{Ref: s.first.Ref, ID: c.CallID, Name: c.Name, Arguments: c.Arguments, State: s.sessionState(before), Spec: agent.AgentSpec}
}

// place returns [bus.ErrElsewhere] for a call that another process should run, or
// the reason that none can.
func (w *Worker) place(job *toolJob, released time.Time) (unserved string, err error) {
	if w.taking.Err() != nil || job.tool != nil && job.spec.OnHost && job.agent.Host != w.config.Host {
		return "", bus.ErrElsewhere
	}
	if job.tool != nil {
		return "", nil
	}
	served, err := w.servedElsewhere(job.spec.Name)
	switch {
	case served || err != nil || time.Since(released) < unservedGrace:
		return "", errors.Join(bus.ErrElsewhere, err)
	case job.spec.Server != "":
		return fmt.Sprintf("its MCP server, %s, is down", job.spec.Server), nil
	default:
		return "no process serves the tool any more", nil
	}
}
