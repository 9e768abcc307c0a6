package events

import (
	"encoding/json"
	"fmt"

	"github.com/keel-agents/keel/internal/text"
)

// Raw is event data that is not decoded: of a type that this version does not
// know, or stored apart.
type Raw struct {
	Kind Type
	JSON json.RawMessage
}

// Encode returns data in its JSON form.
func Encode(data Data) (Raw, error) {
	if raw, ok := data.(Raw); ok {
		return raw, nil
	}
	encoded, err := text.JSON(data)
	if err != nil {
		return Raw{}, fmt.Errorf("encode %s: %w", data.Type(), err)
	}
	return Raw{Kind: data.Type(), JSON: encoded}, nil
}

// Decode returns the typed form of r, or r itself if its type is not known.
func (r Raw) Decode() (Data, error) {
	switch r.Kind {
	case TypeRunStarted:
		return decode[RunStarted](r)
	case TypeRunResumed:
		return decode[RunResumed](r)
	case TypeSkillIndexed:
		return decode[SkillIndexed](r)
	case TypeSkillMatched:
		return decode[SkillMatched](r)
	case TypeSkillLoaded:
		return decode[SkillLoaded](r)
	case TypeStepStart:
		return decode[StepStart](r)
	case TypeLLMChunk:
		return decode[LLMChunk](r)
	case TypeLLMRetry:
		return decode[LLMRetry](r)
	case TypeLLMResponse:
		return decode[LLMResponse](r)
	case TypeApprovalRequested:
		return decode[ApprovalRequested](r)
	case TypeApprovalResolved:
		return decode[ApprovalResolved](r)
	case TypeToolCall:
		return decode[ToolCall](r)
	case TypeToolStart:
		return decode[ToolStart](r)
	case TypeToolResult:
		return decode[ToolResult](r)
	case TypeToolRewritten:
		return decode[ToolRewritten](r)
	case TypeContextCompacted:
		return decode[ContextCompacted](r)
	case TypeTimerSet:
		return decode[TimerSet](r)
	case TypeTimerFired:
		return decode[TimerFired](r)
	case TypeCancelRequested:
		return decode[CancelRequested](r)
	case TypeStepEnd:
		return decode[StepEnd](r)
	case TypeRunEnded:
		return decode[RunEnded](r)
	case TypeLogDamaged:
		return decode[LogDamaged](r)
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

// Type implements [Data].
func (r Raw) Type() Type { return r.Kind }

// Type implements [Data].
func (RunStarted) Type() Type { return TypeRunStarted }

// Type implements [Data].
func (RunResumed) Type() Type { return TypeRunResumed }

// Type implements [Data].
func (SkillIndexed) Type() Type { return TypeSkillIndexed }

// Type implements [Data].
func (SkillMatched) Type() Type { return TypeSkillMatched }

// Type implements [Data].
func (SkillLoaded) Type() Type { return TypeSkillLoaded }

// Type implements [Data].
func (StepStart) Type() Type { return TypeStepStart }

// Type implements [Data].
func (LLMChunk) Type() Type { return TypeLLMChunk }

// Type implements [Data].
func (LLMRetry) Type() Type { return TypeLLMRetry }

// Type implements [Data].
func (LLMResponse) Type() Type { return TypeLLMResponse }

// Type implements [Data].
func (ApprovalRequested) Type() Type { return TypeApprovalRequested }

// Type implements [Data].
func (ApprovalResolved) Type() Type { return TypeApprovalResolved }

// Type implements [Data].
func (ToolCall) Type() Type { return TypeToolCall }

// Type implements [Data].
func (ToolStart) Type() Type { return TypeToolStart }

// Type implements [Data].
func (ToolResult) Type() Type { return TypeToolResult }

// Type implements [Data].
func (ToolRewritten) Type() Type { return TypeToolRewritten }

// Type implements [Data].
func (ContextCompacted) Type() Type { return TypeContextCompacted }

// Type implements [Data].
func (TimerSet) Type() Type { return TypeTimerSet }

// Type implements [Data].
func (TimerFired) Type() Type { return TypeTimerFired }

// Type implements [Data].
func (CancelRequested) Type() Type { return TypeCancelRequested }

// Type implements [Data].
func (StepEnd) Type() Type { return TypeStepEnd }

// Type implements [Data].
func (RunEnded) Type() Type { return TypeRunEnded }
