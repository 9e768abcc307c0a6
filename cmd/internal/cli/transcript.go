package cli

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	margin       = "           "
	excerptLines = 8
	excerptWidth = 200
)

// Transcript prints a run step by step, with times and token counts. Unless full is set,
// it shows only the start of long inputs and results.
func Transcript(w io.Writer, full bool) Printer {
	t := &transcript{w: w, full: full, answer: answerText{w: &indenter{w: w, prefix: margin + "  "}}, calls: map[string]shownCall{}}
	return t.print
}

type transcript struct {
	w      io.Writer
	full   bool
	answer answerText
	drafts drafts
	// When the run and the latest model call began.
	started, asked time.Time
	calls          map[string]shownCall
}

// shownCall is a tool call as the transcript last showed it.
type shownCall struct {
	events.ToolCall
	since time.Time
}

func (t *transcript) print(e events.Event) {
	if call := t.drafts.add(e); call != nil && call.grown {
		t.answer.endLine()
		t.printLine(e, "  "+call.line(excerptWidth/2))
	}
	switch d := e.Data.(type) {
	case events.RunStarted:
		t.started = e.Time
		fmt.Fprintf(t.w, "run      %s\nagent    %s\nsession  %s\nstarted  %s\n",
			text.Line(e.Run, 64), text.Line(e.Agent, 80), text.Line(e.Session, 200), e.Time.Local().Format("2006-01-02 15:04:05 MST"))
		if caller := d.Caller.String(); caller != "" {
			fmt.Fprintf(t.w, "caller   %s\n", text.Line(caller, 400))
		}
		for _, name := range slices.Sorted(maps.Keys(d.Labels)) {
			fmt.Fprintf(t.w, "label    %s\n", text.Line(name+"="+d.Labels[name], 400))
		}
		if e.ParentRun != "" {
			fmt.Fprintf(t.w, "parent   %s\n", text.Line(e.ParentRun, 64))
		}
		if d.Joined != "" {
			fmt.Fprintf(t.w, "joined   %s\n", text.Line(d.Joined, 64))
		}
		if d.Origin != nil {
			fmt.Fprintf(t.w, "origin   %s\n", originLine(*d.Origin))
		}
		fmt.Fprintln(t.w)
		t.line(e, "prompt")
		t.quotePrompt(d.Input, d.Attachments)
	case events.RunSteered:
		t.line(e, "steered by the prompt of "+text.Line(d.Run, 64))
		t.quotePrompt(d.Input, d.Attachments)
	case events.SkillIndexed, events.SkillMatched, events.SkillLoaded:
		t.line(e, "  "+skillLine(d))
	case events.StepStart:
		t.asked = e.Time
		t.line(e, fmt.Sprintf("step %d: %s", e.Step, d.Model))
		t.quote(d.Repair)
	case events.ContextCompacted:
		t.asked = e.Time
		t.line(e, "  "+compactionLine(d))
		t.quote(d.Summary)
	case events.LLMChunk:
		t.answer.add(d.Text)
	case events.LLMRetry:
		t.asked = e.Time
		t.line(e, fmt.Sprintf("  attempt %d with %s, after: %s", d.Attempt, d.Model, text.Line(d.Error, 1000)))
	case events.LLMResponse:
		t.response(e, d)
	case events.HookResult:
		t.line(e, "  "+hookLine(d))
		t.answer.complete(d.Text)
	case events.ApprovalRequested:
		t.printRewrite(e, events.ToolCall{CallID: d.CallID, Name: d.Name, Arguments: d.Arguments})
		t.line(e, "  ? "+t.callName(d.CallID)+" waits for approval"+approvalTerms(d))
		if len(d.Warnings) > 0 {
			t.line(e, "    it "+WarningLine(d))
		}
	case events.ApprovalResolved:
		t.line(e, "  ! "+t.callName(d.CallID)+" "+verdictLine(d))
		t.calls[d.CallID] = shownCall{t.calls[d.CallID].ToolCall, e.Time} // The wait was not the tool's time.
		if d.Correction != nil {
			corrected := events.ToolCall{CallID: d.CallID, Name: t.calls[d.CallID].Name, Arguments: d.Correction.Final}
			t.line(e, "    corrected to: "+t.callLine(corrected))
			t.calls[d.CallID] = shownCall{corrected, e.Time}
		}
	case events.AnswerRequested:
		t.line(e, "  ? "+t.callName(d.CallID)+" "+requestLine(d))
	case events.AnswerGiven:
		t.line(e, "  ! "+t.callName(d.CallID)+" "+answerLine(d))
	case events.ToolCall:
		t.toolCall(e, d)
	case events.ToolResult:
		how := "in " + Duration(e.Time.Sub(t.calls[d.CallID].since))
		if d.Recorded != "" {
			how = "as recorded in " + text.Line(d.Recorded, 200)
		}
		t.line(e, fmt.Sprintf("  ← %s: %s %s", text.Line(d.Name, 80), d.Status, how))
		t.quote(d.Output)
	case events.TimerSet:
		t.line(e, "  "+waitLine(e, d))
	case events.StepEnd:
		if d.Partial != "" {
			t.answer.completeCut(d.Partial)
			t.line(e, "  "+CutLine)
		}
	case events.CancelRequested:
		t.line(e, cancelLine(d))
	case events.RunEnded:
		if d.Joined != "" && t.asked.IsZero() { // The steps that gave its answer were not shown.
			t.answer.complete(d.Output)
		}
		t.line(e, endLine(e, d, e.Time.Sub(t.started)))
	case events.ToolStart, events.ToolRewritten, events.TimerFired, events.RunResumed:
		// These are silent: the lines before and after them say all that a reader needs.
	default:
		t.line(e, strings.TrimSpace(string(e.Type())+" "+text.Line(detail(e), excerptWidth)))
	}
}

