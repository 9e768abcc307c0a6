package providers

import (
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/catalog"
)

// Known returns the ID, ContextWindow, MaxOutputTokens, Vision and Price of a well-known
// model that has not retired. The package comment says what a price omits.
func Known(id string) (events.ModelSpec, bool) {
	m, ok := catalog.Lookup(id)
	if !ok {
		return events.ModelSpec{}, false
	}
	return events.ModelSpec{ID: id, ContextWindow: m.Window, MaxOutputTokens: m.Output, Vision: &m.Vision, Price: &m.Price}, true
}
