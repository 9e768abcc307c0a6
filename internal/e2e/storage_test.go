//go:build unix

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAWriteErrorStopsTheRuntimeWithItsReason(t *testing.T) {
	r := newRig(t, config, echo)
	limited := r.spawn("sh", "-c", "ulimit -f 512 && exec runtime")
	r.await(&limited.stdout, "Keel is ready")
	client, err := keel.New(keeltest.NATS{URL: r.url}.Connect(t))
	require.NoError(t, err)
	var accepted []string
	for i := range 5 {
		ref, err := client.Prompt(r.ctx, "", keel.Prompt{Text: strings.Repeat(fmt.Sprint(i), 40<<10)})
		if err != nil {
			break
		}
		accepted = append(accepted, ref.Run)
	}
	require.NotEmpty(t, accepted)
	assert.Equal(t, 1, r.exitCode(limited))
	lines := strings.Split(strings.TrimSpace(limited.stderr.String()), "\n")
	assert.Regexp(t, "^runtime: .*file too large", lines[len(lines)-1])

	r.serve()
	for _, run := range accepted {
		assert.Equal(t, events.StatusCompleted, r.collect(run).Ended().Status)
	}
}

func TestAFullStoreTakesPromptsAgainOnceASessionIsDeleted(t *testing.T) {
	r := newRig(t, config, echo)
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, ".keel"), 0o755))
	r.serve("--max-store", "2MB", "--sync", "1s")
	folder, err := os.Stat(filepath.Join(r.dir, ".keel"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o700), folder.Mode().Perm())

	keeltest.Eventually(t, "the store to fill", func() bool {
		answer, err := r.client.Ask(r.ctx, "", keel.Prompt{Session: "big", Text: strings.Repeat("word ", 8000)})
		if err == nil {
			require.Equal(t, events.StatusCompleted, answer.Status)
		} else {
			require.ErrorIs(t, err, keel.ErrFull)
		}
		return err != nil
	})
	_, complaint := r.do(1, "kctl", "ask", "hello")
	assert.Contains(t, complaint, "--max-store")
	findings, _ := r.do(1, "kctl", "doctor")
	assert.Regexp(t, "fail +space", findings)

	r.do(0, "kctl", "session", "delete", "big")
	keeltest.Eventually(t, "room", func() bool { _, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "hello"}); return err == nil })
}

func (r *rig) say(session, text string) events.Answer {
	r.t.Helper()
	answer, err := r.client.Ask(r.ctx, "", keel.Prompt{Session: session, Text: text})
	require.NoError(r.t, err)
	return answer
}

