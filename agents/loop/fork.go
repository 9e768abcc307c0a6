package loop

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// A fork or a retry is a prompt like any other, and a plan: the run.started to begin with,
// which the client stores beside the prompt. The steps that it keeps are inside that one event,
// so no subscriber sees their events twice.

// ErrCannotTakeUp means that a run cannot be forked or retried as asked.
var ErrCannotTakeUp = errors.New("cannot take the run up")

// OriginPromptID returns the id of the prompt of a fork or a retry. The same key gives the same run.
func OriginPromptID(kind events.OriginKind, key string) string { return string(kind) + ":" + key }

// RetryOf returns the run that is, or would be, a run's retry.
func RetryOf(run events.Ref) events.Ref {
	return run.RefOf(run.Agent, run.Session, OriginPromptID(events.OriginRetry, run.Run))
}

// IsForkOrRetry reports whether a prompt has an id from [OriginPromptID], and so may have a plan.
func IsForkOrRetry(p events.Prompt) bool {
	return strings.HasPrefix(p.ID, OriginPromptID(events.OriginFork, "")) || strings.HasPrefix(p.ID, OriginPromptID(events.OriginRetry, ""))
}

// PlanRetry returns the plan of a run's retry, from the run's log. It fails with [ErrCannotTakeUp]
// for a run that has not ended, that completed, that is a sub-agent's, or whose prompt was not kept.
func PlanRetry(log []events.Event) (events.RunStarted, error) {
	s := Fold(log)
	switch {
	case s.Ended == nil:
		return events.RunStarted{}, fmt.Errorf("%w: it has not ended", ErrCannotTakeUp)
	case s.Ended.Status == events.StatusCompleted:
		return events.RunStarted{}, fmt.Errorf("%w: it completed; fork it to run a step again", ErrCannotTakeUp)
	case s.Started.Parent != nil:
		return events.RunStarted{}, fmt.Errorf("%w: it is a sub-agent's, and has answered %s; retry or fork that", ErrCannotTakeUp, s.First.ParentRun)
	}
	step := max(s.step.number, 1)
	if len(s.step.calls) > 0 {
		step++
	}
	plan := continuation(s, events.OriginRetry, step)
	plan.Lineage = retryLineage(s)
	plan.Origin.Turn = cmp.Or(TurnID(s), cmp.Or(s.Started.Origin, &events.Origin{}).Turn)
	return plan, checkPromptKept(s)
}

// PlanFork returns the plan of a fork that keeps a run's steps before step. results replaces the
// results of some of their calls, each named by its id, or by its tool if that has only one call.
// It fails with [ErrCannotTakeUp] if there is no such step or call.
func PlanFork(log []events.Event, step int, results map[string]string) (events.RunStarted, error) {
	if i := slices.IndexFunc(log, func(e events.Event) bool { return e.Step == step }); i >= 0 && step > 0 {
		log = log[:i+1]
	}
	s := Fold(log)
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
	plan := continuation(s, events.OriginFork, step)
	plan.Trigger = nil // Whoever sent the event has had an answer.
	for _, call := range slices.Sorted(maps.Keys(results)) {
		if err := replaceResult(plan.Origin.Messages, call, results[call]); err != nil {
			return plan, fmt.Errorf("%w at step %d: %w", ErrCannotTakeUp, step, err)
		}
	}
	return plan, checkPromptKept(s)
}

// continuation is the run.started of a run that goes on from a state.
func continuation(s *State, kind events.OriginKind, step int) events.RunStarted {
	kept := s.transcript.messages
	// An answer that ended the run is asked for again.
	if last := len(kept) - 1; kept[last].Role == events.RoleAssistant {
		kept = kept[:last]
	}
	earlier := cmp.Or(s.Started.Origin, &events.Origin{})
	origin := &events.Origin{
		Kind: kind, Run: s.First.Run, Step: step, Model: earlier.Model, System: earlier.System,
		Messages: slices.Clone(kept[1:]), Patches: s.changes.patches, Plan: s.changes.plan, Files: s.changes.files,
	}
	if c := s.transcript.compacted; c != nil {
		origin.Compacted = &events.ContextCompacted{Strategy: c.Strategy, Recap: c.Recap, Kept: len(kept) - s.transcript.keptFrom}
	}
	was := s.Started
	return events.RunStarted{
		Input: was.Input, PromptModel: was.PromptModel, PromptOptions: was.PromptOptions, After: was.After, Replaces: was.Replaces, Origin: origin,
	}
}

func checkPromptKept(s *State) error {
	if s.Started.Joined != "" {
		return fmt.Errorf("%w: its prompt joined the run %s; retry or fork that", ErrCannotTakeUp, s.Started.Joined)
	}
	if s.Started.Refused != "" && !s.Started.Busy && s.Started.Quota == nil {
		return fmt.Errorf("%w: its prompt was refused, and not kept (%s); send it again", ErrCannotTakeUp, s.Started.Refused)
	}
	return nil
}

func replaceResult(messages []events.Message, call, output string) error {
	var named []*events.Message
	var kept []string
	for i, m := range messages {
		if m.Role != events.RoleTool {
			continue
		}
		kept = append(kept, m.CallID+" ("+text.Line(m.Name, 80)+")")
		if m.CallID == call || m.Name == call {
			named = append(named, &messages[i])
		}
	}
	if len(named) != 1 {
		return fmt.Errorf("%q does not name one of the calls before it, which are: %s", text.Line(call, 80), cmp.Or(strings.Join(kept, ", "), "none"))
	}
	named[0].Text, named[0].Failed, named[0].Status = output, false, ""
	return nil
}

