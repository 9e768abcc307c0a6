package providers_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

func TestStreamEndsInAnErrorOrAResponse(t *testing.T) {
	stream := providers.Stream(t.Context(), failing(assert.AnError), providers.Request{})
	collect := func() (updates []providers.Update, errs []error) {
		for update, err := range stream {
			updates, errs = append(updates, update), append(errs, err)
		}
		return updates, errs
	}
	updates, errs := collect()
	assert.Equal(t, []providers.Update{{Delta: providers.Delta{Text: "secret"}}, {}}, updates)
	assert.Equal(t, []error{nil, assert.AnError}, errs)

	updates, errs = collect()
	assert.Equal(t, []error{nil, nil}, errs)
	assert.Equal(t, 7, updates[1].Response.Usage.Input)
}

func TestLeavingAStreamEndsItsCall(t *testing.T) {
	returned := false
	endless := providers.Func(func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
		for ctx.Err() == nil {
			req.OnDelta(providers.Delta{})
			req.OnDelta(providers.Delta{Text: "more"})
		}
		returned = true
		return events.LLMResponse{}, ctx.Err()
	})
	for update, err := range providers.Stream(t.Context(), endless, providers.Request{}) {
		assert.NoError(t, err)
		assert.Equal(t, "more", update.Text)
		break
	}
	assert.True(t, returned)
}
