//go:build unix

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestABurstOfEventsThroughKillsGivesOneRunEach(t *testing.T) {
	// The first wave is more than a trigger reads at once, and each has more runs than may go at once.
	const firstWave, burst, oneIn, maxRunning = 1200, 2400, 8, 20
	const probe = "are you there?"
	var calls atomic.Int32
	answered := make(chan struct{})
	r := newRig(t, fmt.Sprintf(`
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default: {model: main/m}
  triage: {model: main/m, max_running: %d, permissions: {skills: {allow: [triage]}}}
`, maxRunning), func(req keeltest.Request, reply *keeltest.Reply) {
		// Most of the first wave is held up until the other agent has answered.
		if req.Prompt() != probe && calls.Add(1) > 2*maxRunning {
			select {
			case <-answered:
			case <-reply.Done():
			}
		}
		reply.Say("ok")
	})
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, "skills", "triage"), 0o700))
	r.write("skills/triage/SKILL.md", fmt.Sprintf(`---
description: Looks at a failed payment.
trigger: {type: event, event: shop.failed, agent: triage, filter: "data.n %% %d == 0", reply: triaged}
---
Say ok.`, oneIn))

	r.url = keeltest.Server(t).URL
	nc := keeltest.NATS{URL: r.url}.Connect(t)
	js, err := jetstream.New(nc, jetstream.WithPublishAsyncMaxPending(burst))
	require.NoError(t, err)
	_, err = js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	var mu sync.Mutex
	replies := map[string]string{}
	replied := func() int { mu.Lock(); defer mu.Unlock(); return len(replies) }
	_, err = nc.Subscribe("triaged", func(msg *nats.Msg) {
		var e events.Event
		assert.NoError(t, e.UnmarshalJSON(msg.Data))
		mu.Lock()
		defer mu.Unlock()
		if run, again := replies[e.CausationID]; again {
			assert.Equal(t, run, e.Run, "a reply may come twice, from one run")
		}
		replies[e.CausationID] = e.Run
	})
	require.NoError(t, err)

	workers := []*process{r.serve("--nats", r.url), r.serve("--nats", r.url)}
	// Each kill follows a wave closely, so that it meets the trigger and the runs at work.
	published := 0
	for i, upTo := range []int{firstWave, 1600, 2000, burst} {
		before := replied()
		for ; published < upTo; published++ {
			_, err := js.PublishAsync("shop.failed", fmt.Appendf(nil, `{"specversion":"1.0","id":"%d","source":"/shop","type":"failed","data":{"n":%[1]d}}`, published))
			require.NoError(t, err)
		}
		keeltest.Eventually(t, "progress", func() bool { return replied() > before })
		workers[i%2].kill()
		workers[i%2] = r.serve("--nats", r.url)
		if i == 0 {
			asked := time.Now()
			r.collect(r.prompt(probe))
			assert.Less(t, time.Since(asked), promptly)
			assert.Less(t, replied(), firstWave/oneIn/2, "another agent does not wait for the burst")
			close(answered)
		}
	}
	keeltest.Eventually(t, "the replies", func() bool { return replied() >= burst/oneIn })

	var runs []keel.Run
	for run, err := range r.client.Runs(r.ctx, keel.Filter{Agent: "triage"}) {
		require.NoError(t, err)
		require.Equal(t, events.StatusCompleted, run.Status)
		runs = append(runs, run)
	}
	assert.Len(t, runs, burst/oneIn)
	mu.Lock()
	defer mu.Unlock()
	for n := 0; n < burst; n += oneIn {
		require.Contains(t, replies, fmt.Sprint(n))
	}
	assert.LessOrEqual(t, keeltest.MostAtOnce(runs, func(run keel.Run) (from, to time.Time) { return run.Time, run.Ended }), maxRunning)
}
