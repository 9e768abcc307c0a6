package gemini

import (
	"cmp"
	"encoding/json"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// chunk is an event of a stream, or a whole answer.
type chunk struct {
	Candidates []struct {
		Index             int
		Content           content
		FinishReason      genai.FinishReason
		FinishMessage     string
		ContinuationToken []byte
	}
	PromptFeedback struct{ BlockReason string }
	UsageMetadata  struct {
		PromptTokenCount, ToolUsePromptTokenCount, CachedContentTokenCount int
		CandidatesTokenCount, ThoughtsTokenCount                           int
	}
}

// decoder reads one answer, which takes several requests if it is continued.
type decoder struct {
	answer wire.Answer
	calls  []events.ToolCall
	// parts is what must go back. It lacks the run of unsigned text in pending.
	parts   []wire.Object
	pending strings.Builder
	finish  events.Finish
	// why is the service's own words for finish.
	why          string
	continuation []byte
	earlier      events.Usage
}

func (d *decoder) Complete() bool { return d.finish != "" }

func (d *decoder) Decode(frame []byte) error {
	var c chunk
	if err := json.Unmarshal(frame, &c); err != nil {
		return err
	}
	if u := c.UsageMetadata; u.PromptTokenCount+u.CandidatesTokenCount > 0 {
		d.answer.Usage = d.earlier.Plus(events.Usage{
			Input:  u.PromptTokenCount + u.ToolUsePromptTokenCount,
			Output: u.CandidatesTokenCount + u.ThoughtsTokenCount,
			Cached: u.CachedContentTokenCount,
		})
	}
	if c.PromptFeedback.BlockReason != "" {
		d.finish, d.why = events.FinishFiltered, c.PromptFeedback.BlockReason
	}
	for _, candidate := range c.Candidates {
		if candidate.Index != 0 {
			continue
		}
		for _, part := range candidate.Content.Parts {
			if err := d.add(part); err != nil {
				return err
			}
		}
		if candidate.FinishReason == genai.FinishReasonContinuation {
			d.continuation = candidate.ContinuationToken
		}
		if err := d.stop(candidate.FinishReason, candidate.FinishMessage); err != nil {
			return err
		}
	}
	return nil
}

func (d *decoder) stop(reason genai.FinishReason, detail string) error {
	d.why = cmp.Or(strings.TrimSuffix(string(reason)+": "+detail, ": "), d.why)
	switch reason {
	case "", genai.FinishReasonUnspecified:
	case genai.FinishReasonMaxTokens, genai.FinishReasonContinuation:
		d.finish = events.FinishLength
	case genai.FinishReasonSafety, genai.FinishReasonRecitation, genai.FinishReasonLanguage, genai.FinishReasonBlocklist,
		genai.FinishReasonProhibitedContent, genai.FinishReasonSPII, genai.FinishReasonEscalation, genai.FinishReasonModelArmor,
		genai.FinishReasonImageSafety, genai.FinishReasonImageProhibitedContent, genai.FinishReasonImageRecitation:
		d.finish = events.FinishFiltered
	case genai.FinishReasonMalformedFunctionCall, genai.FinishReasonMalformedResponse, genai.FinishReasonUnexpectedToolCall,
		genai.FinishReasonOther:
		return wire.Unavailable("the model gave no usable answer: %s", d.why) // another sample may do
	case genai.FinishReasonMissingThoughtSignature, genai.FinishReasonTooManyToolCalls, genai.FinishReasonPupLimitedDisabled:
		return wire.Rejected("the service stopped the model: %s", d.why)
	default:
		d.finish = cmp.Or(d.finish, events.FinishStop)
	}
	return nil
}

func isThought(part wire.Object) bool { return string(part["thought"]) == "true" }

func (d *decoder) add(part wire.Object) error {
	text, thought := part.String("text"), isThought(part)
	if thought {
		d.answer.Add("", text)
	} else {
		d.answer.Add(text, "")
	}
	var call *functionCall
	if made := part["functionCall"]; made != nil {
		if err := json.Unmarshal(made, &call); err != nil {
			return err
		}
		delete(part, "functionCall")
	}
	switch {
	case call != nil:
		d.calls = append(d.calls, events.NewToolCall(call.ID, call.Name, string(call.Args)))
		part["functionCall"] = wire.JSON(functionCall{ID: call.ID}) // the message holds the rest
	case part.String("thoughtSignature") != "":
	case thought || len(part) == 0:
		return nil
	case part["text"] != nil:
		d.pending.WriteString(text)
		return nil
	}
	d.flush()
	d.parts = append(d.parts, part)
	return nil
}

func (d *decoder) flush() {
	if d.pending.Len() > 0 {
		d.parts = append(d.parts, textPart(d.pending.String()))
		d.pending.Reset()
	}
}

// resume readies the decoder for the rest of the answer, and returns the token for it.
func (d *decoder) resume() []byte {
	token := d.continuation
	d.finish, d.continuation, d.earlier = "", nil, d.answer.Usage
	return token
}

func (d *decoder) response(origin wire.Origin) events.LLMResponse {
	res := d.answer.Response(d.finish, d.calls)
	if len(d.parts) > 0 && d.finish != events.FinishFiltered {
		d.flush()
		res.Opaque = wire.Seal(origin, res, d.parts)
	}
	return res
}
