package keel

import (
	"context"
	"encoding/json"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// ModelCall is one direct call to a model.
type ModelCall struct {
	Text string `json:"text"`
	// Model is a model that the config names, or "provider/id". By default it is
	// the default agent's.
	Model  string `json:"model,omitempty"`
	System string `json:"system,omitempty"`
}

// Generate has a runtime call a model once, with its keys and settings. There is
// no run: nothing is stored or retried, so give ctx a deadline.
func (c *Client) Generate(ctx context.Context, call ModelCall) (response events.LLMResponse, err error) {
	body, err := json.Marshal(call)
	if err == nil {
		body, err = c.bus.Request(ctx, bus.ModelCallSubject, body)
	}
	if err == nil {
		err = json.Unmarshal(body, &response)
	}
	return response, err
}