// retryLineage is the lineage of the run's retry, or nil if that needs none.
func retryLineage(s *State) *events.Lineage {
	lineage := s.lineage()
	if origin := s.Started.Origin; origin != nil && origin.Kind == events.OriginFork {
		lineage.ForkOf = origin.Run
	}
	lineage.Unfinished = slices.Concat(lineage.Unfinished, s.unfinishedChildren)
	if lineage.ForkOf == "" && len(lineage.Unfinished) == 0 {
		return nil
	}
	return &lineage
}

// hasEffects counts the tools for notes too. A crash may repeat their calls, but a fork must not change the user's notes unasked.
func hasEffects(tool events.ToolSpec) bool {
	return !tool.Idempotent && !tool.InLoop || tool.Needs == events.NeedsNotes
}

// heldByFork reports whether a tool's calls need approval because the run is part of a fork,
// which must not repeat its original's payment or mail unasked.
func heldByFork(s *State, tool events.ToolSpec) bool {
	lineage := s.lineage()
	return hasEffects(tool) && lineage.ForkOf != "" && !lineage.Live
}

// EarlierCalls gathers what the logs of earlier runs say of their calls to one tool, to warn a
// person before a fork or a retry makes the same call again. Set Tool, and then add each log.
type EarlierCalls struct {
	Tool string
	// Missing says that a log was deleted or damaged, so that calls may have gone unseen.
	Missing bool

	made     []madeCall
	answered []answeredCall
	// ongoing says that one of the runs has not ended.
	ongoing bool
}

// madeCall is a call that an earlier run began.
type madeCall struct {
	run, id string
	// asked is the arguments as the model gave them, and given as the tool got them.
	asked, given json.RawMessage
	status       events.ToolStatus
}

// Add takes in a run's log, and returns the runs to add next: its sub-agents', and those that it was forked or retried from.
func (h *EarlierCalls) Add(log []events.Event) (related []string) {
	var s State
	for _, e := range log {
		s.Apply(e)
		if dispatched, ok := e.Data.(events.ToolCall); ok && dispatched.ChildRun != "" {
			related = append(related, dispatched.ChildRun)
		}
		if e.Type() == events.TypeStepEnd {
			h.addStep(&s)
		}
	}
	if s.step.open {
		h.addStep(&s)
	}
	h.ongoing, h.Missing = h.ongoing || s.Ended == nil, h.Missing || s.HasGaps
	if s.Started.Origin != nil {
		related = append(related, s.Started.Origin.Run)
	}
	if forked := s.lineage().ForkOf; forked != "" {
		related = append(related, forked)
	}
	return related
}

func (h *EarlierCalls) addStep(s *State) {
	for _, c := range s.step.calls {
		h.addAnswered(s, c)
		status := events.ToolUnknown
		if c.result != nil {
			status = c.result.Status
		}
		// A tool that was idempotent at the time has no tool.start.
		if c.Name == h.Tool && c.dispatched != nil && (c.claim != nil || c.request != nil || status == events.ToolOK) {
			h.made = append(h.made, madeCall{run: s.First.Run, id: c.CallID, asked: c.Arguments, given: c.dispatched.Arguments, status: status})
		}
	}
}

// ForkWarning says whether the original of a fork made a call. It is never empty.
func (h *EarlierCalls) ForkWarning(call FindApprovalWarnings) string {
	const prefix = "this is a fork, and the original "
	if same := h.describeSame(call); same != "" {
		return prefix + same
	}
	warning := prefix + "did not make this call"
	switch {
	case h.Missing:
		warning = prefix + "may have made this call: its log is deleted or damaged"
	case h.ongoing:
		warning = prefix + "has not made this call so far, but has not ended"
	}
	if len(h.made) > 0 {
		last := h.made[len(h.made)-1]
		warning += fmt.Sprintf("; it called %s with other arguments, such as %s (%s %s)", h.Tool, text.Line(string(last.given), 200), last.run, last.id)
	}
	return warning
}

// RetryWarning returns "" unless a sub-agent that an earlier attempt left unfinished made the call.
func (h *EarlierCalls) RetryWarning(call FindApprovalWarnings) string {
	same := h.describeSame(call)
	if same == "" {
		return ""
	}
	return "this is a retry, and a sub-agent that did not finish " + same
}

// describeSame says that a call was made before, or returns "". The model's own arguments
// count too, since one that is bound to the session always differs in a fork.
func (h *EarlierCalls) describeSame(call FindApprovalWarnings) string {
	byStatus := map[events.ToolStatus]string{}
	for _, made := range h.made {
		if text.SameJSON(made.given, call.Final) || text.SameJSON(made.asked, call.Arguments) {
			byStatus[made.status] = made.run + " " + made.id
		}
	}
	switch {
	case byStatus[events.ToolOK] != "":
		return fmt.Sprintf("already made this call (%s)", byStatus[events.ToolOK])
	case byStatus[events.ToolUnknown] != "":
		return fmt.Sprintf("began this call, and its outcome is unknown (%s)", byStatus[events.ToolUnknown])
	case byStatus[events.ToolError] != "":
		return fmt.Sprintf("already made this call, which ended with an error (%s)", byStatus[events.ToolError])
	default:
		return ""
	}
}
