// Package verified checks every run that a test has made, as kctl replay --verify would. It is apart
// from keeltest because it imports the client, which the tests of the packages below it cannot.
package verified

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// AllRuns verifies the runs in a store, ended or not, but for any that a test has damaged.
func AllRuns(t testing.TB, client *keel.Client) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stalled := time.AfterFunc(keeltest.Patience, cancel)
	defer stalled.Stop()
	for run, err := range client.Runs(ctx, keel.Filter{}) {
		if t.Failed() || errors.Is(err, keel.ErrNoStreams) {
			return
		}
		if !assert.NoError(t, err) {
			return
		}
		stalled.Reset(keeltest.Patience) // A test may have made thousands.
		recording, err := client.Record(ctx, run.ID)
		if !assert.NoError(t, err) {
			return
		}
		damaged := slices.ContainsFunc(recording, func(e events.Event) bool { return e.Type() == events.TypeLogDamaged })
		if !damaged {
			assert.NoError(t, recording.Verify(), "in %v", keeltest.Log(recording).Types())
		}
	}
}
