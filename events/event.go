// Package events defines what Keel stores and publishes: the events of a run, the
// messages of a conversation, and prompts. It does no I/O.
//
// Begin with [Event]. A run is a log of events, and an event's Data says what happened.
// A run that calls one tool and then answers has this log:
//
//	run.started       [RunStarted]
//	  step.start      [StepStart]
//	  llm.response    [LLMResponse], which asks for the tool
//	  tool.call       [ToolCall]
//	  tool.start      [ToolStart], unless the tool is idempotent
//	  tool.result     [ToolResult]
//	  step.end        [StepEnd]
//	  step.start
//	  llm.response    with the answer
//	  step.end
//	run.ended         [RunEnded]
//
// Read an event with a type switch on its Data. Later versions may add types, fields
// and statuses, so ignore those that you do not know: such a type arrives as [Raw].
//
// An event's JSON is a CloudEvent. [Event.CloudEvent] and [FromCloudEvent] convert to
// and from the type of the CloudEvents SDK.
package events

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// Event is one thing that happened in a run. Its JSON form is a CloudEvent.
type Event struct {
	// Ref is the run that it happened in.
	Ref
	// Sequence orders the events of that run.
	Sequence Sequence
	// Step is the step that the run had reached, from 1. It is 0 before the first step.
	Step int
	// Time is when it was written, by the writer's clock. Order events by Sequence.
	Time time.Time
	// ParentRun, in a sub-agent's run, is the run that called the sub-agent.
	ParentRun string
	// TraceParent is the W3C trace context of the run's prompt, if it had one.
	TraceParent string
	// TriggerDepth is how many triggers led to the run. It is 0 if none did.
	TriggerDepth int
	// TriggerChain names the first cause of a triggered run or a sub-agent's. It is the Chain of a [Cause].
	TriggerChain string
	// CausationID is set only in the run.ended that a trigger sends as its reply. It is
	// the id of the event that started the run.
	CausationID string
	// Data is what happened: one of this package's data types, as a value and not a
	// pointer, or [Raw] for a type that this version does not know.
	Data Data
	// DataRef is the URL of data that was too large for the log, and is in the object
	// store. Data is then an empty [Raw]. Keel's readers fetch the data and clear DataRef,
	// so only a direct subscriber sees it set.
	DataRef string
}

// Type returns the event's type, such as "run.started". Data must not be nil.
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

// Ref names a run, and the session, agent and owner that it belongs to. [RefOf] computes one.
type Ref struct {
	Agent string `json:"agent"`
	// Session is unique only among those of its agent and owner. See [Ref.SessionKey].
	Session string `json:"session"`
	Run     string `json:"run"`
	Owner
}

// Sequence is an event's position in its run.
type Sequence struct {
	// Number counts the run's logged events from 1, with no gaps. A chunk has
	// the number of the logged event that it follows.
	Number int
	// Chunk counts the chunks after that event from 1. It is 0 for a logged event.
	Chunk int
}

// String returns "00000007", or "00000007.000002" for a chunk. It pads with zeros
// because CloudEvents orders sequences as text.
func (s Sequence) String() string {
	if s.Chunk == 0 {
		return fmt.Sprintf("%08d", s.Number)
	}
	return fmt.Sprintf("%08d.%06d", s.Number, s.Chunk)
}

func parseSequence(written string) (s Sequence, err error) {
	number, chunk, isChunk := strings.Cut(written, ".")
	s.Number, err = strconv.Atoi(number)
	if err == nil && isChunk {
		s.Chunk, err = strconv.Atoi(chunk)
	}
	if err != nil {
		return Sequence{}, fmt.Errorf("sequence %q is not a position in a run", written)
	}
	return s, nil
}

// Type is an event's CloudEvents type. It always has two tokens, since it is part of NATS subjects.
type Type string

// To add a type of event (CONTRIBUTING.md has each step in full):
//
//  1. Give it a constant below, an entry in decoders, and a data type with a Type method.
//     If it sets a waiting run going, add it to HandoffTypes.
//  2. Decide on it in agents/loop, and fold it in State.Apply. Old logs lack it, so write it only
//     where a new field of AgentSpec, or of an earlier event, says to.
//  3. Show it in cmd/internal/cli and in the console.
//  4. Add it to internal/compat/events_test.go and to docs/protocol.md.

