package modelset

import (
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// checkLimits refuses an answer that is too large to be a step.
func checkLimits(response events.LLMResponse) error {
	size := response.Message().Size()
	if response.Opaque != nil {
		size += len(response.Opaque.Data)
	}
	switch calls := len(response.ToolCalls); {
	case calls > events.MaxCalls:
		return &providers.Error{Fault: providers.Rejected, Message: fmt.Sprintf(
			"the answer has %d tool calls and the limit is %d in a step, so none ran; tell the model to work in batches", calls, events.MaxCalls)}
	case size > events.MaxContent:
		return &providers.Error{Fault: providers.Rejected, Message: fmt.Sprintf(
			"the answer has %d bytes and the limit is %d MiB; set max_output_tokens", size, events.MaxContent>>20)}
	}
	return nil
}
