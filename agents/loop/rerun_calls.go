package loop

import (
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// These give a rerun's tool calls what the same calls had in the recording.

// answerApproval gives the answer that the same request had, with its correction, or withdraws it as
// that one was. Any other is approved, which runs nothing.
func (w *rerunner) answerApproval(c call) {
	verdict := events.ApprovalResolved{Approved: true}
	i := w.findApproval(c.Name, c.approval.Arguments)
	switch {
	case i < 0:
	case w.calls[i].Result != nil && w.calls[i].Result.Withdrawn && c.isVoidable() && !w.used[i]:
		w.endAs(c, i)
		return
	case w.calls[i].Verdict != nil:
		verdict = *w.calls[i].Verdict
		w.used[i] = w.used[i] || !verdict.Approved
	}
	verdict.CallID = c.CallID
	w.append(verdict)
}

// giveResult ends a dispatched call as the same call ended. Each result is given once, unless the
// tool is idempotent: a second payment is a new call, whatever its arguments.
func (w *rerunner) giveResult(c call) {
	i := w.find(func(old LoggedCall) bool {
		return old.Name == c.Name && old.hasOwnResult() && text.SameJSON(old.Dispatched.Arguments, c.dispatched.Arguments)
	})
	tool := ToolOf(w.s, w.fixed.Agent, c.Name)
	if i < 0 || w.used[i] && (!tool.Idempotent || tool.InLoop) {
		w.stopAt(c)
		return
	}
	w.endAs(c, i)
}

// endAs gives a call the result of the recorded one with an index.
func (w *rerunner) endAs(c call, i int) {
	result := *w.calls[i].Result
	result.CallID, result.Output = c.CallID, text.Cut(result.Output, w.fixed.Agent.MaxToolOutput)
	w.used[i] = true
	w.append(result)
}

// stopAt pairs a new call with the first unused one to the same tool, or else with the unused ones of the next recorded step.
func (w *rerunner) stopAt(c call) {
	w.Unrecorded = &LoggedCall{ToolCall: c.ToolCall, Step: w.s.step.number, Dispatched: c.dispatched, Approval: c.approval}
	for i, old := range w.calls {
		isPending := slices.ContainsFunc(w.s.step.calls, func(other call) bool {
			return other.CallID != c.CallID && other.Name == old.Name && text.SameJSON(other.Arguments, old.Arguments)
		})
		switch {
		case w.used[i], isPending:
		case old.Name == c.Name:
			w.Instead = []LoggedCall{old}
			return
		case old.Step >= w.s.step.number && (w.Instead == nil || w.Instead[0].Step == old.Step):
			w.Instead = append(w.Instead, old)
		}
	}
}

// rewritten returns what middleware made of the same call. It leaves any other as it is.
func (w *rerunner) rewritten(c events.ToolCall) *events.ToolRewritten {
	tool := ToolOf(w.s, w.fixed.Agent, c.Name)
	rewritten := events.ToolRewritten{Name: c.Name, Arguments: c.Arguments}
	i := w.find(func(old LoggedCall) bool {
		return old.Name == c.Name && old.Rewritten != nil && text.SameJSON(w.fixed.Agent.coerce(tool, old.Arguments), c.Arguments)
	})
	if i >= 0 {
		rewritten = *w.calls[i].Rewritten
	}
	rewritten.CallID = c.CallID
	return &rewritten
}

// recordedResult returns what the same call got from the original, if the run is a recorded fork.
func (w *rerunner) recordedResult(call FindRecorded) *RecordedResult {
	tool := ToolOf(w.s, w.fixed.Agent, call.Name)
	i := w.find(func(old LoggedCall) bool {
		return old.Name == call.Name && old.Result != nil && old.Result.Recorded != "" && text.SameJSON(w.fixed.Agent.coerce(tool, old.Arguments), call.Arguments)
	})
	if i < 0 {
		return &RecordedResult{CallID: call.CallID}
	}
	w.used[i] = true
	return &RecordedResult{CallID: call.CallID, Result: w.calls[i].Result}
}

func (w *rerunner) findApproval(name string, arguments []byte) int {
	return w.find(func(old LoggedCall) bool {
		return old.Name == name && old.Approval != nil && text.SameJSON(old.Approval.Arguments, arguments)
	})
}

// find returns the index of the first unused recorded call that matches, or else of the last that does, or -1.
func (w *rerunner) find(matches func(LoggedCall) bool) int {
	last := -1
	for i, c := range w.calls {
		if !matches(c) {
			continue
		}
		if !w.used[i] {
			return i
		}
		last = i
	}
	return last
}
