package providers

import (
	"encoding/json"
	"time"

	"github.com/keel-agents/keel/events"
)

// Service is a provider under the name that models use for it, with its limits.
type Service struct {
	Name     string
	Provider Provider
	// Timeout bounds one attempt. It is 10 minutes by default.
	Timeout time.Duration
	// StallTimeout bounds silence in a stream. It is 5 minutes by default, since
	// a model may think that long without a word.
	StallTimeout time.Duration
	// RetryFor is how long one step keeps trying while the service is
	// unavailable. It is 5 minutes by default; a negative value means one try.
	RetryFor time.Duration
	// RequestsPerMinute holds over all processes. 0 is no limit.
	RequestsPerMinute int
}

// Model names a model of a [Service], and says what [Known] does not. The tags
// are its keys in keel.yaml.
type Model struct {
	Name     string `yaml:"-"`
	Provider string `yaml:"provider"`
	// ID is the service's own id for the model. It is Name by default.
	ID              string          `yaml:"id"`
	ContextWindow   int             `yaml:"context_window"`
	MaxOutputTokens int             `yaml:"max_output_tokens"`
	Vision          *bool           `yaml:"vision"`
	Price           *events.Price   `yaml:"price"`
	Temperature     *float64        `yaml:"temperature"`
	Options         json.RawMessage `yaml:"options"`
}
