package agents

import (
	"context"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

// How long a call waits for its tool's process or MCP server to come back, and for its host.
const (
	unservedGrace = 10 * time.Second
	hostGrace     = time.Minute
)

// justNow is how old a call may be and still need no look at its log. Nobody else has
// had it, a cancel is heard, and the append that begins a tool that is not idempotent is guarded.
const justNow = time.Second

// toolJob is a delivered tool.call, with all that is needed to run it.
type toolJob struct {
	// first is the run's first event.
	first events.Event
	agent *pinned
	spec  events.ToolSpec
	call  tools.Call
	past  *events.View
	// approved is the warnings that a person has approved for the call.
	approved []string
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
	if d.Count > 1 || time.Since(d.Time) > justNow {
		r.distrust()
	}
	job, err := w.jobFor(r, rec.Event, d.Count)
	if job == nil || err != nil {
		return err
	}
	in := callInput{id: job.call.ID, idempotent: job.spec.Idempotent, claim: claimOf(d)}
	if in.unserved, err = w.place(job, d.Time); err != nil {
		return err
	}
	calling, job.call.TraceParent = w.enter(calling, job.first, Work{Call: job.call.ID})
	if job.spec.Idempotent {
		defer context.AfterFunc(w.taking, done)()
	}

	for patience := w.taking; ; {
		if in.result != nil && !in.idempotent {
			patience = w.life
		}
		decide := func(s *state, _ time.Time) decision { return s.decideCall(s.withinState(in, job.past)) }
		if in.result != nil && w.getsNextHandoff() {
			decide = r.withHeadStart(job.agent, decide)
		}
		next, _, err := w.advanceWithRetry(patience, r, decide)
		switch next := next.(type) {
		case callTool:
			if in.result, err = w.callToolThroughStop(calling, job, next.call); err != nil {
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
func (w *Worker) jobFor(r *run, e events.Event, delivery uint64) (*toolJob, error) {
	released, _ := e.Data.(events.ToolCall)
	next, s, err := r.advance(w.life, func(s *state, _ time.Time) decision {
		return s.decideCall(callInput{id: released.CallID, idempotent: true})
	})
	open, isOpen := next.(callTool)
	if !isOpen {
		return nil, err
	}
	if claim := open.call.claim; claim != nil && claim.Delivery > delivery {
		return nil, bus.ErrSuperseded // Even to hand the message back would take it from that one.
	}
	agent, err := w.pins.load(w.life, s.spec)
	if err != nil {
		return nil, err
	}
	spec, _ := agent.tool(released.Name)
	if spec.InLoop {
		return nil, nil // Another config has a tool of this name.
	}
	past, err := w.standing(r, &s)
	if err != nil {
		return nil, err
	}
	job := &toolJob{first: s.first, agent: agent, spec: spec, past: past, call: s.toolCall(agent, past, released), approved: open.call.approvedWarnings()}
	if w.config.Tools {
		job.tool, _ = w.config.Catalog.tools.Get(released.Name)
	}
	return job, nil
}

func (s *state) toolCall(agent *pinned, past *events.View, c events.ToolCall) tools.Call {
	return tools.Call{Ref: s.first.Ref, ID: c.CallID, Name: c.Name, Arguments: c.Arguments, State: s.sessionState(past), Spec: agent.AgentSpec}
}

// place returns [bus.ErrElsewhere] for a call that another process should run, or
// the reason that none can.
func (w *Worker) place(job *toolJob, released time.Time) (unserved string, err error) {
	host, waited := "", time.Since(released)
	if job.spec.OnHost {
		host = job.agent.Host
	}
	switch {
	case w.taking.Err() != nil:
		return "", bus.ErrElsewhere
	case job.tool != nil && (host == "" || host == w.config.Host):
		return "", nil
	case waited < unservedGrace, job.tool != nil && waited < hostGrace, w.mayBeServed(job.spec.Name, host):
		return "", bus.ErrElsewhere
	case job.tool != nil:
		return fmt.Sprintf("no process with the tools role has --host %s, which is the agent's host", host), nil
	case job.spec.Server != "":
		return fmt.Sprintf("its MCP server, %s, is down", job.spec.Server), nil
	default:
		return "no process serves the tool any more", nil
	}
}
