package agents

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// A fork or a retry is a prompt like any other, and an order that says how its run
// starts. The kept steps are in its run.started, so nobody hears their events twice.

// ErrCannotTakeUp means that a run cannot be forked or retried as asked.
var ErrCannotTakeUp = errors.New("cannot take the run up")

// OrderID returns the id of the prompt for an order. The same key gives the same run.
func OrderID(kind events.OriginKind, key string) string { return string(kind) + ":" + key }

// RetryOf returns the run that is, or would be, a run's retry.
func RetryOf(run events.Ref) events.Ref {
	return events.RefOf(run.Agent, run.Session, OrderID(events.OriginRetry, run.Run))
}

func isOrdered(p events.Prompt) bool {
	return strings.HasPrefix(p.ID, OrderID(events.OriginFork, "")) || strings.HasPrefix(p.ID, OrderID(events.OriginRetry, ""))
}

// inherit is how a run begins with the steps of another.
func (s *state) inherit(origin events.Origin) {
	s.messages = append(s.messages, origin.Messages...)
	s.patches, s.newPlan, s.files = slices.Clone(origin.Patches), origin.Plan, slices.Clone(origin.Files)
	for _, m := range origin.Messages {
		for _, c := range m.ToolCalls {
			s.callIDs = append(s.callIDs, c.CallID)
		}
	}
	if origin.Compacted != nil {
		s.compact(*origin.Compacted)
	}
}

// order is how a run starts that goes on from this state.
func (s *state) order(kind events.OriginKind, step int) events.RunStarted {
	kept := s.messages
	// An answer that ended the run is asked for again.
	if last := len(kept) - 1; kept[last].Role == events.RoleAssistant {
		kept = kept[:last]
	}
	earlier := cmp.Or(s.started.Origin, &events.Origin{})
	origin := &events.Origin{
		Kind: kind, Run: s.first.Run, Step: step, Model: earlier.Model, System: earlier.System,
		Messages: slices.Clone(kept[1:]), Patches: s.patches, Plan: s.newPlan, Files: s.files,
	}
	if c := s.memory.compacted; c != nil {
		origin.Compacted = &events.ContextCompacted{Strategy: c.Strategy, Recap: c.Recap, Kept: len(kept) - s.memory.keptFrom}
	}
	was := s.started
	return events.RunStarted{
		Input: was.Input, PromptModel: was.PromptModel, PromptOptions: was.PromptOptions, After: was.After, Replaces: was.Replaces, Origin: origin,
	}
}

// follow puts a run that is about to start after its session's last turn.
func (w *Worker) follow(ref events.Ref, started *events.RunStarted, last string) error {
	switch origin := started.Origin; {
	case origin == nil, origin.Kind == events.OriginFork:
		started.After = last
	case origin.Turn != "" && origin.Turn == last:
		failed, err := w.store.Turn(w.life, ref, last)
		started.After, started.Replaces = failed.After, failed.Replaces // As if it had never failed.
		return err
	case started.After != last:
		// The session has gone on, so the failed turn moves to its end, unless a restore has taken it out.
		turns, err := w.store.Turns(w.life, ref, last)
		started.After, started.Replaces, origin.Compacted = last, "", nil
		if slices.ContainsFunc(turns, func(t kv.Turn) bool { return t.ID == origin.Turn }) {
			started.Replaces = origin.Turn
		}
		return err
	}
	return nil
}

func (s *state) keptWhole() error {
	if s.started.Refused != "" && !s.started.Busy {
		return fmt.Errorf("%w: its prompt was refused, and not kept (%s); send it again", ErrCannotTakeUp, s.started.Refused)
	}
	return nil
}

// RetryOrder returns how the retry of a run starts, from the run's log.
func RetryOrder(log []events.Event) (events.RunStarted, error) {
	s := fold(log)
	switch {
	case s.ended == nil:
		return events.RunStarted{}, fmt.Errorf("%w: it has not ended", ErrCannotTakeUp)
	case s.ended.Status == events.StatusCompleted:
		return events.RunStarted{}, fmt.Errorf("%w: it completed; fork it to run a step again", ErrCannotTakeUp)
	case s.started.Parent != nil:
		return events.RunStarted{}, fmt.Errorf("%w: it is a sub-agent's, and has answered %s; retry or fork that", ErrCannotTakeUp, s.first.ParentRun)
	}
	step := max(s.step.number, 1)
	if len(s.step.calls) > 0 {
		step++
	}
	order := s.order(events.OriginRetry, step)
	order.Lineage = s.retryLineage()
	order.Origin.Turn = cmp.Or(s.turnID(), cmp.Or(s.started.Origin, &events.Origin{}).Turn)
	return order, s.keptWhole()
}

// ForkOrder returns how a fork starts that keeps a run's steps before one, with
// other results for some of their calls. A call is named by its id, or by its tool if that has only one.
func ForkOrder(log []events.Event, step int, results map[string]string) (events.RunStarted, error) {
	if i := slices.IndexFunc(log, func(e events.Event) bool { return e.Step == step }); i >= 0 && step > 0 {
		log = log[:i+1]
	}
	s := fold(log)
	last := s.step.number
	if last == 0 || !s.step.open && len(s.step.calls) > 0 {
		last++ // The step that it would have taken next.
	}
	if len(log) == 0 {
		return events.RunStarted{}, fmt.Errorf("%w: it has not started", ErrCannotTakeUp)
	}
	if step < 1 || step > last {
		return events.RunStarted{}, fmt.Errorf("%w at step %d: choose one from 1 to %d", ErrCannotTakeUp, step, last)
	}
	order := s.order(events.OriginFork, step)
	order.Trigger = nil // Whoever sent the event has had an answer.
	for _, call := range slices.Sorted(maps.Keys(results)) {
		if err := replaceResult(order.Origin.Messages, call, results[call]); err != nil {
			return order, fmt.Errorf("%w at step %d: %w", ErrCannotTakeUp, step, err)
		}
	}
	return order, s.keptWhole()
}

func replaceResult(messages []events.Message, call, output string) error {
	var named []*events.Message
	var kept []string
	for i, m := range messages {
		if m.Role != events.RoleTool {
			continue
		}
		if kept = append(kept, m.CallID+" ("+text.Line(m.Name, 80)+")"); m.CallID == call || m.Name == call {
			named = append(named, &messages[i])
		}
	}
	if len(named) != 1 {
		return fmt.Errorf("%q does not name one of the calls before it, which are: %s", text.Line(call, 80), cmp.Or(strings.Join(kept, ", "), "none"))
	}
	named[0].Text, named[0].Failed = output, false
	return nil
}

func fold(log []events.Event) *state {
	s := &state{}
	for _, e := range log {
		s.apply(e)
	}
	return s
}
