package cli

import (
	"fmt"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// longDraft is the size from which a call's progress is worth a line in a log.
	longDraft = 256
	// draftTail is how many of a draft's last bytes are kept, to be shown.
	draftTail = 512
	// eraseLine returns to the start of a terminal's line, and clears it.
	eraseLine = "\r\x1b[K"
)

// drafts follows the tool calls that models are writing, by run and index. The zero value is ready.
type drafts struct{ calls map[string]map[int]*draft }

// draft is a call so far.
type draft struct {
	name, tail string
	size       int
	// grown is set if the call is long, and twice the size that it was when this was last set.
	grown   bool
	grownAt int
}

// add takes any event, and returns the call that it continues, or nil.
func (d *drafts) add(e events.Event) *draft {
	chunk, isChunk := e.Data.(events.LLMChunk)
	if !isChunk { // The attempt is over.
		delete(d.calls, e.Run)
	}
	piece := chunk.ToolCall
	if piece == nil {
		return nil
	}
	if d.calls == nil {
		d.calls = map[string]map[int]*draft{}
	}
	if d.calls[e.Run] == nil {
		d.calls[e.Run] = map[int]*draft{}
	}
	call := d.calls[e.Run][piece.Index]
	if call == nil {
		call = &draft{}
		d.calls[e.Run][piece.Index] = call
	}
	call.name, call.tail, call.size = piece.Name, lastBytes(call.tail+piece.Arguments, draftTail), call.size+len(piece.Arguments)
	call.grown = call.size >= max(longDraft, 2*call.grownAt)
	if call.grown {
		call.grownAt = call.size
	}
	return call
}

var unescapeDraft = strings.NewReplacer(`\\`, `\`, `\"`, `"`, `\n`, " ↵ ", `\t`, " ")

// line describes the call, with as much of its end as fits in width bytes.
func (d *draft) line(width int) string {
	head := fmt.Sprintf("… %s, %s so far: ", text.Line(d.name, 64), text.Count(d.size, "byte"))
	return head + lastBytes(text.Line(unescapeDraft.Replace(d.tail), 8*draftTail), max(width-len(head), 0))
}

// lastBytes returns the whole characters within a text's last n bytes.
func lastBytes(s string, n int) string { return strings.ToValidUTF8(s[max(len(s)-n, 0):], "") }
