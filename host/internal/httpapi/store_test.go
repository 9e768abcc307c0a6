package httpapi_test

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func (r *rig) jetStream() jetstream.JetStream {
	js, err := jetstream.New(r.host.Conn())
	require.NoError(r.t, err)
	return js
}

func TestAFullStoreRefusesPromptsAndStaysReady(t *testing.T) {
	r := newRig(t, host.Options{MaxStore: 16 << 20}, obey)
	run := r.prompt("call")
	r.stream(eventsOf(run)).until(events.TypeApprovalRequested)
	js := r.jetStream()
	_, err := js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "ballast"})
	require.NoError(t, err)
	for range 15 {
		_, err := js.Publish(r.ctx, "ballast", []byte(strings.Repeat("x", 1<<20)))
		require.NoError(t, err)
	}
	const post = "POST /v1/agents/default/runs"
	keeltest.Eventually(t, "a prompt to be refused", func() bool { status, _ := r.try(post, "hi", "Idempotency-Key", "k"); return status != 202 })
	r.refused(507, "full", post, "hi")
	r.do(200, "GET /readyz", "")
	r.do(200, "POST /v1/runs/"+run+"/approve", "")
	require.Equal(t, events.StatusCompleted, r.finish(run).Ended().Status)
}

func TestAStreamThatConfirmsNothingGetsNo202(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	r.write("keel.yaml", config+"  own: {subject: own.events, scheme: github, secret: \""+gitHubSecret+"\"}\n")
	r.restart()
	js := r.jetStream()
	for retention, status := range map[jetstream.RetentionPolicy]int{jetstream.LimitsPolicy: 202, jetstream.InterestPolicy: 503, jetstream.WorkQueuePolicy: 503} {
		_, err := js.CreateStream(r.ctx, jetstream.StreamConfig{Name: "OWN", Subjects: []string{"own.>"}, NoAck: true, Retention: retention})
		require.NoError(t, err)
		answer := r.do(status, "POST /v1/hooks/own", "{}", gitHub("d1", "issues", "{}")...)
		require.Equal(t, status == 503, strings.Contains(answer.Get("detail").String(), "no_ack"))
		require.NoError(t, js.DeleteStream(r.ctx, "OWN"))
	}
}
