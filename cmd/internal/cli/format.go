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

// PrintJSON writes a value as one line, with control characters escaped so that it is safe on a terminal.
func PrintJSON[T any](w io.Writer, value T) { printJSON(w, value, "") }

// PrintIndentedJSON is [PrintJSON] laid out for reading.
func PrintIndentedJSON[T any](w io.Writer, value T) { printJSON(w, value, "  ") }

func printJSON[T any](w io.Writer, value T, indent string) {
	var encoded strings.Builder
	enc := json.NewEncoder(&encoded)
	enc.SetEscapeHTML(false)
	enc.SetIndent("", indent)
	_ = enc.Encode(value) // Whatever is printed came as JSON.
	fmt.Fprint(w, text.EscapeControls(encoded.String()))
}

// JSONLines prints each event as a CloudEvent on a line of its own.
func JSONLines(w io.Writer) Printer { return func(e events.Event) { PrintJSON(w, e) } }

// Duration formats d with less precision the longer it is.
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

// Dollars formats a cost. It returns "" for 0, which means that the cost is unknown.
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
	s := text.Count(u.Input, "token") + " in"
	if u.Cached > 0 {
		s += fmt.Sprintf(" (%d cached)", u.Cached)
	}
	return strings.TrimSuffix(fmt.Sprintf("%s, %d out, %s", s, u.Output, Dollars(u.Dollars)), ", ") + EstimateMark(u)
}

// EstimateMark follows figures of which some are estimates, and is "" for any others.
func EstimateMark(u events.Usage) string {
	if u.Estimated {
		return " (estimated)"
	}
	return ""
}

// ServerLine describes an MCP server's status in one line.
func ServerLine(s events.ServerStatus) string {
	line := s.Name + " is " + string(s.State)
	switch {
	case s.Up():
		line += ", with " + text.Count(len(s.Tools), "tool")
	case s.Error != "":
		line += ": " + s.Error
	}
	return text.Line(line, 500)
}

// clip shortens a line to n bytes, and keeps its spacing.
func clip(line string, n int) string {
	if len(line) > n {
		return text.Prefix(line, n-1) + "…"
	}
	return line
}

func callLine(c events.ToolCall, width int) string {
	arguments := string(c.Arguments)
	if c.RawArguments != "" {
		arguments = c.RawArguments
	}
	return text.Line(c.Name+" "+arguments, width)
}

func hookLine(r events.HookResult) string {
	switch r.Verdict {
	case events.HookAnswered:
		return "a hook answered, with no model"
	case events.HookRefused:
		return "a hook ended the run: " + text.Line(r.Reason, warningWidth)
	default:
		return "a hook " + text.Line(string(r.Verdict), 40) + " the model's answer"
	}
}

func cancelLine(c events.CancelRequested) string {
	return byAndWhy("cancel requested", c.By, c.Reason)
}

func verdictLine(v events.ApprovalResolved) string {
	if v.Correction != nil {
		return byAndWhy("approved with other arguments", v.By, v.Reason)
	}
	if v.Approved {
		return byAndWhy("approved", v.By, v.Reason)
	}
	return byAndWhy("denied", v.By, v.Reason)
}

func byAndWhy(line, by, reason string) string {
	if by != "" {
		line += " by " + by
	}
	if reason != "" {
		line += ": " + reason
	}
	return text.Line(line, 300)
}

// WarningLine says, with nothing left out, why a call that has warnings waits.
func WarningLine(r events.ApprovalRequested) string {
	return "needs approval because " + visible(r.Reason)
}

// approvalTerms says why a call waits and for how long, if a rule says either. It leaves
// a reason that has warnings to [WarningLine].
func approvalTerms(r events.ApprovalRequested) string {
	terms := ""
	if r.Reason != "" && len(r.Warnings) == 0 {
		terms += " (" + text.Line(r.Reason, 300) + ")"
	}
	if !r.Expires.IsZero() {
		terms += ", until " + r.Expires.Local().Format(time.DateTime)
	}
	parts := []string{terms}
	if r.VoidOn != nil {
		for _, on := range r.VoidOn.Events {
			parts = append(parts, "void on "+text.Line(on.Event, 200))
		}
	}
	return strings.Join(parts, ", ")
}

func pauseLine(e events.Event, c events.ToolCall) string {
	span := fmt.Sprintf("%s, until %s", Duration(c.Until.Sub(e.Time)), c.Until.Local().Format(time.DateTime))
	switch subject := text.Line(c.Awaits, 200); {
	case subject == "":
		return "sleep for " + span
	case c.Until.IsZero():
		return "wait for an event on " + subject
	default:
		return "wait for an event on " + subject + ", for at most " + span
	}
}

