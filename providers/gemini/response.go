package gemini

import (
	"cmp"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// decoder reads one answer, which takes several requests if it is continued.
type decoder struct {
	answer llm.Answer
	calls  []events.ToolCall
	// parts is what must go back. It lacks the run of unsigned text in pending.
	parts   []llm.Object
	pending strings.Builder
	// image is the latest that the model made.
	image *genai.Blob
	// finish is empty until the answer is complete.
	finish events.Finish
	// why is the service's own words for finish.
	why          string
	continuation []byte
	earlier      events.Usage
}

// decode takes an event of a stream, or a whole answer.
func (d *decoder) decode(res *genai.GenerateContentResponse) error {
	u := res.UsageMetadata
	if u != nil && u.PromptTokenCount+u.CandidatesTokenCount > 0 {
		d.answer.Usage = d.earlier.Plus(events.Usage{
			Input:  int(u.PromptTokenCount) + int(u.ToolUsePromptTokenCount),
			Output: int(u.CandidatesTokenCount) + int(u.ThoughtsTokenCount),
			Cached: int(u.CachedContentTokenCount),
		})
	}
	if res.PromptFeedback != nil {
		d.finish, d.why = events.FinishFiltered, string(res.PromptFeedback.BlockReason)
	}
	for _, candidate := range res.Candidates {
		if candidate.Index != 0 {
			continue
		}
		if candidate.Content != nil {
			for _, part := range candidate.Content.Parts {
				d.add(part)
			}
		}
		reason, why := finishReason(candidate)
		if reason == genai.FinishReasonContinuation {
			d.continuation = candidate.ContinuationToken
		}
		d.why = cmp.Or(why, d.why)
		if err := d.stop(reason); err != nil {
			return err
		}
	}
	return nil
}

func (d *decoder) stop(reason genai.FinishReason) error {
	switch reason {
	case "", genai.FinishReasonUnspecified:
	case genai.FinishReasonMaxTokens, genai.FinishReasonContinuation:
		d.finish = events.FinishLength
	case genai.FinishReasonSafety, genai.FinishReasonRecitation, genai.FinishReasonLanguage, genai.FinishReasonBlocklist,
		genai.FinishReasonProhibitedContent, genai.FinishReasonSPII, genai.FinishReasonEscalation, genai.FinishReasonModelArmor,
		genai.FinishReasonImageSafety, genai.FinishReasonImageProhibitedContent, genai.FinishReasonImageRecitation,
		genai.FinishReasonImageOther, genai.FinishReasonNoImage:
		d.finish = events.FinishFiltered
	case genai.FinishReasonMalformedFunctionCall, genai.FinishReasonMalformedResponse, genai.FinishReasonUnexpectedToolCall,
		genai.FinishReasonOther:
		return llm.Unavailable("the model gave no usable answer: %s", d.why) // another sample may do
	case genai.FinishReasonMissingThoughtSignature, genai.FinishReasonTooManyToolCalls, genai.FinishReasonPupLimitedDisabled:
		return llm.Rejected("the service stopped the model: %s", d.why)
	case genai.FinishReasonStop:
		d.finish = cmp.Or(d.finish, events.FinishStop)
	default:
		finish, err := llm.Finish(string(reason), len(d.calls) > 0)
		d.finish = finish
		return err
	}
	return nil
}

// add takes a part into the answer, and keeps it if it must go back.
func (d *decoder) add(part *genai.Part) {
	if part.Thought {
		d.answer.Add("", part.Text)
	} else {
		d.answer.Add(part.Text, "")
	}
	// An image among the thoughts is a draft.
	if part.InlineData != nil && len(part.InlineData.Data) > 0 && !part.Thought {
		d.image = part.InlineData
	}
	raw := rawPart(part)
	rawCall, _ := llm.AsObject(raw["functionCall"])
	delete(raw, "functionCall")
	call := part.FunctionCall
	switch {
	case call != nil:
		d.calls = append(d.calls, events.NewToolCall(call.ID, call.Name, string(rawCall["args"])))
		// The Gemini API sends a call only when it is whole.
		d.answer.StreamCall(&llm.CallProgress{}, call.ID, call.Name, d.calls[len(d.calls)-1].Arguments)
		raw["functionCall"] = llm.JSON(functionCall{ID: call.ID}) // the message holds the rest
	case raw.String("thoughtSignature") != "":
	case part.Thought || len(raw) == 0:
		return
	case raw["text"] != nil:
		d.pending.WriteString(part.Text)
		return
	}
	d.flush()
	d.parts = append(d.parts, raw)
}

func (d *decoder) flush() {
	if d.pending.Len() > 0 {
		d.parts = append(d.parts, textPart(d.pending.String()))
		d.pending.Reset()
	}
}

// resume resets the decoder for the rest of the answer, and returns the token for it.
func (d *decoder) resume() []byte {
	token := d.continuation
	d.finish, d.continuation, d.earlier = "", nil, d.answer.Usage
	return token
}

func (d *decoder) response(origin llm.Origin) events.LLMResponse {
	res := d.answer.Response(d.finish, d.calls)
	if d.finish == events.FinishFiltered {
		category, explanation, _ := strings.Cut(d.why, ": ")
		res.StopDetails = &events.StopDetails{Category: category, Explanation: explanation}
	} else if len(d.parts) > 0 {
		d.flush()
		res.Opaque = llm.SaveState(origin, res, d.parts)
	}
	return res
}
