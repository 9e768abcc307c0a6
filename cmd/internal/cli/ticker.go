package cli

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Ticker prints one line for each logged event, so that many runs can share a screen.
func Ticker(w io.Writer) Printer {
	return func(e events.Event) {
		if e.Type() == events.TypeLLMChunk {
			return
		}
		line := fmt.Sprintf("%s  %s  %s  %-18s %s",
			e.Time.Local().Format(time.TimeOnly), text.Line(e.Run, 64), text.Line(e.Agent, 64), text.Line(string(e.Type()), 40), text.Line(detail(e), 100))
		fmt.Fprintln(w, strings.TrimSpace(line))
	}
}

func detail(e events.Event) string {
	switch d := e.Data.(type) {
	case events.RunStarted:
		if e.ParentRun != "" {
			return "for " + e.ParentRun + ": " + d.Input
		}
		return d.Input
	case events.SkillIndexed, events.SkillMatched, events.SkillLoaded:
		return skillLine(d)
	case events.StepStart:
		return d.Model
	case events.ContextCompacted:
		return compactionLine(d)
	case events.ToolRewritten:
		return d.Name
	case events.LLMRetry:
		return d.Error
	case events.LLMResponse:
		return d.Text
	case events.ApprovalRequested:
		return fmt.Sprintf("%s %s %s", d.CallID, d.Name, d.Arguments)
	case events.ApprovalResolved:
		return d.CallID + " " + verdictLine(d)
	case events.ToolCall:
		switch {
		case !d.Until.IsZero() || d.Awaits != "":
			return pauseLine(e, d)
		case d.ChildRun != "":
			return d.Name + " as " + d.ChildRun
		}
		return callLine(d, 100)
	case events.ToolStart:
		return d.Name
	case events.ToolResult:
		return fmt.Sprintf("%s %s: %s", d.Name, d.Status, d.Output)
	case events.TimerSet:
		return waitLine(e, d)
	case events.CancelRequested:
		return cancelLine(d)
	case events.RunEnded:
		switch {
		case d.Error != nil:
			return fmt.Sprintf("%s: %s", d.Status, d.Error.Message)
		case d.Spent != "":
			return fmt.Sprintf("%s: %s", d.Status, d.Spent)
		}
		return string(d.Status)
	}
	return ""
}
