package cli

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func TestAnAnswerThatIsCutOffIsShownOnce(t *testing.T) {
	chunk, cancel, end := events.LLMChunk{Text: "Once upon"}, events.CancelRequested{}, events.StepEnd{Partial: "Once upon"}
	printers := map[string]func(io.Writer) Printer{
		"answer":     func(w io.Writer) Printer { return (&Answer{Out: w, Progress: w}).Print },
		"transcript": func(w io.Writer) Printer { return Transcript(w, false) },
	}
	for name, newPrinter := range printers {
		for _, log := range [][]events.Data{{chunk, cancel, end}, {chunk, end}, {cancel, end}} {
			var out strings.Builder
			show := newPrinter(&out)
			for _, data := range log {
				show(events.Event{Data: data})
			}
			assert.Equal(t, 1, strings.Count(out.String(), "Once upon"), "%s: %s", name, &out)
			assert.Contains(t, out.String(), CutLine, name)
		}
	}
}
