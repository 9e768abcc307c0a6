package host_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestPromptsThatRaceADeleteNeitherBreakTheSessionNorKeepItsPast(t *testing.T) {
	r := newRig(t, ok)
	r.start(2, oneAgent)
	for round := range 6 {
		session := fmt.Sprint("s", round)
		r.run(keel.Prompt{Session: session, Text: "SECRET"})
		deleting, done := context.WithCancel(r.ctx)
		var racing sync.WaitGroup
		racing.Go(func() {
			for i := 0; i < 10 && bus.Pause(deleting, time.Duration(1+round)*time.Millisecond) == nil; i++ {
				_, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: session, Text: "racing"})
				assert.NoError(t, err)
			}
		})
		assert.NoError(t, r.client.DeleteSession(r.ctx, "", session))
		done()
		racing.Wait()

		assert.Equal(t, "ok", r.run(keel.Prompt{Session: session, Text: "after"}).Ended().Output)
		assert.NotContains(t, texts(r.session(session).Messages), "SECRET")
		assert.Empty(t, r.traces("SECRET"))
	}
}

func TestWithNoRuntimeASubagentsSessionGoesOnlyWithItsParents(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "delegate" {
			reply.Call("agent__default", `{"task":"MARKER"}`)
		} else {
			reply.Call("sleep", `{"ms":3600000}`)
		}
	})
	h := r.startWith(strings.Replace(oneAgent, "permissions: {", "permissions: {subagents: {allow: [default]}, ", 1), host.Options{})
	parent := r.prompt(keel.Prompt{Session: "s", Text: "delegate"})
	keeltest.Eventually(t, "the sub-agent to sleep", func() bool { return r.traces("keel.timer.set") != nil })
	require.NoError(t, h.Close())

	call := keeltest.Await[events.ToolCall](t, r.follow(parent))
	assert.ErrorIs(t, r.client.DeleteSession(r.ctx, "", bus.ChildOf(parent, call).Session), keel.ErrBusy)
	require.NoError(t, r.client.DeleteSession(r.ctx, "", "s"))
	assert.Empty(t, r.traces("MARKER"))
	assert.Empty(t, r.runs(keel.Filter{}))
}

func TestAListingPassesOverARunThatIsErasedMeanwhile(t *testing.T) {
	r := newRig(t, ok)
	r.start(1, oneAgent)
	for _, session := range []string{"oldest", "erased", "newest"} {
		r.run(keel.Prompt{Session: session, Text: "hi"})
	}
	var listed []string
	for run, err := range r.client.Runs(r.ctx, keel.Filter{}) {
		require.NoError(t, err)
		if listed = append(listed, run.Session); len(listed) == 1 {
			require.NoError(t, r.client.DeleteSession(r.ctx, "", "erased"))
		}
	}
	assert.Equal(t, []string{"newest", "oldest"}, listed)
}
