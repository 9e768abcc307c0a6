// Package events is Keel's vocabulary: the events of a run, the messages of a
// conversation, prompts, and their encoding as CloudEvents. It does no I/O.
package events

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Ref names a run and the session that it belongs to.
type Ref struct {
	Agent   string `json:"agent"`
	Session string `json:"session"`
	Run     string `json:"run"`
}

// Event is one thing that happened in a run. Its JSON form is a CloudEvent.
type Event struct {
	Ref
	Sequence Sequence
	// Step counts from 1. It is 0 before the first step.
	Step        int
	Time        time.Time
	ParentRun   string
	TraceParent string
	// TriggerDepth is how many triggers led to the run.
	TriggerDepth int
	// TriggerChain names the first cause of a triggered run or a sub-agent's. It is the Chain of a [Cause].
	TriggerChain string
	// CausationID, in a trigger's reply, is the id of the event that woke it.
	CausationID string
	// Data is one of this package's data types, or [Raw] for a type that this
	// version does not know.
	Data Data
	// DataRef names the place of data that was stored apart. Keel's readers put
	// the data back and clear it.
	DataRef string
}

// Type returns the event's type, such as "run.started".
func (e Event) Type() Type { return e.Data.Type() }

// Tool returns the tool that a tool.* event is about, and otherwise "".
func (e Event) Tool() string {
	switch d := e.Data.(type) {
	case ToolCall:
		return d.Name
	case ToolRewritten:
		return d.Name
	case ToolStart:
		return d.Name
	case ToolResult:
		return d.Name
	}
	return ""
}

// Sequence is an event's place in its run.
type Sequence struct {
	// Number counts the run's logged events from 1, with no gaps. A chunk has
	// the number of the logged event that it follows.
	Number int
	// Chunk counts the chunks after that event from 1. It is 0 for a logged event.
	Chunk int
}

// String pads with zeros, because CloudEvents orders sequences as text.
func (s Sequence) String() string {
	if s.Chunk == 0 {
		return fmt.Sprintf("%08d", s.Number)
	}
	return fmt.Sprintf("%08d.%06d", s.Number, s.Chunk)
}

func parseSequence(text string) (Sequence, error) {
	number, chunk, isChunk := strings.Cut(text, ".")
	var s Sequence
	var err error
	if s.Number, err = strconv.Atoi(number); err == nil && isChunk {
		s.Chunk, err = strconv.Atoi(chunk)
	}
	if err != nil {
		return Sequence{}, fmt.Errorf("sequence %q is not a place in a run", text)
	}
	return s, nil
}

// BeginsCall reports whether a model call, and so chunks, may follow the event.
func (e Event) BeginsCall() bool {
	return e.Type() == TypeStepStart || e.Type() == TypeLLMRetry || e.Type() == TypeContextCompacted
}