func (t *transcript) quotePrompt(input string, attachments []events.Attachment) {
	t.quote(input)
	for _, a := range attachments {
		t.quote(fmt.Sprintf("[attached: %s %s, %s]", a.Name, a.MediaType, text.Count(len(a.Data), "byte")))
	}
}

func (t *transcript) response(e events.Event, r events.LLMResponse) {
	t.answer.complete(r.Text)
	line := fmt.Sprintf("  model took %s: %s", Duration(e.Time.Sub(t.asked)), Tokens(r.Usage))
	if r.Finish != events.FinishStop && r.Finish != events.FinishToolCalls {
		line += r.StopDetails.Explain("; stopped for " + string(r.Finish))
	}
	t.line(e, line)
	if r.Reasoning != "" {
		t.quote("reasoning: " + r.Reasoning)
	}
	for _, call := range r.ToolCalls {
		t.calls[call.CallID] = shownCall{call, e.Time}
		t.line(e, "  → "+t.callLine(call))
	}
}

func (t *transcript) toolCall(e events.Event, c events.ToolCall) {
	t.printRewrite(e, c)
	switch {
	case !c.Until.IsZero() || c.Awaits != "":
		t.line(e, "    "+pauseLine(e, c))
	case c.ChildRun != "":
		t.line(e, fmt.Sprintf("    %s is a run of its own: kctl replay %s", t.callName(c.CallID), c.ChildRun))
	}
}

// printRewrite prints the arguments that the tool gets, if they differ from those already shown.
func (t *transcript) printRewrite(e events.Event, c events.ToolCall) {
	if shown := t.calls[c.CallID]; !text.SameJSON(shown.Arguments, c.Arguments) {
		t.line(e, "    changed by binding or middleware to: "+t.callLine(c))
		t.calls[c.CallID] = shownCall{c, shown.since}
	}
}

func (t *transcript) callName(id string) string {
	return fmt.Sprintf("%s (%s)", text.Line(t.calls[id].Name, 80), id)
}

func (t *transcript) callLine(c events.ToolCall) string {
	width := excerptWidth
	if t.full {
		width += len(c.Arguments) + len(c.RawArguments)
	}
	return callLine(c, width)
}

// line prints a line after its time since the start of the run.
func (t *transcript) line(e events.Event, line string) {
	t.answer.end()
	t.printLine(e, line)
}

func (t *transcript) printLine(e events.Event, line string) {
	fmt.Fprintf(t.w, "%8.3fs  %s\n", e.Time.Sub(t.started).Seconds(), strings.ReplaceAll(text.Printable(line), "\n", "\n"+margin))
}

func (t *transcript) quote(body string) {
	if body == "" {
		return
	}
	lines := strings.Split(strings.TrimRight(text.Printable(body), "\n"), "\n")
	if more := len(lines) - excerptLines; !t.full && more > 1 {
		lines = append(lines[:excerptLines], fmt.Sprintf("… %d more lines (--full shows them)", more))
	}
	for _, line := range lines {
		if !t.full {
			line = clip(line, 2*excerptWidth)
		}
		fmt.Fprintf(t.w, "%s  │ %s\n", margin, line)
	}
}

// indenter puts a prefix before each line that has any text.
type indenter struct {
	w       io.Writer
	prefix  string
	midLine bool
}

func (in *indenter) Write(p []byte) (int, error) {
	var out strings.Builder
	for line := range strings.Lines(string(p)) {
		if !in.midLine && line != "\n" {
			out.WriteString(in.prefix)
		}
		out.WriteString(line)
		in.midLine = !strings.HasSuffix(line, "\n")
	}
	_, err := io.WriteString(in.w, out.String())
	return len(p), err
}
