package telemetry

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func TestCallersSessionsOfOneNameAreDifferentConversations(t *testing.T) {
	assert.Equal(t, "main", conversationID(events.Ref{Session: "main"}))
	seen := map[string]bool{"main": true}
	for _, owner := range []events.Owner{{Tenant: "acme", User: "ann@example.com"}, {Tenant: "globex", User: "ann@example.com"}, {Tenant: "acme"}, {User: "acme"}} {
		id := conversationID(events.Ref{Session: "main", Owner: owner})
		assert.False(t, seen[id], owner)
		assert.NotContains(t, id, "@")
		seen[id] = true
	}
}
