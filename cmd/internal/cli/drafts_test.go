package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func piece(arguments string) events.Event {
	return events.Event{Data: events.LLMChunk{ToolCall: &events.ToolCallChunk{Name: "write_file", Arguments: arguments}}}
}

func TestATerminalShowsACallAsItIsWritten(t *testing.T) {
	var out, progress strings.Builder
	answer := &Answer{Out: &out, Progress: &progress, Palette: true, Width: 80}
	answer.Print(piece(`{"content":"one\n`))
	assert.Contains(t, progress.String(), `write_file, 17 bytes so far: {"content":"one ↵`)
	answer.Print(piece("\x1b[2J" + strings.Repeat("語", 20) + "end"))
	_, status, _ := strings.Cut(progress.String(), eraseLine)
	assert.Contains(t, status, "語end")
	assert.NotContains(t, status, "\x1b[2J")
	assert.NotContains(t, progress.String(), "\n")

	answer.Print(events.Event{Data: events.LLMResponse{Notes: "Next I save it."}})
	assert.True(t, strings.HasSuffix(progress.String(), eraseLine+answer.Palette.Dim("Next I save it.")+"\n"), progress.String())
	assert.Empty(t, out.String(), "none of it is the answer")
}

func TestALogShowsALongCallEachTimeItDoubles(t *testing.T) {
	var progress, transcript strings.Builder
	answer := &Answer{Out: &progress, Progress: &progress, Width: 80}
	for _, show := range []Printer{answer.Print, Transcript(&transcript, false)} {
		for range 20 {
			show(piece(strings.Repeat("x", 64)))
		}
		show(events.Event{Data: events.LLMRetry{}})
		show(piece("{}"))
	}
	for _, shown := range []string{progress.String(), transcript.String()} {
		assert.Regexp(t, `(?s)write_file, 256 bytes.*512 bytes.*1,?024 bytes`, shown)
		assert.Equal(t, 3, strings.Count(shown, "so far"))
		assert.NotContains(t, shown, "\x1b")
	}
}

func TestTextBeforeACallIsShownOnce(t *testing.T) {
	var terminal, log, steps strings.Builder
	for out, show := range map[*strings.Builder]Printer{
		&terminal: (&Answer{Out: &terminal, Progress: &terminal, Palette: true}).Print,
		&log:      (&Answer{Out: &log, Progress: &log}).Print,
		&steps:    Transcript(&steps, false),
	} {
		show(events.Event{Data: events.LLMChunk{Text: "I will write."}})
		show(events.Event{Data: events.LLMChunk{ToolCall: &events.ToolCallChunk{Name: "write_file", Arguments: strings.Repeat("x", longDraft)}}})
		show(events.Event{Data: events.LLMResponse{Text: "I will write."}})
		assert.Equal(t, 1, strings.Count(out.String(), "I will write."), out.String())
	}
}
