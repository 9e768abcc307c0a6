package kv_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

func TestASlowReservationHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	ctx := keeltest.Context(t)
	b, err := bus.New(keeltest.Server(t).Connect(t))
	require.NoError(t, err)
	store := kv.New(b)
	require.NoError(t, store.Provision(ctx, 1))
	turns := make(chan time.Time, 3)
	reserve := func(ctx context.Context, provider string) {
		turn, err := store.ReserveRate(ctx, provider, time.Hour)
		assert.NoError(t, err)
		turns <- turn
	}

	slow := keeltest.Freeze(ctx)
	go reserve(slow, "main")
	keeltest.Receive(t, "the slow reservation", slow.Began)
	go reserve(ctx, "other")
	keeltest.Receive(t, "another provider's turn", turns)
	go reserve(ctx, "main")
	first := keeltest.Receive(t, "the same provider's turn", turns)
	close(slow.Thaw)
	require.Equal(t, first.Add(time.Hour), keeltest.Receive(t, "the slow turn", turns))
}
