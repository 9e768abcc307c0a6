//go:build unix

package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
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
	require.NoError(r.t, b.Store.UpdateStream(r.ctx, log.Config))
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
