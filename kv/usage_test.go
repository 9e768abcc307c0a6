package kv_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// logRun stores a run whose first model fails, and whose fallback compacts, answers, and is then cancelled.
func logRun(t *testing.T, b *bus.Bus, owner events.Owner, id string) events.Ref {
	ref, after := owner.RefOf("a", "", id), uint64(0)
	for i, data := range []events.Data{
		events.RunStarted{Model: "p/first"},
		events.StepStart{Model: "p/first"},
		events.LLMRetry{Model: "p/second", Failure: &events.Failure{Model: "p/first", Usage: events.Usage{Input: 1}}},
		events.ContextCompacted{Usage: events.Usage{Input: 10}},
		events.LLMResponse{Usage: events.Usage{Input: 100}},
		events.StepEnd{Usage: events.Usage{Input: 111}},
		events.StepStart{Model: "p/second"},
		events.StepEnd{Usage: events.Usage{Input: 1000}, PartialUsage: events.Usage{Input: 1000}},
		events.RunEnded{Usage: events.Usage{Input: 1111}},
	} {
		rec, err := b.Runs.Append(t.Context(), events.Event{Ref: ref, Sequence: events.Sequence{Number: i + 1}, Time: time.Now(), Data: data}, after)
		require.NoError(t, err)
		after = rec.Seq
	}
	return ref
}

func TestUsageIsExactWhereverAFoldIsCutOff(t *testing.T) {
	t.Parallel()
	server, ctx := keeltest.Server(t), keeltest.Context(t)
	store, b := open(t, server)
	const runs = 300 // With names this long, they take several spills.
	user := func(i int) events.Owner {
		return events.Owner{Tenant: "acme", User: fmt.Sprint(strings.Repeat("u", 200), i)}
	}
	var last events.Ref
	for i := range runs {
		last = logRun(t, b, user(i), "1")
	}
	check := func() (users map[string]bool) {
		rows, _, err := store.Usage(ctx, "")
		require.NoError(t, err)
		got, users := map[string]int{}, map[string]bool{}
		for _, row := range rows {
			got["runs"] += row.Runs
			got[row.Key.Model] += row.Own.Input
			users[row.Key.User] = true
		}
		require.Equal(t, map[string]int{"runs": runs, "p/first": runs, "p/second": 1110 * runs}, got)
		return users
	}
	check()
	for patience := time.Millisecond; ; patience += patience / 2 {
		brief, cancel := context.WithTimeout(ctx, patience)
		var rival sync.WaitGroup
		rival.Go(func() { _ = kv.New(b).FoldUsage(brief) })
		err := store.FoldUsage(brief)
		check()
		rival.Wait()
		cancel()
		if err == nil {
			break
		}
	}

	_, err := b.JetStream().Publish(ctx, "$KV.KEEL_USAGE.checkpoint", []byte("corrupt"))
	require.NoError(t, err)
	check()
	require.NoError(t, store.FoldUsage(ctx))

	_, at, err := store.Usage(ctx, "")
	require.NoError(t, err)
	require.NoError(t, b.Runs.Erase(ctx, last.Run, 0))
	require.NoError(t, store.ForgetUsage(ctx, user(0)))
	assert.NotContains(t, check(), user(0).User)
	require.NoError(t, store.ForgetUsage(ctx, events.Owner{Tenant: "acme"}))
	assert.Equal(t, map[string]bool{"": true}, check())

	require.NoError(t, b.Runs.Erase(ctx, logRun(t, b, user(0), "2").Run, 0))
	assert.ErrorIs(t, store.UsageAfter(ctx, &at, func(kv.UsageRow) {}), kv.ErrUsageErased)
}

func TestALargeValueOfUsageLeavesNoOldBlobAndNoName(t *testing.T) {
	t.Parallel()
	server, ctx := keeltest.Server(t), keeltest.Context(t)
	store, b := open(t, server)
	owner := events.Owner{Tenant: "acme", User: "ann"}
	logLargeRow := func(id string) {
		started := events.RunStarted{Model: id + strings.Repeat("m", bus.MaxInline*2/3)}
		_, err := b.Runs.Append(ctx, events.Event{Ref: owner.RefOf("a", "", id), Sequence: events.Sequence{Number: 1}, Time: time.Now(), Data: started}, 0)
		require.NoError(t, err)
		require.NoError(t, store.FoldUsage(ctx))
		require.NoError(t, store.TidyUsage(ctx))
	}
	blobs := func() (contents []string) {
		names, err := b.Blobs.List(ctx, events.Ref{Session: "KEEL_USAGE"})
		require.NoError(t, err)
		for _, name := range names {
			data, err := b.Blobs.Get(ctx, name)
			require.NoError(t, err)
			contents = append(contents, string(data))
		}
		return contents
	}
	for _, id := range []string{"1", "2", "3", "4"} {
		logLargeRow(id)
	}
	require.Len(t, blobs(), 1)

	release, err := b.Archive.Hold(ctx)
	require.NoError(t, err)
	logLargeRow("5")
	require.Len(t, blobs(), 2, "a backup may need the older one")
	require.NoError(t, release())

	require.NoError(t, store.ForgetUsage(ctx, events.Owner{Tenant: "acme"}))
	left := blobs()
	require.Len(t, left, 1)
	assert.False(t, strings.Contains(left[0], "acme") || strings.Contains(left[0], "ann"))
	rows, _, err := store.Usage(ctx, "")
	require.NoError(t, err)
	assert.Len(t, rows, 5)
}
