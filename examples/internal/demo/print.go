package demo

import (
	"fmt"
	"iter"
	"strings"
	"unicode"

	"github.com/keel-agents/keel/events"
)

const longestLine = 300

// Say tells the reader what comes next.
func Say(format string, args ...any) { fmt.Printf("\n== "+format+"\n", args...) }

// Follow prints a run to its end. It is an error if the run did not complete.
func Follow(run iter.Seq2[events.Event, error]) error {
	for e, err := range run {
		if err != nil {
			return err
		}
		if err := show(e); err != nil {
			return err
		}
	}
	return nil
}

// show prints the events that tell the story, and returns the failure of a run.
func show(e events.Event) error {
	who := e.Session
	if e.ParentRun != "" {
		who = "  " + e.Agent
	}
	line := func(format string, args ...any) {
		fmt.Printf("%-10s %-18s %s\n", who, e.Type(), oneLine(fmt.Sprintf(format, args...)))
	}
	switch d := e.Data.(type) {
	case events.SkillMatched:
		line("%s, by %s", d.ID, d.By)
	case events.ToolCall:
		line("%s %s", d.Name, d.Arguments)
	case events.ToolResult:
		line("%s %s: %s", d.Name, d.Status, shorten(d.Output))
	case events.ApprovalRequested:
		line("%s %s, because %s", d.Name, d.Arguments, d.Reason)
	case events.ApprovalResolved:
		line("approved: %t, by %s", d.Approved, d.By)
	case events.RunEnded:
		line("%s: %s", d.Status, d.Output)
		if d.Error != nil {
			return fmt.Errorf("the run failed: %w", d.Error)
		}
		if d.Status != events.StatusCompleted {
			return fmt.Errorf("the run ended as %s", d.Status)
		}
	}
	return nil
}

func shorten(s string) string {
	if runes := []rune(s); len(runes) > longestLine {
		return string(runes[:longestLine]) + "…"
	}
	return s
}

// oneLine also keeps what a model or a tool wrote from steering the terminal.
func oneLine(s string) string {
	return strings.Join(strings.FieldsFunc(s, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsGraphic(r) }), " ")
}
