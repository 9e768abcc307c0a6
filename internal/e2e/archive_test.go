//go:build unix

package e2e

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

// sealing is a config that seals everything as soon as it may.
const sealing = config + "seal_after: 100ms\n"

// markFormat1 provisions a store, and marks it as the first release did.
func (r *rig) markFormat1() {
	b, err := bus.New(r.nc)
	require.NoError(r.t, err)
	require.NoError(r.t, b.Store.Provision(r.ctx, 1))
	log, err := b.Streams.Info(r.ctx, bus.RunStream)
	require.NoError(r.t, err)
	log.Config.Metadata[bus.FormatKey] = "1"
	_, err = b.JetStream().UpdateStream(r.ctx, log.Config)
	require.NoError(r.t, err)
}

func TestABackupWhileRunsAreSealedMissesNone(t *testing.T) {
	const sessions = 4
	r := newRig(t, strings.Replace(sealing, "    permissions: {", "    approve: [look]\n    permissions: {", 1), callsOrCounts)
	first := r.worker()
	var paid atomic.Int32
	r.service("shop.pay", func(*nats.Msg) string { paid.Add(1); return "paid" })
	r.service("shop.look", func(*nats.Msg) string { return "seen" })
	once := keel.Prompt{ID: "once", Text: "pay {}"}
	_, err := r.client.Ask(r.ctx, "", once)
	require.NoError(t, err)
	asking := r.prompt("look {}")
	keeltest.Await[events.ApprovalRequested](t, r.follow(asking))
	keeltest.AwaitSealed(t, r.nc)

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
	b, err := bus.New(r.nc)
	require.NoError(t, err)
	keeltest.Eventually(t, "some turns to be trimmed", func() bool {
		values, err := b.Streams.Info(r.ctx, "KV_KEEL_SESSIONS")
		return err == nil && values.State.FirstSeq > 10*sessions
	})
	var before [sessions]int
	for i := range before {
		before[i] = int(done[i].Load())
	}
	// The backup is frozen between the archive and the log, until what it has not copied is sealed.
	snapshots, err := r.nc.SubscribeSync("$JS.API.STREAM.SNAPSHOT.KEEL_PROMPTS")
	require.NoError(t, err)
	require.NoError(t, r.nc.Flush())
	backup := r.spawn("kctl", "backup", "keel.backup")
	_, err = snapshots.NextMsgWithContext(r.ctx)
	require.NoError(t, err)
	backup.signal(syscall.SIGSTOP)
	for range 3 {
		log, err := b.Streams.Info(r.ctx, bus.RunStream)
		require.NoError(t, err)
		keeltest.Eventually(t, "a pass of the sealer", func() bool {
			status, err := b.Archive.Status(r.ctx)
			return err == nil && status.UnsealedAge < time.Since(log.TimeStamp)
		})
	}
	backup.signal(syscall.SIGCONT)
	require.Zero(t, r.exitCode(backup))
	enough.Store(true)
	load.Wait()
	keeltest.AwaitSealed(t, r.nc)
	r.stop(first)

	for _, target := range []string{"embedded", "cluster"} {
		var serve []string
		if target == "embedded" {
			r.url, serve = fmt.Sprint("127.0.0.1:", keeltest.FreePort(t)), []string{"--data", "new"}
			r.do(0, "kctl", "restore", "--data", "new", "keel.backup")
		} else {
			cluster := keeltest.Cluster(t)
			r.url, serve = strings.TrimPrefix(strings.Split(cluster.URL, ",")[0], "nats://"), []string{"--nats", cluster.URL, "--replicas", "3"}
			r.do(0, "kctl", "restore", "--replicas", "3", "keel.backup")
		}
		r.nc, r.ctx = nil, keeltest.Context(t)
		restored := r.serve(serve...)
		r.service("shop.look", func(*nats.Msg) string { return "seen" })
		for i, turns := range before {
			var shown int
			_, err := fmt.Sscan(r.say(fmt.Sprint(i), "still there?").Output, &shown)
			require.NoError(t, err)
			assert.Greater(t, shown, 2*turns, "every turn from before the backup is in the session")
		}
		require.NoError(t, r.client.Approve(r.ctx, asking, keel.Verdict{}))
		assert.Equal(t, events.StatusCompleted, r.collect(asking).Ended().Status)
		again, err := r.client.Ask(r.ctx, "", once)
		require.NoError(t, err)
		assert.Equal(t, events.StatusCompleted, again.Status)
		keeltest.AwaitSealed(t, r.nc)
		verified.AllRuns(t, r.client)
		findings, _ := r.do(0, "kctl", "doctor")
		assert.Regexp(t, `ok +archive +\d+ records`, findings)
		r.stop(restored)
	}
	assert.EqualValues(t, 1, paid.Load())
}

func TestARestoreClaimsTheOpenCallOfASealedRun(t *testing.T) {
	r := newRig(t, sealing, callsOrCounts)
	first := r.serve("--roles", "agents")
	open := r.prompt("pay {}")
	keeltest.Await[events.ToolCall](t, r.follow(open))
	keeltest.Eventually(t, "doctor to name the tool's queue", func() bool {
		findings, _ := r.do(0, "kctl", "doctor")
		return strings.Contains(findings, "the consumer keel-tool-pay holds back KEEL_RUNS")
	})
	r.do(0, "kctl", "backup", "keel.backup")
	r.stop(first)

	said, _ := r.do(0, "kctl", "restore", "--data", "new", "keel.backup")
	assert.Contains(t, said, open)
	r.serve("--data", "new")
	assert.Equal(t, events.ToolUnknown, keeltest.All[events.ToolResult](r.collect(open))[0].Status)
}

func TestDoctorNamesAUsersConsumerThatHoldsTheLog(t *testing.T) {
	r := newRig(t, sealing, echo)
	r.worker()
	js, err := jetstream.New(r.nc)
	require.NoError(t, err)
	audit, err := js.CreateConsumer(r.ctx, bus.RunStream, jetstream.ConsumerConfig{Durable: "audit", FilterSubject: "keel.log.*.*.*.run.ended"})
	require.NoError(t, err)
	run := r.say("", "hello").Run
	keeltest.Eventually(t, "doctor to name it, with the fix", func() bool {
		findings, _ := r.do(0, "kctl", "doctor")
		return strings.Contains(findings, "the consumer audit holds back") && strings.Contains(findings, "nats consumer rm KEEL_RUNS audit")
	})
	msg, err := audit.Next()
	require.NoError(t, err)
	assert.Contains(t, msg.Subject(), run)
	require.NoError(t, msg.Ack())
	keeltest.AwaitSealed(t, r.nc)

	archive, err := js.Stream(r.ctx, bus.ArchiveStream)
	require.NoError(t, err)
	settings := archive.CachedInfo().Config
	settings.MaxAge = time.Hour
	_, err = js.UpdateStream(r.ctx, settings)
	require.NoError(t, err)
	findings, _ := r.do(1, "kctl", "doctor")
	assert.Contains(t, findings, "KEEL_ARCHIVE drops what is older")
}
