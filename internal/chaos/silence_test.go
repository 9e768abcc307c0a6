//go:build linux

package chaos

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// A machine that loses power closes no connection. With the pings that nats.go
// sends by default, its workers would wait on it for up to six minutes.
func TestAWorkerLeavesAServerThatGoesSilent(t *testing.T) {
	t.Parallel()
	p, server := mixedPlan(), keeltest.Server(t)
	tr := newTrial(t, runtimeBinary, p, 0)
	u := tr.arrive(server)
	lost, other := tr.proxy(strings.TrimPrefix(server.URL, "nats://")), tr.proxy(strings.TrimPrefix(server.URL, "nats://"))
	other.Stop()
	tr.worker("worker", "--nats", lost.Listen+","+other.Listen).start()

	require.NoError(t, other.Start())
	for _, direction := range []string{"upstream", "downstream"} {
		_, err := lost.Toxics.AddToxicJson(strings.NewReader(`{"type":"timeout","stream":"` + direction + `"}`))
		require.NoError(t, err)
	}
	u.play(p, 0, func() {})
	u.judge(p)
	tr.mustBeClean()
}
