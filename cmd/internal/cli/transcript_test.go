package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func TestTranscriptsAndEventLinesShowSkillsAndWaits(t *testing.T) {
	var transcript, lines strings.Builder
	printers := []Printer{Transcript(&transcript, false), EventLines(&lines)}
	for _, data := range []events.Data{
		events.SkillIndexed{Available: []string{"a", "b"}, Enabled: []string{"a"}}, events.SkillMatched{ID: "a", By: "event"},
		events.SkillLoaded{ID: "a", Bytes: 12}, events.ToolCall{Name: "wait_for_event", Awaits: "shop.\x1b[2J"},
	} {
		for _, show := range printers {
			show(events.Event{Data: data})
		}
	}
	for _, shown := range []string{transcript.String(), lines.String()} {
		assert.Regexp(t, `(?s)1 of 2 skills.*a leads, by event.*loaded a: 12 bytes.*wait for an event on shop\.`, shown)
		assert.NotContains(t, shown, "\x1b")
	}
}

func TestEveryPrinterShowsSteeringAndCorrections(t *testing.T) {
	var transcript, lines, progress strings.Builder
	for _, show := range []Printer{Transcript(&transcript, false), EventLines(&lines), (&Answer{Out: &progress, Progress: &progress, Width: 100}).Print} {
		show(events.Event{Data: events.RunSteered{Run: "r_2", Input: "Make it 40.\x1b[2J"}})
		show(events.Event{Data: events.ApprovalResolved{Approved: true, By: "ana", Correction: &events.Correction{Final: []byte(`{"amount":40}`)}}})
	}
	for _, shown := range []string{transcript.String(), lines.String(), progress.String()} {
		assert.Regexp(t, `(?s)steered.*Make it 40\..*approved with other arguments by ana`, shown)
		assert.NotContains(t, shown, "\x1b")
	}
	assert.Regexp(t, `corrected to: .*40`, transcript.String())
}

// stepWarning is a type of event for which no printer has a case.
type stepWarning struct{ Text string }

func (stepWarning) Type() events.Type { return "step.warning" }

func TestPrintersShowAnEventThatTheyHaveNoCaseFor(t *testing.T) {
	var transcript, lines strings.Builder
	for _, show := range []Printer{Transcript(&transcript, false), EventLines(&lines)} {
		show(events.Event{Data: stepWarning{"one step is left"}})
		show(events.Event{Data: events.Raw{Kind: "run.later", JSON: []byte("\"\u009b2J\"")}})
		show(events.Event{Data: events.LogDamaged{Reason: "an event is missing"}})
	}
	for _, shown := range []string{transcript.String(), lines.String()} {
		assert.Regexp(t, `(?s)step\.warning .*one step is left.*run\.later.*log\.damaged +an event is missing`, shown)
		assert.NotContains(t, shown, "\u009b")
	}
}

func TestEveryPrinterShowsAHooksAnswer(t *testing.T) {
	var transcript, lines, answer, progress strings.Builder
	for _, show := range []Printer{Transcript(&transcript, false), EventLines(&lines), (&Answer{Out: &answer, Progress: &progress}).Print} {
		show(events.Event{Data: events.LLMResponse{Withheld: true}})
		show(events.Event{Data: events.HookResult{Verdict: events.HookReplaced, Text: "Ask us.\x1b[2J"}})
	}
	for _, shown := range []string{transcript.String(), lines.String(), progress.String() + answer.String()} {
		assert.Regexp(t, `(?s)a hook replaced the model's answer.*Ask us\.`, shown)
		assert.NotContains(t, shown, "\x1b")
	}
	assert.NotContains(t, answer.String(), "hook")
}
