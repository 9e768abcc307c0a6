package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// commandTail is how many of a command's last lines are shown.
	commandTail = 5
	// warningWidth lets what went wrong run over several lines.
	warningWidth = 400
	minWidth     = 40
)

// Answer prints the model's text as it streams, and brief lines about the rest.
// It takes the events of one run, and of the sub-agents under it.
type Answer struct {
	Out, Progress io.Writer
	Palette       Palette
	// Width is how many characters fit on a line of progress.
	Width int
	// NameRun says to begin with the run's id and model.
	NameRun bool

	text   answerText
	drafts drafts
	// status is set while a line of progress is on show, to be overwritten.
	status  bool
	started time.Time
	depths  map[string]int     // Of each run, under the first.
	asked   map[callRef]string // The tool of each call that needed approval.
	plan    []events.PlanItem
}

type callRef struct{ run, call string }

// Print is a [Printer].
func (a *Answer) Print(e events.Event) {
	if a.depths == nil {
		a.depths, a.asked, a.started, a.text.w = map[string]int{}, map[callRef]string{}, e.Time, a.Out
	}
	a.showDrafts(e)
	if a.depths[e.Run] == 0 {
		a.printOwn(e)
	}
	switch d := e.Data.(type) {
	case events.ApprovalRequested:
		a.asked[callRef{e.Run, d.CallID}] = d.Name
		a.text.end()
	case events.ApprovalResolved:
		a.line(e, a.Palette.Dim, a.asked[callRef{e.Run, d.CallID}]+" "+verdictLine(d))
	case events.AnswerRequested:
		a.text.end()
		if d.Kind == events.KindJob {
			a.line(e, a.Palette.Dim, d.Name+" "+requestLine(d))
		}
	case events.ToolCall:
		a.call(e, d)
	case events.ToolResult:
		a.result(e, d)
	case events.TimerSet:
		a.write(e, a.Palette.Yellow(waitLine(e, d)))
	case events.LLMRetry:
		a.write(e, a.Palette.Yellow(text.Line(fmt.Sprintf("attempt %d with %s, after: %s", d.Attempt, d.Model, d.Error), warningWidth)))
	}
}

// showDrafts shows the progress of a call that the model is writing. A terminal gets one line,
// which each event overwrites or removes. A log gets a line now and then, for a long call.
func (a *Answer) showDrafts(e events.Event) {
	if a.status {
		fmt.Fprint(a.Progress, eraseLine)
		a.status = false
	}
	call := a.drafts.add(e)
	switch {
	case call == nil:
	case bool(a.Palette):
		a.text.endLine()
		// The line must not wrap, and no character is wider than its bytes.
		fmt.Fprint(a.Progress, a.Palette.Dim(text.Prefix(a.margin(e)+call.line(a.available(e)-1), max(a.Width, minWidth)-1)))
		a.status = true
	case call.grown:
		a.text.endLine()
		fmt.Fprintln(a.Progress, a.margin(e)+call.line(a.available(e)))
	}
}

// printOwn shows the events that are left out for a sub-agent, whose result sums them up.
func (a *Answer) printOwn(e events.Event) {
	switch d := e.Data.(type) {
	case events.RunStarted:
		if a.NameRun {
			a.line(e, a.Palette.Dim, "run "+e.Run+" "+d.Model)
		}
		if d.Origin != nil {
			a.line(e, a.Palette.Dim, originLine(*d.Origin)+", in the session "+e.Session)
		}
		if d.Joined != "" {
			a.line(e, a.Palette.Dim, "it joins the run under way, "+d.Joined)
		}
	case events.RunSteered:
		a.line(e, a.Palette.Dim, "steered: "+d.Input)
	case events.ContextCompacted:
		a.line(e, a.Palette.Dim, compactionLine(d))
	case events.LLMChunk:
		a.text.add(d.Text)
	case events.LLMResponse:
		a.text.complete(d.Text)
		if d.Notes != "" {
			a.write(e, a.Palette.Dim(text.Printable(d.Notes)))
		}
	case events.HookResult:
		a.text.complete(d.Text)
		if d.Verdict == events.HookAnswered || d.Verdict == events.HookReplaced { // The run's end tells of a refusal.
			a.line(e, a.Palette.Dim, hookLine(d))
		}
	case events.StepEnd:
		if d.Partial != "" {
			a.text.completeCut(d.Partial)
			a.line(e, a.Palette.Yellow, CutLine)
		}
	case events.CancelRequested:
		a.line(e, a.Palette.Dim, cancelLine(d))
	case events.RunEnded:
		paint := a.Palette.Red
		if d.Status == events.StatusCompleted || d.Status == events.StatusCancelled {
			paint = a.Palette.Dim
		}
		a.text.end()
		fmt.Fprintln(a.Progress, paint(endLine(e, d, e.Time.Sub(a.started))))
	}
}

