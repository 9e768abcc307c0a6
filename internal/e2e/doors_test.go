//go:build unix

package e2e

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const doorsConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: [pay]}}
    approve: [{tool: pay, self: true}]
tools:
  pay: {subject: shop.pay, timeout: 10m, parameters: {type: object, properties: {order: {type: string}}}}
`

// Each door's real client begins runs, which a second door watches and a third approves, in every order that
// the protocols allow. The runtime is killed between any two. testdata/doors.mjs has the clients' side.
func TestOneRunThroughEveryDoor(t *testing.T) {
	keeltest.NeedsNode(t)
	// Five doors begin a run. All but Chat Completions can name another's.
	const routes = 4*3 + 4*3*2
	r := newRig(t, doorsConfig, func(req keeltest.Request, reply *keeltest.Reply) {
		if results := req.Results(); results != nil {
			reply.Say(results...)
		} else {
			reply.Call("pay", fmt.Sprintf(`{"order": %q}`, req.Prompt()))
		}
	})
	web := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	runtime := r.serve("--http", web)
	var mu sync.Mutex
	var payments []string
	paid := func() []string {
		mu.Lock()
		defer mu.Unlock()
		return payments
	}
	r.service("shop.pay", func(msg *nats.Msg) string {
		mu.Lock()
		defer mu.Unlock()
		payments = append(payments, string(msg.Data))
		return "paid " + string(msg.Data)
	})
	key, err := r.client.AddKey(r.ctx, keel.Key{Name: "ann", Tenant: "acme", Role: events.CallerUser})
	require.NoError(t, err)

	cmd := keeltest.Node(t, "testdata/doors.mjs", "http://"+web, key)
	restarted, err := cmd.StdinPipe()
	require.NoError(t, err)
	clients := r.startCommand(cmd)
	for _, stage := range []string{"begun", "watched", "approved"} {
		r.await(&clients.stdout, fmt.Sprintln(routes, stage))
		if stage != "approved" {
			require.Empty(t, paid(), "before any approval")
		}
		runtime.kill()
		runtime = r.serve("--http", web)
		_, err := io.WriteString(restarted, "\n")
		require.NoError(t, err)
	}
	require.NoError(t, restarted.Close())
	require.Zero(t, r.exitCode(clients))

	runs, err := keeltest.Items(r.client.Runs(r.ctx, keel.Filter{}))
	require.NoError(t, err)
	require.Len(t, runs, routes)
	var orders []string
	for _, run := range runs {
		log := r.collect(run.ID)
		assert.Equal(t, events.StatusCompleted, log.Ended().Status, run.Input)
		approvals := keeltest.All[events.ApprovalResolved](log)
		require.Len(t, approvals, 1, run.Input)
		assert.Equal(t, "acme/ann", approvals[0].By, run.Input)
		orders = append(orders, strings.TrimPrefix(log.Ended().Output, "paid "))
	}
	assert.ElementsMatch(t, orders, paid(), "each order is paid once")
}