// The types of event. Each is documented at its data: TypeRunStarted at [RunStarted], and so on.
const (
	TypeRunStarted        Type = "run.started"
	TypeRunResumed        Type = "run.resumed"
	TypeRunSteered        Type = "run.steered"
	TypeSkillIndexed      Type = "skill.indexed"
	TypeSkillMatched      Type = "skill.matched"
	TypeSkillLoaded       Type = "skill.loaded"
	TypeStepStart         Type = "step.start"
	TypeLLMChunk          Type = "llm.chunk"
	TypeLLMRetry          Type = "llm.retry"
	TypeLLMResponse       Type = "llm.response"
	TypeHookResult        Type = "hook.result"
	TypeApprovalRequested Type = "approval.requested"
	TypeApprovalResolved  Type = "approval.resolved"
	TypeAnswerRequested   Type = "answer.requested"
	TypeAnswerGiven       Type = "answer.given"
	TypeToolCall          Type = "tool.call"
	TypeToolStart         Type = "tool.start"
	TypeToolResult        Type = "tool.result"
	TypeToolRewritten     Type = "tool.rewritten"
	TypeContextCompacted  Type = "context.compacted"
	TypeTimerSet          Type = "timer.set"
	TypeTimerFired        Type = "timer.fired"
	TypeCancelRequested   Type = "cancel.requested"
	TypeStepEnd           Type = "step.end"
	TypeRunEnded          Type = "run.ended"
	TypeLogDamaged        Type = "log.damaged"
)

// HandoffTypes returns the types of the events that give a run to the agent loop. The workers'
// consumer delivers these, and the loop lets only the delivery of the latest one drive a run.
func HandoffTypes() []Type {
	return []Type{
		TypeRunStarted, TypeRunResumed, TypeToolResult, TypeApprovalResolved, TypeTimerFired, TypeCancelRequested,
		TypeAnswerRequested, TypeAnswerGiven,
	}
}

// Types returns every type of event that this version knows, sorted.
func Types() []Type { return slices.Sorted(maps.Keys(decoders)) }

// decoders has an entry for each type that this version knows.
var decoders = map[Type]func(Raw) (Data, error){
	TypeRunStarted:        decode[RunStarted],
	TypeRunResumed:        decode[RunResumed],
	TypeRunSteered:        decode[RunSteered],
	TypeSkillIndexed:      decode[SkillIndexed],
	TypeSkillMatched:      decode[SkillMatched],
	TypeSkillLoaded:       decode[SkillLoaded],
	TypeStepStart:         decode[StepStart],
	TypeLLMChunk:          decode[LLMChunk],
	TypeLLMRetry:          decode[LLMRetry],
	TypeLLMResponse:       decode[LLMResponse],
	TypeHookResult:        decode[HookResult],
	TypeApprovalRequested: decode[ApprovalRequested],
	TypeApprovalResolved:  decode[ApprovalResolved],
	TypeAnswerRequested:   decode[AnswerRequested],
	TypeAnswerGiven:       decode[AnswerGiven],
	TypeToolCall:          decode[ToolCall],
	TypeToolStart:         decode[ToolStart],
	TypeToolResult:        decode[ToolResult],
	TypeToolRewritten:     decode[ToolRewritten],
	TypeContextCompacted:  decode[ContextCompacted],
	TypeTimerSet:          decode[TimerSet],
	TypeTimerFired:        decode[TimerFired],
	TypeCancelRequested:   decode[CancelRequested],
	TypeStepEnd:           decode[StepEnd],
	TypeRunEnded:          decode[RunEnded],
	TypeLogDamaged:        decode[LogDamaged],
}

// Data is the payload of an event.
type Data interface {
	// Type returns the type of the events that carry this data.
	Type() Type
}

// Raw is event data that is still JSON: that of a type which this version does not
// know, or what [Encode] returns. JSON is empty if the event has a DataRef.
type Raw struct {
	Kind Type
	JSON json.RawMessage
}

// Type implements [Data].
func (r Raw) Type() Type { return r.Kind }

// Encode returns data as JSON, and a [Raw] as it is. It fails if data is nil, or
// holds a [json.RawMessage] that is not JSON.
func Encode(data Data) (Raw, error) {
	switch data := data.(type) {
	case nil:
		return Raw{}, errors.New("the event has no data")
	case Raw:
		return data, nil
	}
	encoded, err := text.JSON(data)
	if err != nil {
		return Raw{}, fmt.Errorf("encode %s: %w", data.Type(), err)
	}
	return Raw{Kind: data.Type(), JSON: encoded}, nil
}

// Decode returns r as its Go type, or r itself if this version does not know its type.
// It ignores unknown fields, and fails if the JSON is malformed or does not fit the type.
func (r Raw) Decode() (Data, error) {
	if decoder, known := decoders[r.Kind]; known {
		return decoder(r)
	}
	if len(r.JSON) > 0 && !json.Valid(r.JSON) {
		return nil, fmt.Errorf("decode %s: its data is not JSON", r.Kind)
	}
	return r, nil
}

func decode[T Data](r Raw) (Data, error) {
	var data T
	if err := json.Unmarshal(r.JSON, &data); err != nil {
		return nil, fmt.Errorf("decode %s: %w", r.Kind, err)
	}
	return data, nil
}

// BeginsCall reports whether a model call, and so chunks, may follow the event.
func (e Event) BeginsCall() bool {
	return e.Type() == TypeStepStart || e.Type() == TypeLLMRetry || e.Type() == TypeContextCompacted
}