// skillLine describes a skill.* event.
func skillLine(data events.Data) string {
	switch d := data.(type) {
	case events.SkillIndexed:
		return fmt.Sprintf("may use %d of %s", len(d.Enabled), text.Count(len(d.Available), "skill"))
	case events.SkillMatched:
		return fmt.Sprintf("the skill %s leads, by %s", text.Line(d.ID, 80), text.Line(d.By, 20))
	case events.SkillLoaded:
		return fmt.Sprintf("loaded %s: %s", text.Line(d.ID, 80), text.Count(d.Bytes, "byte"))
	default:
		return ""
	}
}

// CutLine follows an answer that did not reach its end.
const CutLine = "[the answer was cut off here]"

func compactionLine(c events.ContextCompacted) string {
	return fmt.Sprintf("compacted the conversation (%s), keeping %s", text.Line(string(c.Strategy), 20), text.Count(c.Kept, "message"))
}

func originLine(o events.Origin) string {
	return text.Line(fmt.Sprintf("%s of %s at step %d", o.Kind, o.Run, o.Step), 200)
}

func waitLine(e events.Event, t events.TimerSet) string {
	return text.Line(fmt.Sprintf("waiting %s: %s", Duration(t.Until.Sub(e.Time)), t.Reason), 1000)
}

// endLine sums up a run that took a given time.
func endLine(e events.Event, ended events.RunEnded, took time.Duration) string {
	line := fmt.Sprintf("%s in %s: %s, %s", ended.Status, Duration(took), text.Count(e.Step, "step"), Tokens(ended.Usage))
	switch {
	case ended.Error != nil:
		line += fmt.Sprintf("\n%s error: %s", ended.Error.Source, ended.Error.Message)
	case ended.Status == events.StatusMaxSteps:
		line += "\nThe model had not answered by then; raise the agent's max_steps."
	case ended.Quota != nil:
		line += "\nIt was stopped because " + ended.Quota.Error() + "."
	case ended.Status == events.StatusOverBudget:
		line += fmt.Sprintf("\nThe run spent its budget of %s; raise budget.%[1]s.", ended.Spent)
	}
	return text.Printable(line)
}

// Palette colours text if it is true, and leaves it plain if it is false.
type Palette bool

// Dim is for what a reader may skip.
func (p Palette) Dim(s string) string { return p.paint("2", s) }

// Bold is for what a reader must not miss.
func (p Palette) Bold(s string) string { return p.paint("1", s) }

// Red is for what failed or goes away.
func (p Palette) Red(s string) string { return p.paint("31", s) }

// Green is for what is added.
func (p Palette) Green(s string) string { return p.paint("32", s) }

// Yellow is for what waits for a person.
func (p Palette) Yellow(s string) string { return p.paint("33", s) }

func (p Palette) paint(code, s string) string {
	if !bool(p) || s == "" {
		return s
	}
	return "\x1b[" + code + "m" + s + "\x1b[0m"
}

// EventLines prints one line for each logged event, so that many runs can share a screen.
func EventLines(w io.Writer) Printer {
	return func(e events.Event) {
		if e.Type() == events.TypeLLMChunk {
			return
		}
		line := fmt.Sprintf("%s  %s  %s  %-18s %s",
			e.Time.Local().Format(time.TimeOnly), text.Line(e.Run, 64), text.Line(e.Agent, 64), text.Line(string(e.Type()), 40), text.Line(detail(e), 100))
		fmt.Fprintln(w, strings.TrimSpace(line))
	}
}

// detail says in a few words what an event holds. It is what [EventLines] shows of every event, and
// what [Transcript] shows of one for which it has no case. A type with no case here shows its JSON.
func detail(e events.Event) string {
	switch d := e.Data.(type) {
	case events.RunStarted:
		if e.ParentRun != "" {
			return "for " + e.ParentRun + ": " + d.Input
		}
		return d.Input
	case events.RunSteered:
		return "by " + d.Run + ": " + d.Input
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
	case events.HookResult:
		return strings.TrimSuffix(hookLine(d)+": "+d.Text, ": ")
	case events.ApprovalRequested:
		return fmt.Sprintf("%s %s %s", d.CallID, d.Name, d.Arguments)
	case events.ApprovalResolved:
		return d.CallID + " " + verdictLine(d)
	case events.AnswerRequested:
		return d.CallID + " " + d.Name + " " + requestLine(d)
	case events.AnswerGiven:
		return d.CallID + " " + answerLine(d)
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
	case events.LogDamaged:
		return d.Reason
	case events.StepEnd, events.TimerFired, events.RunResumed:
		return "" // Their type says it all.
	default:
		raw, _ := events.Encode(d) // If it fails, the type alone is shown.
		return string(raw.JSON)
	}
}
