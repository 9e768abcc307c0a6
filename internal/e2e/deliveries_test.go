//go:build unix

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestDeliveriesOutliveAKillAndComeBackFailedFromABackup(t *testing.T) {
	var up atomic.Bool
	arrived := make(chan [2]string, 100)
	ops := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // One that is cut short names no run.
		if up.Load() {
			arrived <- [2]string{r.Header.Get("webhook-id"), gjson.GetBytes(body, "run").Str}
			return
		}
		w.Header().Set("Retry-After", "86400")
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	t.Cleanup(ops.Close)
	r := newRig(t, fmt.Sprintf(`
providers: {main: {type: openai-chat, base_url: "$MODEL"}}
agents: {default: {model: main/m}}
notify: {ops: {url: "%s/s3cr3t", on: [run.ended]}}`, ops.URL), echo)
	awaitListed := func(what string, n int, flags ...string) (listed string) {
		keeltest.Eventually(t, "kctl to list "+what, func() bool {
			listed, _ = r.do(0, "kctl", append([]string{"deliveries"}, flags...)...)
			return strings.Count(listed, what) == n
		})
		return listed
	}
	awaitArrival := func(run string) (id string) {
		for {
			if got := keeltest.Receive(t, "the end of "+run, arrived); got[1] == run {
				return got[0]
			}
		}
	}

	runtime := r.serve()
	waited := r.prompt("one")
	listed := awaitListed("503 Service Unavailable", 1)
	assert.Regexp(t, `msg_\w+ +ops +`+waited+` +run.ended +waiting +1 `, listed)
	assert.NotContains(t, listed, "s3cr3t")
	runtime.kill()

	runtime = r.serve("--roles", "agents") // So the backup has an event that the endpoint has yet to read.
	unread := r.prompt("two")
	r.collect(unread)
	r.do(0, "kctl", "backup", "keel.backup")
	runtime.kill()

	up.Store(true)
	out, _ := r.do(0, "kctl", "restore", "--data", "restored", "keel.backup")
	assert.Contains(t, out, "kctl deliveries retry")
	r.serve("--data", "restored")
	fresh := r.prompt("three")
	assert.Equal(t, fresh, keeltest.Receive(t, "a delivery", arrived)[1])
	awaitListed("restored from a backup", 2, "--status", "failed")

	failed, err := r.client.Deliveries(r.ctx, keel.DeliveryFilter{Run: waited})
	require.NoError(t, err)
	assert.Contains(t, listed, failed[0].ID)
	out, _ = r.do(0, "kctl", "deliveries", "retry", failed[0].ID)
	assert.Equal(t, "sending 1 event again\n", out)
	assert.Equal(t, failed[0].ID, awaitArrival(waited))
	r.do(2, "kctl", "deliveries", "retry", "--endpoint", "")
	_, complaint := r.do(1, "kctl", "deliveries", "retry", "--endpoint", "opps")
	assert.Contains(t, complaint, `did you mean "ops"?`)
	r.do(0, "kctl", "deliveries", "retry")
	awaitArrival(unread)
	awaitListed("msg_", 0)
}
