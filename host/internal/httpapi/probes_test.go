package httpapi_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// startNATS starts a server that a test may stop.
func startNATS(t *testing.T, dir, address string) (stop func()) {
	server, err := embedded.Start(embedded.Options{Dir: dir, Listen: address, Sync: keeltest.Patience})
	require.NoError(t, err)
	stop = sync.OnceFunc(func() { require.NoError(t, server.Close()) })
	t.Cleanup(stop)
	return stop
}

func (r *rig) awaitUnready(reason string) {
	keeltest.Eventually(r.t, "/readyz to say "+reason, func() bool {
		_, answer := r.try("GET /readyz", "")
		return strings.Contains(answer.Get("detail").String(), reason)
	})
}

func TestAnOutageOfNATSIsToldOfAndLivedThrough(t *testing.T) {
	dir, address := t.TempDir(), fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	stop := startNATS(t, dir, address)
	r := newRig(t, host.Options{NATS: address}, obey)
	run := r.prompt("call")
	s := r.stream(eventsOf(run))
	all := s.until(events.TypeApprovalRequested)

	stop()
	r.awaitUnready("not connected")
	r.do(200, "GET /healthz", "")
	defer startNATS(t, dir, address)()
	keeltest.Eventually(t, "readiness", func() bool { status, _ := r.try("GET /readyz", ""); return status == 200 })
	r.do(200, "POST /v1/runs/"+run+"/approve", "")
	assert.NoError(t, logOf(append(all, s.rest()...)).Check())

	js, err := jetstream.New(r.host.Conn())
	require.NoError(t, err)
	require.NoError(t, js.DeleteStream(r.ctx, "KEEL_PROMPTS"))
	r.refused(503, "KEEL_PROMPTS", "GET /readyz", "")
	r.do(503, "POST /v1/agents/default/runs", "hi")
	require.NoError(t, r.host.Close())
}

func TestADrainingHostIsHealthyAndNotReady(t *testing.T) {
	finish := make(chan struct{})
	slow := tools.Func("cwd", "Takes a while.", func(context.Context, tools.Call, struct{}) (string, error) { <-finish; return "done", nil })
	r := newRig(t, host.Options{Tools: []tools.Tool{slow}}, obey)
	run := r.prompt("call")
	s := r.stream(eventsOf(run))
	s.until(events.TypeApprovalRequested)
	r.do(200, "POST /v1/runs/"+run+"/approve", "")
	s.until(events.TypeToolStart)

	closed := make(chan error)
	go func() { closed <- r.host.Close() }()
	r.awaitUnready("stopping")
	r.do(200, "GET /healthz", "")
	close(finish)
	require.NoError(t, keeltest.Receive(t, "the host to close", closed))
}
