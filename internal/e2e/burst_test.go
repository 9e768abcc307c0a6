//go:build unix

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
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
	const burst, oneIn, maxRunning = 10_000, 4, 20
	r := newRig(t, fmt.Sprintf(`
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default: {model: main/m}
  triage: {model: main/m, max_running: %d, permissions: {skills: {allow: [triage]}}}
`, maxRunning), func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("ok") })
	var cancel context.CancelFunc
	r.ctx, cancel = context.WithTimeout(t.Context(), 5*keeltest.Patience)
	defer cancel()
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
	for n := range burst {
		_, err := js.PublishAsync("shop.failed", fmt.Appendf(nil, `{"specversion":"1.0","id":"%d","source":"/shop","type":"failed","data":{"n":%[1]d}}`, n))
		require.NoError(t, err)
	}
	for i, progress := range []int{1, 200, 600, 1200} {
		keeltest.Eventually(t, "progress", func() bool { return replied() >= progress })
		workers[i%2].kill()
		workers[i%2] = r.serve("--nats", r.url)
		if i == 0 {
			asked := time.Now()
			r.collect(r.prompt("are you there?"))
			assert.Less(t, time.Since(asked), promptly)
			assert.Less(t, replied(), burst/oneIn/2, "another agent does not wait for the burst")
		}
	}
	for _, progress := range []int{1800, burst / oneIn} {
		keeltest.Eventually(t, "the replies", func() bool { return replied() >= progress })
	}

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
