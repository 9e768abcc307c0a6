package mcp

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

// Over stdio nothing says which call a question is for.
func TestAQuestionIsNeverGuessedToBeAnotherUsers(t *testing.T) {
	var open openCalls
	add := func(user, run string) (remove func()) {
		_, remove = open.add(t.Context(), tools.Call{Ref: events.Ref{Run: run, Owner: events.Owner{User: user}}})
		return remove
	}
	_, err := open.claim("?")
	require.ErrorContains(t, err, "outside a tool call")

	add("ann", "r1")
	remove := add("ann", "r2")
	_, err = open.claim("?")
	require.ErrorContains(t, err, "several runs")
	remove()
	asking, err := open.claim("?")
	require.NoError(t, err)
	assert.Equal(t, "r1", asking.Run)

	remove = add("bob", "r3")
	_, err = open.claim("?")
	require.ErrorContains(t, err, "several runs")
	remove()
	add("ann", "r2")
	asking, err = open.claim("?")
	require.NoError(t, err)
	assert.Equal(t, "r2", asking.Run, "r1 still waits for its answer")
}

func TestAQuestionOfACancelledCallDoesNotGoToTheNextUser(t *testing.T) {
	for next, mayAsk := range map[string]bool{"ann": true, "bob": false} {
		var open openCalls
		ctx, cancel := context.WithCancel(t.Context())
		_, remove := open.add(ctx, tools.Call{Ref: events.Ref{Run: "r1", Owner: events.Owner{User: "ann"}}})
		cancel()
		remove()
		open.add(t.Context(), tools.Call{Ref: events.Ref{Run: "r2", Owner: events.Owner{User: next}}})
		_, err := open.claim("Delete ann's files?")
		assert.Equal(t, mayAsk, err == nil, next)
	}
}
