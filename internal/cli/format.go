package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Printer shows a run's events as they come.
type Printer func(events.Event)

// PrintJSON writes a value as one line.
func PrintJSON[T any](w io.Writer, value T) {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(value) // A closed pipe ends the process by its signal.
}

// JSONLines prints each event as a CloudEvent on a line of its own.
func JSONLines(w io.Writer) Printer { return func(e events.Event) { PrintJSON(w, e) } }

// Duration rounds to what a reader cares about.
func Duration(d time.Duration) string {
	switch {
	case d < time.Millisecond:
		return "<1ms"
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < time.Minute:
		return d.Round(100 * time.Millisecond).String()
	default:
		return d.Round(time.Second).String()
	}
}

// Dollars returns "" for a cost that is not known.
func Dollars(dollars float64) string {
	switch {
	case dollars == 0:
		return ""
	case dollars < 0.0001:
		return "<$0.0001"
	default:
		return fmt.Sprintf("$%.4f", dollars)
	}
}

// Tokens describes usage, with its cost where that is known.
func Tokens(u events.Usage) string {
	s := fmt.Sprintf("%d tokens in", u.Input)
	if u.Cached > 0 {
		s += fmt.Sprintf(" (%d cached)", u.Cached)
	}
	return strings.TrimSuffix(fmt.Sprintf("%s, %d out, %s", s, u.Output, Dollars(u.Dollars)), ", ")
}

func callLine(c events.ToolCall, width int) string {
	arguments := string(c.Arguments)
	if c.RawArguments != "" {
		arguments = c.RawArguments
	}
	return text.Line(c.Name+" "+arguments, width)
}

func cancelLine(c events.CancelRequested) string {
	line := "cancel requested"
	if c.By != "" {
		line += " by " + c.By
	}
	if c.Reason != "" {
		line += ": " + c.Reason
	}
	return text.Line(line, 300)
}

func waitLine(e events.Event, t events.TimerSet) string {
	return text.Line(fmt.Sprintf("waiting %s: %s", Duration(t.Until.Sub(e.Time)), t.Reason), 1000)
}

// endLine sums up a run that took a given time.
func endLine(e events.Event, ended events.RunEnded, took time.Duration) string {
	steps := fmt.Sprintf("%d steps", e.Step)
	if e.Step == 1 {
		steps = "1 step"
	}
	line := fmt.Sprintf("%s in %s: %s, %s", ended.Status, Duration(took), steps, Tokens(ended.Usage))
	switch {
	case ended.Error != nil:
		line += fmt.Sprintf("\n%s error: %s", ended.Error.Source, ended.Error.Message)
	case ended.Status == events.StatusMaxSteps:
		line += "\nThe model had not answered by then; raise the agent's max_steps."
	}
	return text.Printable(line)
}

// answerText shows a model's text once, whether it comes in chunks, whole, or both.
type answerText struct {
	w     io.Writer
	shown strings.Builder
}

func (a *answerText) add(chunk string) {
	a.shown.WriteString(chunk)
	fmt.Fprint(a.w, text.Printable(chunk))
}

// complete shows what the chunks left out of the whole text, and ends the line.
func (a *answerText) complete(whole string) {
	rest, continues := strings.CutPrefix(whole, a.shown.String())
	if !continues {
		a.end()
	}
	a.add(rest)
	a.end()
}

func (a *answerText) end() {
	if shown := a.shown.String(); shown != "" && !strings.HasSuffix(shown, "\n") {
		fmt.Fprintln(a.w)
	}
	a.shown.Reset()
}
