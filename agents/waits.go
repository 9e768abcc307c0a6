package agents

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

const waitTool = "wait_for_event"

func waitSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: waitTool, InLoop: true, Idempotent: true, Needs: events.NeedsWaitOn,
		Description: "Waits for the next matching event, and returns it. Waiting costs nothing.",
		Parameters: json.RawMessage(`{"type":"object","properties":{` +
			`"subject":{"type":"string","description":"a NATS subject; * and > are wildcards"},` +
			`"filter":{"type":"string","description":"a CEL condition over data, subject, headers and event, such as data.order == 7"},` +
			`"timeout":{"type":["string","number"],"description":"such as 30s, 2h or 7d, or seconds; by default there is none"}},` +
			`"required":["subject"],"additionalProperties":false}`),
	}
}

type waitArgs struct {
	Subject, Filter string
	Timeout         json.RawMessage
}

func readWaitArgs(arguments json.RawMessage) (args waitArgs) {
	_ = json.Unmarshal(arguments, &args) // They are valid against the schema.
	return args
}

// awaiting makes a call the event of a wait, or says why it cannot be one.
func awaiting(c events.ToolCall, waitOn []string, now time.Time) (events.ToolCall, error) {
	args := readWaitArgs(c.Arguments)
	c.Awaits = args.Subject
	written := string(args.Timeout) + "s"
	if _ = json.Unmarshal(args.Timeout, &written); args.Timeout != nil && written != "" {
		timeout, err := text.ParseDuration(written)
		if err != nil {
			return c, err
		}
		c.Until = now.Add(timeout)
	}
	return c, checkWait(args.Subject, args.Filter, waitOn)
}

// checkWait says, in words for a model, why an agent cannot wait for such an event.
func checkWait(subject, filter string, waitOn []string) error {
	if _, err := skills.CompileWaitFilter(subject, filter); err != nil {
		return err
	}
	if !slices.ContainsFunc(waitOn, func(pattern string) bool { return naming.Within(subject, pattern) }) {
		return fmt.Errorf("you may not wait on %s; name a subject within %s", subject, strings.Join(waitOn, " or "))
	}
	return nil
}

func (s *state) waitOf(c call) kv.Wait {
	return kv.Wait{Run: s.first.Run, CallID: c.CallID, Subject: c.release.Awaits, Filter: readWaitArgs(c.release.Arguments).Filter, Since: c.since, Until: c.release.Until}
}

func (w *Worker) ensureWait(wait kv.Wait) error {
	match, found, err := w.config.AddWait(w.life, w.bus, wait)
	if found && err == nil {
		return w.Deliver(w.life, wait, match)
	}
	return err
}

// lastLook ends the wait whose timer is due, if its event came in time. After
// downtime the timer may be seen to first.
func (w *Worker) lastLook(r *run, timer int) error {
	var waits []kv.Wait
	_, _, err := r.advance(w.life, func(s *state, _ time.Time) decision {
		for _, c := range s.step.calls {
			if c.event == timer && c.result == nil && c.release != nil && c.release.Awaits != "" {
				waits = append(waits, s.waitOf(c))
			}
		}
		return rest{}
	})
	for _, wait := range waits {
		err = errors.Join(err, w.ensureWait(wait))
	}
	return err
}

// Deliver ends a call of wait_for_event with an event, unless it has ended.
func (w *Worker) Deliver(ctx context.Context, wait kv.Wait, match kv.Match) error {
	err := w.answerCall(ctx, wait.Run, events.ToolResult{CallID: wait.CallID, Status: events.ToolOK, Output: match.Output, EventTime: match.Time})
	return w.failIfPermanent(wait.Run, err)
}

// forgetWaits clears away the waits that a timeout or a cancel ended.
func (w *Worker) forgetWaits(s *state) error {
	if len(s.waits) == 0 {
		return nil
	}
	return w.store.RemoveWaits(w.life, s.first.Run, "")
}

// answerCall gives a result to a call that waits for something outside its run.
func (w *Worker) answerCall(ctx context.Context, run string, result events.ToolResult) error {
	r := w.run(run)
	r.distrust()
	s, err := r.read(ctx)
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil
	}
	if err != nil {
		return err
	}
	agent, err := w.pins.load(ctx, s.spec)
	if errors.Is(err, bus.ErrUnreadable) {
		agent, err = &pinned{AgentSpec: events.AgentSpec{MaxToolOutput: len(result.Output)}}, nil // The loop gives the run up.
	}
	if err != nil {
		return err
	}
	_, _, err = r.advance(ctx, func(s *state, _ time.Time) decision { return s.decideReport(result, agent.MaxToolOutput) })
	return err
}
