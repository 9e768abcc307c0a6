package providers

import (
	"encoding/json"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// checkLimits refuses an answer that is too large to be a step, or that no event can hold.
func checkLimits(response events.LLMResponse) error {
	size := response.Message().Size()
	if response.Opaque != nil {
		size += len(response.Opaque.Data)
	}
	switch calls := len(response.ToolCalls); {
	case calls > events.MaxCalls:
		return &Error{Fault: Rejected, Message: fmt.Sprintf(
			"the answer has %d tool calls and the limit is %d in a step, so none ran; tell the model to work in batches", calls, events.MaxCalls)}
	case size > events.MaxContent:
		return &Error{Fault: Rejected, Message: fmt.Sprintf(
			"the answer has %d bytes and the limit is %d MiB; set max_output_tokens", size, events.MaxContent>>20)}
	case response.Opaque != nil && response.Opaque.Data != nil && (text.TooDeep(response.Opaque.Data) || !json.Valid(response.Opaque.Data)):
		return &Error{Fault: Rejected, Message: fmt.Sprintf(
			"the answer's Opaque.Data is not JSON of at most %d levels; the provider must encode it, as json.Marshal does", text.MaxDepth)}
	}
	return nil
}
