package loop

import (
	"encoding/json"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// In a recorded fork, a call that the original made is not dispatched. The loop logs the original's
// result as the call's own, marked with where it came from, so nothing runs and nobody is asked.

// FindRecorded asks for [EarlierCalls.Recorded] of a fork's original.
type FindRecorded struct {
	// ToolCall is the call as the model made it, and Final the arguments that the tool would get.
	events.ToolCall
	Final  json.RawMessage
	ForkOf string
	// used names the original's calls that the fork has kept, or has had the results of.
	used []string
}

func (FindRecorded) isDecision() {}

// RecordedResult answers [FindRecorded]. Result is nil if the original did not make the call.
type RecordedResult struct {
	CallID string
	Result *events.ToolResult
}

// answerFromOriginal returns nil for a call that is to take its usual way.
func answerFromOriginal(s *State, in Input, tool events.ToolSpec, c call, arguments json.RawMessage) Decision {
	lineage := s.lineage()
	if !lineage.Recorded || IsSkillTool(tool) || tool.InLoop && tool.Name == todoTool { // Those read only the run and today's skills.
		return nil
	}
	if in.Recorded == nil || in.Recorded.CallID != c.CallID {
		find := FindRecorded{ToolCall: c.ToolCall, Final: arguments, ForkOf: lineage.ForkOf, used: slices.Clone(s.recorded)}
		if origin := s.Started.Origin; origin != nil {
			for _, m := range origin.Messages {
				find.used = append(find.used, lineage.ForkOf+" "+m.CallID)
			}
		}
		return find
	}
	old := in.Recorded.Result
	if old == nil {
		return nil
	}
	result := c.newResult(old.Status, old.Output)
	result.Attachments, result.State, result.Recorded = old.Attachments, old.State, old.Recorded
	return appendResult(in.Agent, result)
}

// Recorded returns the result of the first call like this one that the fork has not used. If it has used
// them all, it returns the last: a call that the original made must not run once more.
func (h *EarlierCalls) Recorded(call FindRecorded) *RecordedResult {
	found := &RecordedResult{CallID: call.CallID}
	for _, old := range h.answered {
		// The model's own arguments count too, since one that is bound to the session always differs in a fork.
		if !text.SameJSON(old.asked, call.Arguments) && !text.SameJSON(old.given, call.Final) {
			continue
		}
		found.Result = &old.result
		if !slices.Contains(call.used, old.result.Recorded) {
			break
		}
	}
	return found
}

// answeredCall is a call of an earlier run, and the result that a fork may have for it.
type answeredCall struct {
	asked, given json.RawMessage
	result       events.ToolResult
}

// addAnswered takes in a call of the latest step, unless it never ran or a cancel cut it short.
func (h *EarlierCalls) addAnswered(s *State, c call) {
	if c.Name != h.Tool || c.result == nil || c.result.Withdrawn || s.Cancel != nil && c.result.Status != events.ToolOK {
		return
	}
	old := answeredCall{asked: c.Arguments, given: c.Arguments, result: *c.result}
	switch {
	case c.dispatched != nil:
		old.given = c.dispatched.Arguments
	case c.result.Recorded == "":
		return
	}
	old.result.Output, old.result.Recorded = c.resultMessage().Text, s.First.Run+" "+c.CallID
	h.answered = append(h.answered, old)
}

// recordedIn returns the answer to [FindRecorded] that an event must have come from.
func recordedIn(data events.Data, callID string) *RecordedResult {
	found := &RecordedResult{CallID: callID}
	if result, ok := data.(events.ToolResult); ok && result.CallID == callID && result.Recorded != "" {
		found.Result = &result
	}
	return found
}
