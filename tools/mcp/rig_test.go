package mcp_test

import (
	"encoding/json"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
)

const patience, tick = 30 * time.Second, 5 * time.Millisecond

type rig struct {
	*mcp.Manager
	t        *testing.T
	dir      string
	registry tools.Registry

	mu sync.Mutex
	// announced is the statuses at the last OnChange.
	announced []events.ServerStatus
}

func newRig(t *testing.T) *rig { return newRigOn(t, nil) }

func newRigOn(t *testing.T, store *kv.Store) *rig {
	r := &rig{t: t, dir: t.TempDir()}
	r.Manager = mcp.NewManager(mcp.Options{
		Registry: &r.registry, Dir: r.dir, Store: store, Env: map[string]string{"DOTENV_KEY": "from-dotenv"},
		OnChange: func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.announced = r.Status()
		},
	})
	t.Cleanup(r.Close)
	return r
}

// start adds the server s, and returns how its first attempt went.
func (r *rig) start(config mcp.Config) events.ServerStatus {
	r.t.Helper()
	require.NoError(r.t, r.Add("s", config))
	r.Wait(r.t.Context())
	return r.Status()[0]
}

func (r *rig) up(config mcp.Config) events.ServerStatus {
	r.t.Helper()
	status := r.start(config)
	require.Equal(r.t, events.ServerUp, status.State, status.Error)
	return status
}

// await waits for OnChange to show the first server in some condition.
func (r *rig) await(condition func(events.ServerStatus) bool) {
	r.t.Helper()
	require.EventuallyWithT(r.t, func(t *assert.CollectT) {
		r.mu.Lock()
		defer r.mu.Unlock()
		assert.True(t, len(r.announced) > 0 && condition(r.announced[0]), "%+v", r.announced)
	}, patience, tick)
}

func (r *rig) tool(name string) tools.Tool {
	r.t.Helper()
	tool, ok := r.registry.Get(name)
	require.True(r.t, ok, name)
	return tool
}

func (r *rig) try(tool tools.Tool, arguments string) (tools.Result, error) {
	return tool.Call(r.t.Context(), tools.Call{Arguments: json.RawMessage(arguments)})
}

func (r *rig) call(tool tools.Tool, arguments string) string {
	r.t.Helper()
	result, err := r.try(tool, arguments)
	require.NoError(r.t, err)
	return result.Output
}