func TestARestoreRepeatsNothing(t *testing.T) {
	r := newRig(t, strings.Replace(config, "    permissions: {", "    approve: [look]\n    permissions: {skills: {allow: [\"*\"]}, ", 1), callsOrCounts)
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, "skills/orders"), 0o700))
	r.write("skills/orders/SKILL.md", "---\nname: orders\ndescription: Sees to orders.\ntrigger: {type: event, event: shop.orders}\n---\nSee to it.\n")
	first := r.serve("--sync", "1s")
	var paid atomic.Int32
	r.service("shop.pay", func(*nats.Msg) string { paid.Add(1); return "paid" })
	r.service("shop.look", func(*nats.Msg) string { return "seen" })
	large := r.say("talk", strings.Repeat("long ", 56_000))
	finished := r.say("", "pay {}")
	r.do(0, "kctl", "emit", "shop.orders", "{}")
	keeltest.Eventually(t, "the trigger's run", func() bool { return len(r.model.Requests()) == 4 })
	r.stop(first)

	// With no tools role, a call stays released and unstarted.
	second := r.serve("--sync", "1s", "--roles", "agents,triggers")
	open, asking, sleeping := r.prompt("pay {}"), r.prompt("look {}"), r.prompt(`sleep {"ms":3000}`)
	keeltest.Await[events.ToolCall](t, r.follow(open))
	keeltest.Await[events.ApprovalRequested](t, r.follow(asking))
	keeltest.Await[events.ToolCall](t, r.follow(sleeping))
	r.do(0, "kctl", "backup", "keel.backup")
	_, complaint := r.do(1, "kctl", "restore", "keel.backup")
	assert.Contains(t, complaint, "has data")
	r.stop(second)

	whole, err := os.ReadFile(filepath.Join(r.dir, "keel.backup"))
	require.NoError(t, err)
	flipped := slices.Clone(whole)
	flipped[strings.Index(string(whole), "KEEL_RUNS.snapshot")+100] ^= 1
	for _, broken := range [][]byte{flipped, whole[:len(whole)/2], nil} {
		r.write("broken", string(broken))
		r.do(1, "kctl", "restore", "--data", "new", "broken")
		require.NoDirExists(t, filepath.Join(r.dir, "new"))
	}

	r.stop(r.serve("--data", "new", "--sync", "1s")) // As a supervisor starts it on an empty disk.
	said, _ := r.do(0, "kctl", "restore", "--data", "new", "keel.backup")
	assert.Contains(t, said, open)
	r.serve("--data", "new", "--sync", "1s")
	assert.Equal(t, events.ToolUnknown, keeltest.All[events.ToolResult](r.collect(open))[0].Status)
	require.NoError(t, r.client.Approve(r.ctx, asking, keel.Verdict{}))
	for _, run := range []string{asking, sleeping, finished.Run, large.Run} {
		assert.Equal(t, events.StatusCompleted, r.collect(run).Ended().Status)
	}
	assert.Equal(t, "3", r.say("talk", "and now?").Output)
	assert.EqualValues(t, 1, paid.Load())

	triggers, err := r.client.Triggers(r.ctx)
	require.NoError(t, err)
	assert.True(t, triggers[0].Paused)
	r.do(0, "kctl", "emit", "shop.orders", "{}")
	r.do(0, "kctl", "triggers", "resume", "orders")
	keeltest.Eventually(t, "the new event alone to fire", func() bool {
		triggers, err := r.client.Triggers(r.ctx)
		return err == nil && triggers[0].Fired == 2 && triggers[0].Lag == 0
	})
}

func TestABackupUnderLoadRestoresWholeSessionsToACluster(t *testing.T) {
	const sessions = 8
	r := newRig(t, config, callsOrCounts)
	first := r.serve("--sync", "1s")
	var done [sessions]atomic.Int32
	var load sync.WaitGroup
	var enough atomic.Bool
	for i := range sessions {
		load.Go(func() {
			for !enough.Load() {
				if _, err := r.client.Ask(r.ctx, "", keel.Prompt{Session: fmt.Sprint(i), Text: "hi"}); !assert.NoError(t, err) {
					return
				}
				done[i].Add(1)
			}
		})
	}
	keeltest.Eventually(t, "some turns", func() bool { return done[0].Load() > 2 })
	var before [sessions]int
	for i := range before {
		before[i] = int(done[i].Load())
	}
	r.do(0, "kctl", "backup", "keel.backup")
	enough.Store(true)
	load.Wait()
	r.stop(first)

	cluster := keeltest.Cluster(t)
	r.url, r.nc = strings.TrimPrefix(strings.Split(cluster.URL, ",")[0], "nats://"), nil
	r.do(0, "kctl", "restore", "--replicas", "3", "keel.backup")
	r.serve("--nats", cluster.URL, "--replicas", "3")
	for i, turns := range before {
		var shown int
		_, err := fmt.Sscan(r.say(fmt.Sprint(i), "still there?").Output, &shown)
		require.NoError(t, err)
		assert.Greater(t, shown, 2*turns, "every turn from before the backup is in the session")
	}
	for run, err := range r.client.Runs(r.ctx, keel.Filter{}) {
		require.NoError(t, err)
		assert.Equal(t, events.StatusCompleted, r.collect(run.ID).Ended().Status)
	}
}
