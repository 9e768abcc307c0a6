//go:build linux

package chaos

import (
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// once reports whether a tool is not idempotent.
func once(tool string) bool { return tool == string(pay) || tool == string(refund) }

// judgeCalls holds a run's log against the ledger, and takes its calls out of tries.
func (tr *trial) judgeCalls(j *job, run *storedRun, tries map[string][]entry) {
	claims := map[string]int{}
	for _, e := range run.Log {
		switch key := stepKey(j.name, e.Step); d := e.Data.(type) {
		case events.StepStart, events.LLMRetry:
			claims[key]++
		case events.ContextCompacted:
			summary, _, _ := strings.Cut(d.Summary, " ")
			if claims[summary] = claims[key]; !gave(tries[summary], d.Summary) {
				tr.find(disagrees, "the model never gave event %d of %s", e.Sequence.Number, run)
			}
		case events.LLMResponse:
			if !gave(tries[key], d.Text) {
				tr.find(disagrees, "the model never gave event %d of %s", e.Sequence.Number, run)
			}
		}
	}
	// No claim follows a response, so a call beyond the claims is one too many. Counting
	// needs no clock, by which a thawed worker's one call could come after its successor's.
	for key, claimed := range claims {
		if made := len(tries[key]); made > claimed {
			tr.find(askedAgain, "%s was called %d times for %d claims in %s", key, made, claimed, run)
		}
		delete(tries, key)
	}
	for _, call := range keeltest.All[events.ToolCall](run.Log) {
		if key := run.Log[0].Run + ":" + call.CallID; once(call.Name) || call.Name == string(look) {
			tr.judgeTool(call, run, tries[key])
			delete(tries, key)
		}
	}
}

func (tr *trial) judgeTool(call events.ToolCall, run *storedRun, made []entry) {
	if once(call.Name) && len(made) > 1 {
		tr.find(paidTwice, "%s, by %s and %s, in %s", call.CallID, made[0].worker, made[1].worker, run)
	}
	for _, result := range keeltest.All[events.ToolResult](run.Log) {
		switch {
		case result.CallID != call.CallID, result.Status == events.ToolUnknown:
		case result.Status == events.ToolOK && !gave(made, result.Output):
			tr.find(disagrees, "the shop never gave the result of %s in %s", call.CallID, run)
		case result.Status != events.ToolOK && once(call.Name) && len(made) > 0:
			tr.find(disagrees, "%s had its effect, and is said to have failed in %s", call.CallID, run)
		}
	}
}

// gave reports whether one of the tries was answered with the receipt in a text.
func gave(tries []entry, text string) bool {
	return slices.ContainsFunc(tries, func(e entry) bool { return !e.failed && e.receipt == receiptFormat.FindString(text) })
}
