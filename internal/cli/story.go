package cli

import (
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
	s := &story{w: w, full: full, answer: answerText{w: &indenter{w: w, prefix: margin + "  "}}, calls: map[string]time.Time{}}
	return s.print
}

type story struct {
	w      io.Writer
	full   bool
	answer answerText
	// When the run, the latest model call and each tool call began.
	started, asked time.Time
	calls          map[string]time.Time
}

func (s *story) print(e events.Event) {
	switch d := e.Data.(type) {
	case events.RunStarted:
		s.started = e.Time
		fmt.Fprintf(s.w, "run      %s\nagent    %s\nsession  %s\nstarted  %s\n\n",
			e.Run, text.Line(e.Agent, 80), text.Line(e.Session, 200), e.Time.Local().Format("2006-01-02 15:04:05 MST"))
		s.say(e, "prompt")
		s.quote(d.Input)
		for _, a := range d.Attachments {
			s.quote(fmt.Sprintf("[attached: %s %s, %d bytes]", a.Name, a.MediaType, len(a.Data)))
		}
	case events.StepStart:
		s.asked = e.Time
		s.say(e, fmt.Sprintf("step %d: %s", e.Step, d.Model))
		s.quote(d.Repair)
	case events.LLMChunk:
		s.answer.add(d.Text)
	case events.LLMRetry:
		s.asked = e.Time
		s.say(e, fmt.Sprintf("  attempt %d with %s, after: %s", d.Attempt, d.Model, text.Line(d.Error, 1000)))
	case events.LLMResponse:
		s.response(e, d)
	case events.ToolResult:
		s.say(e, fmt.Sprintf("  ← %s: %s in %s", text.Line(d.Name, 80), d.Status, Duration(e.Time.Sub(s.calls[d.CallID]))))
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
		s.calls[call.CallID] = e.Time
		width := excerptWidth
		if s.full {
			width += len(call.Arguments) + len(call.RawArguments)
		}
		s.say(e, "  → "+callLine(call, width))
	}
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
		if short := text.Prefix(line, 2*excerptWidth); !s.full && short != line {
			line = short + "…"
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

// Ticker prints one line for each logged event, so that many runs can share a screen.
func Ticker(w io.Writer) Printer {
	return func(e events.Event) {
		detail := ""
		switch d := e.Data.(type) {
		case events.LLMChunk:
			return
		case events.RunStarted:
			detail = d.Input
		case events.StepStart:
			detail = d.Model
		case events.LLMRetry:
			detail = d.Error
		case events.LLMResponse:
			detail = d.Text
		case events.ToolCall:
			detail = callLine(d, 100)
		case events.ToolResult:
			detail = fmt.Sprintf("%s %s: %s", d.Name, d.Status, d.Output)
		case events.TimerSet:
			detail = waitLine(e, d)
		case events.RunEnded:
			if detail = string(d.Status); d.Error != nil {
				detail += ": " + d.Error.Message
			}
		}
		line := fmt.Sprintf("%s  %s  %s  %-16s %s",
			e.Time.Local().Format(time.TimeOnly), e.Run, text.Line(e.Agent, 64), text.Line(string(e.Type()), 40), text.Line(detail, 100))
		fmt.Fprintln(w, strings.TrimSpace(line))
	}
}
