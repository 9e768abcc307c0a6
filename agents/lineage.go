package agents

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// lineage is empty in a run that takes up no other.
func (s *state) lineage() events.Lineage {
	return *cmp.Or(s.started.Lineage, &events.Lineage{})
}

// retryLineage is the lineage of the run's retry, or nil if that needs none.
func (s *state) retryLineage() *events.Lineage {
	lineage := s.lineage()
	if origin := s.started.Origin; origin != nil && origin.Kind == events.OriginFork {
		lineage.ForkOf = origin.Run
	}
	lineage.Unfinished = slices.Concat(lineage.Unfinished, s.unfinished)
	if lineage.ForkOf == "" && len(lineage.Unfinished) == 0 {
		return nil
	}
	return &lineage
}

func hasEffects(tool events.ToolSpec) bool { return !tool.Idempotent && !tool.InLoop }

// heldByFork reports whether a tool's calls wait for approval because the run is part of a fork.
func (s *state) heldByFork(tool events.ToolSpec) bool {
	lineage := s.lineage()
	return hasEffects(tool) && lineage.ForkOf != "" && !lineage.Live
}

// mayRepeatUnfinished reports whether a sub-agent of an earlier attempt may have made a tool's call.
func (s *state) mayRepeatUnfinished(tool events.ToolSpec) bool {
	return hasEffects(tool) && len(s.lineage().Unfinished) > 0
}

// madeCall is a call that an earlier run began.
type madeCall struct {
	run, id string
	// asked is the arguments as the model gave them, and given as the tool got them.
	asked, given json.RawMessage
	status       events.ToolStatus
}

// earlierCalls is what the logs of earlier runs say of their calls to one tool.
type earlierCalls struct {
	tool string
	made []madeCall
	// ongoing says that one of the runs has not ended, and missing that a log is not all there.
	ongoing, missing bool
}

// add takes in a run's log, and returns the runs that it leads to: its sub-agents', and those that it takes up.
func (h *earlierCalls) add(log []events.Event) (related []string) {
	var s state
	for _, e := range log {
		s.apply(e)
		if released, ok := e.Data.(events.ToolCall); ok && released.ChildRun != "" {
			related = append(related, released.ChildRun)
		}
		if e.Type() == events.TypeStepEnd {
			h.addStep(&s)
		}
	}
	if s.step.open {
		h.addStep(&s)
	}
	h.ongoing, h.missing = h.ongoing || s.ended == nil, h.missing || s.gapped
	if s.started.Origin != nil {
		related = append(related, s.started.Origin.Run)
	}
	if forked := s.lineage().ForkOf; forked != "" {
		related = append(related, forked)
	}
	return related
}

func (h *earlierCalls) addStep(s *state) {
	for _, c := range s.step.calls {
		status := events.ToolUnknown
		if c.result != nil {
			status = c.result.Status
		}
		// A tool that was idempotent at the time has no tool.start.
		if c.Name == h.tool && c.release != nil && (c.claim != nil || status == events.ToolOK) {
			h.made = append(h.made, madeCall{run: s.first.Run, id: c.CallID, asked: c.Arguments, given: c.release.Arguments, status: status})
		}
	}
}

// describeSame says that a call was made before, or returns "". The model's own arguments
// count too, since one that is bound to the session always differs in a fork.
func (h *earlierCalls) describeSame(call findWarnings) string {
	byStatus := map[events.ToolStatus]string{}
	for _, made := range h.made {
		if sameJSON(made.given, call.arguments) || sameJSON(made.asked, call.Arguments) {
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

func sameJSON(a, b json.RawMessage) bool {
	return bytes.Equal(text.CanonicalJSON(a), text.CanonicalJSON(b))
}

// forkWarning says whether the original of a fork made a call.
func (h *earlierCalls) forkWarning(call findWarnings) string {
	const prefix = "this is a fork, and the original "
	if same := h.describeSame(call); same != "" {
		return prefix + same
	}
	warning := prefix + "did not make this call"
	switch {
	case h.missing:
		warning = prefix + "may have made this call: its log is deleted or damaged"
	case h.ongoing:
		warning = prefix + "has not made this call so far, but has not ended"
	}
	if len(h.made) > 0 {
		last := h.made[len(h.made)-1]
		warning += fmt.Sprintf("; it called %s with other arguments, such as %s (%s %s)", h.tool, text.Line(string(last.given), 200), last.run, last.id)
	}
	return warning
}

// retryWarning returns "" unless an unfinished sub-agent made a call.
func (h *earlierCalls) retryWarning(call findWarnings) string {
	same := h.describeSame(call)
	if same == "" {
		return ""
	}
	return "this is a retry, and a sub-agent that did not finish " + same
}
