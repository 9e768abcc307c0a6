package cli

import (
	"bytes"
	"fmt"
	"io"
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

// Story prints a run as a reader would tell it. Unless full is set, it shows only
// the start of long inputs and results.
func Story(w io.Writer, full bool) Printer {
	s := &story{w: w, full: full, answer: answerText{w: &indenter{w: w, prefix: margin + "  "}}, calls: map[string]storyCall{}}
	return s.print
}

type story struct {
	w      io.Writer
	full   bool
	answer answerText
	// When the run and the latest model call began.
	started, asked time.Time
	calls          map[string]storyCall
}

// storyCall is a tool call as the story last told it.
type storyCall struct {
	events.ToolCall
	since time.Time
}

func (s *story) print(e events.Event) {
	switch d := e.Data.(type) {
	case events.RunStarted:
		s.started = e.Time
		fmt.Fprintf(s.w, "run      %s\nagent    %s\nsession  %s\nstarted  %s\n",
			text.Line(e.Run, 64), text.Line(e.Agent, 80), text.Line(e.Session, 200), e.Time.Local().Format("2006-01-02 15:04:05 MST"))
		if e.ParentRun != "" {
			fmt.Fprintf(s.w, "parent   %s\n", text.Line(e.ParentRun, 64))
		}
		if d.Origin != nil {
			fmt.Fprintf(s.w, "origin   %s\n", originLine(*d.Origin))
		}
		fmt.Fprintln(s.w)
		s.say(e, "prompt")
		s.quote(d.Input)
		for _, a := range d.Attachments {
			s.quote(fmt.Sprintf("[attached: %s %s, %s]", a.Name, a.MediaType, text.Count(len(a.Data), "byte")))
		}
	case events.SkillIndexed, events.SkillMatched, events.SkillLoaded:
		s.say(e, "  "+skillLine(d))
	case events.StepStart:
		s.asked = e.Time
		s.say(e, fmt.Sprintf("step %d: %s", e.Step, d.Model))
		s.quote(d.Repair)
	case events.ContextCompacted:
		s.asked = e.Time
		s.say(e, "  "+compactionLine(d))
		s.quote(d.Summary)
	case events.LLMChunk:
		s.answer.add(d.Text)
	case events.LLMRetry:
		s.asked = e.Time
		s.say(e, fmt.Sprintf("  attempt %d with %s, after: %s", d.Attempt, d.Model, text.Line(d.Error, 1000)))
	case events.LLMResponse:
		s.response(e, d)
	case events.ApprovalRequested:
		s.noteChange(e, events.ToolCall{CallID: d.CallID, Name: d.Name, Arguments: d.Arguments})
		s.say(e, "  ? "+s.callName(d.CallID)+" waits for approval"+approvalTerms(d))
		if len(d.Warnings) > 0 {
			s.say(e, "    it "+WarningLine(d))
		}
	case events.ApprovalResolved:
		s.say(e, "  ! "+s.callName(d.CallID)+" "+verdictLine(d))
		s.calls[d.CallID] = storyCall{s.calls[d.CallID].ToolCall, e.Time} // The wait was not the tool's time.
	case events.ToolCall:
		s.release(e, d)
	case events.ToolResult:
		s.say(e, fmt.Sprintf("  ← %s: %s in %s", text.Line(d.Name, 80), d.Status, Duration(e.Time.Sub(s.calls[d.CallID].since))))
		s.quote(d.Output)
	case events.TimerSet:
		s.say(e, "  "+waitLine(e, d))
	case events.CancelRequested:
		s.say(e, cancelLine(d))
	case events.RunEnded:
		s.say(e, endLine(e, d, e.Time.Sub(s.started)))
	case events.Raw:
		s.say(e, string(d.Kind))
	}
}

func (s *story) response(e events.Event, r events.LLMResponse) {
	s.answer.complete(r.Text)
	line := fmt.Sprintf("  model took %s: %s", Duration(e.Time.Sub(s.asked)), Tokens(r.Usage))
	if r.Finish != events.FinishStop && r.Finish != events.FinishToolCalls {
		line += "; stopped for " + string(r.Finish)
	}
	s.say(e, line)
	if r.Reasoning != "" {
		s.quote("reasoning: " + r.Reasoning)
	}
	for _, call := range r.ToolCalls {
		s.calls[call.CallID] = storyCall{call, e.Time}
		s.say(e, "  → "+s.callLine(call))
	}
}

func (s *story) release(e events.Event, c events.ToolCall) {
	s.noteChange(e, c)
	switch {
	case !c.Until.IsZero() || c.Awaits != "":
		s.say(e, "    "+pauseLine(e, c))
	case c.ChildRun != "":
		s.say(e, fmt.Sprintf("    %s is a run of its own: kctl replay %s", s.callName(c.CallID), c.ChildRun))
	}
}

// noteChange tells if the tool gets other arguments than the story has shown.
func (s *story) noteChange(e events.Event, c events.ToolCall) {
	if told := s.calls[c.CallID]; !bytes.Equal(text.CanonicalJSON(told.Arguments), text.CanonicalJSON(c.Arguments)) {
		s.say(e, "    changed by binding or middleware to: "+s.callLine(c))
		s.calls[c.CallID] = storyCall{c, told.since}
	}
}

func (s *story) callName(id string) string {
	return fmt.Sprintf("%s (%s)", text.Line(s.calls[id].Name, 80), id)
}

func (s *story) callLine(c events.ToolCall) string {
	width := excerptWidth
	if s.full {
		width += len(c.Arguments) + len(c.RawArguments)
	}
	return callLine(c, width)
}

// say prints a line at its time since the start of the run.
func (s *story) say(e events.Event, line string) {
	s.answer.end()
	fmt.Fprintf(s.w, "%8.3fs  %s\n", e.Time.Sub(s.started).Seconds(), strings.ReplaceAll(text.Printable(line), "\n", "\n"+margin))
}

func (s *story) quote(body string) {
	if body == "" {
		return
	}
	lines := strings.Split(strings.TrimRight(text.Printable(body), "\n"), "\n")
	if more := len(lines) - excerptLines; !s.full && more > 1 {
		lines = append(lines[:excerptLines], fmt.Sprintf("… %d more lines (--full shows them)", more))
	}
	for _, line := range lines {
		if !s.full {
			line = clip(line, 2*excerptWidth)
		}
		fmt.Fprintf(s.w, "%s  │ %s\n", margin, line)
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