func (a *Answer) call(e events.Event, c events.ToolCall) {
	if c.ChildRun != "" {
		a.depths[c.ChildRun] = a.depths[e.Run] + 1
	}
	switch {
	case c.Name == "todo": // Its result is the plan.
	case c.Name == askUserTool: // Its question follows.
	case !c.Until.IsZero() || c.Awaits != "":
		a.line(e, a.Palette.Bold, "→ "+pauseLine(e, c))
	default:
		a.line(e, a.Palette.Bold, "→ "+c.Name+" "+strings.ReplaceAll(keyArguments(c.Arguments), "\n", " ↵ "))
	}
}

func (a *Answer) result(e events.Event, r events.ToolResult) {
	head, lines := fmt.Sprintf("← %s %s", r.Name, r.Status), strings.Split(strings.TrimSpace(r.Output), "\n")
	if r.Recorded != "" {
		head += " (recorded)"
	}
	switch {
	case r.Plan != nil:
		a.showPlan(e, r.Plan)
		return
	case r.Status != events.ToolOK:
		a.write(e, a.Palette.Red(text.Line(head+": "+lines[0], warningWidth)))
		lines = lines[1:]
	case len(lines) == 1:
		a.line(e, a.Palette.Dim, strings.TrimSuffix(head+": "+lines[0], ": "))
		return
	default:
		a.line(e, a.Palette.Dim, head+": "+text.Count(len(lines), "line"))
	}
	if r.Name == "exec" {
		for _, line := range lines[max(len(lines)-commandTail, 0):] {
			a.write(e, a.Palette.Dim("  "+clip(text.Printable(line), a.available(e)-2)))
		}
	}
}

func (a *Answer) showPlan(e events.Event, plan []events.PlanItem) {
	if slices.Equal(plan, a.plan) {
		return
	}
	a.plan = plan
	a.line(e, a.Palette.Bold, "plan: "+text.Count(len(plan), "item"))
	for _, item := range plan {
		switch item.Status {
		case "completed":
			a.line(e, a.Palette.Dim, "[x] "+item.Text)
		case "in_progress":
			a.line(e, a.Palette.Yellow, "[>] "+item.Text)
		default:
			a.line(e, func(s string) string { return s }, "[ ] "+item.Text)
		}
	}
}

// line prints what fits on one line.
func (a *Answer) line(e events.Event, paint func(string) string, line string) {
	a.write(e, paint(text.Line(line, a.available(e))))
}

func (a *Answer) write(e events.Event, line string) {
	a.text.end()
	fmt.Fprintln(a.Progress, a.Palette.Dim(a.margin(e))+line)
}

// margin indents a sub-agent's lines under its call, and names it.
func (a *Answer) margin(e events.Event) string {
	if depth := a.depths[e.Run]; depth > 0 {
		return strings.Repeat("  ", depth) + text.Line(e.Agent, 64) + ": "
	}
	return ""
}

// available is the width that a line has left after its margin.
func (a *Answer) available(e events.Event) int { return max(a.Width-len(a.margin(e)), minWidth) }

// keyArguments returns the arguments that tell most about a call, or else all of them.
func keyArguments(arguments json.RawMessage) string {
	var args struct {
		Command, Task, Pattern, Text, URL, Path, Destination string
		Edits                                                []struct{ Path string }
	}
	_ = json.Unmarshal(arguments, &args) // One of another type tells nothing.
	words := []string{args.Command, args.Task, args.Pattern, args.Text, args.URL, args.Path, args.Destination}
	for _, edit := range args.Edits {
		words = append(words, edit.Path)
	}
	return cmp.Or(strings.TrimSpace(strings.Join(slices.Compact(words), " ")), string(arguments))
}

// answerText shows a model's text once, whether it comes in chunks, whole, or both.
type answerText struct {
	w     io.Writer
	shown strings.Builder
	// midLine says that the last of it has no line break after it.
	midLine bool
	// interrupted is what had been shown when another line ended it, until the text is complete.
	interrupted string
}

func (a *answerText) add(chunk string) {
	if chunk == "" {
		return
	}
	a.shown.WriteString(chunk)
	a.midLine = !strings.HasSuffix(chunk, "\n")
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
	a.interrupted = ""
}

// completeCut is complete for an answer that was cut off. The line of a cancel may have come between.
func (a *answerText) completeCut(partial string) {
	if a.shown.Len() == 0 {
		partial = strings.TrimPrefix(partial, a.interrupted)
	}
	a.complete(partial)
}

// endLine makes room for another line, and remembers what was shown so that complete does not repeat it.
func (a *answerText) endLine() {
	if a.midLine {
		fmt.Fprintln(a.w)
		a.midLine = false
	}
	if markdown, ok := a.w.(*terminal.Markdown); ok {
		markdown.Flush()
	}
}

// end ends the line, and the text with it.
func (a *answerText) end() {
	a.endLine()
	a.interrupted = cmp.Or(a.shown.String(), a.interrupted)
	a.shown.Reset()
}
