package host_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// A lone worker on the embedded server begins a step before its hand-off is delivered.
func TestEachStepCallsTheModelOnceWithOrWithoutAHeadStart(t *testing.T) {
	const runs, steps, callsAtOnce = 12, 4, 3
	for _, others := range []int{0, 1} {
		t.Run(fmt.Sprint(others, " other workers"), func(t *testing.T) {
			t.Parallel()
			ctx := keeltest.Context(t)
			var calls atomic.Int32
			model := providers.Func(func(_ context.Context, req providers.Request) (response events.LLMResponse, _ error) {
				calls.Add(1)
				for len(req.Messages) < (steps-1)*(1+callsAtOnce) && len(response.ToolCalls) < callsAtOnce {
					response.ToolCalls = append(response.ToolCalls, events.NewToolCall("", "note", "{}"))
				}
				return response, nil
			})
			start := func(opts host.Options) *host.Host {
				opts.Providers = []providers.Service{{Name: "fake", Provider: model}}
				opts.Tools = []tools.Tool{tools.Func("note", "Takes note.", func(context.Context, tools.Call, struct{}) (string, error) { return "ok", nil })}
				opts.Agents = []agents.Agent{{Name: "a", Model: "fake/m", Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"note"}}}}}
				h, err := host.Start(ctx, opts)
				require.NoError(t, err)
				t.Cleanup(func() { require.NoError(t, h.Close()) })
				return h
			}
			h := start(host.Options{Data: t.TempDir(), Listen: "127.0.0.1:0"})
			for range others {
				start(host.Options{NATS: h.URL()})
			}

			var askers sync.WaitGroup
			for range runs {
				askers.Go(func() {
					for e, err := range h.Client().Stream(ctx, "a", keel.Prompt{Text: "go"}) {
						if assert.NoError(t, err) {
							assert.NotEqual(t, events.TypeLLMRetry, e.Type())
						}
					}
				})
			}
			askers.Wait()
			assert.EqualValues(t, runs*steps, calls.Load())
			verified.AllRuns(t, h.Client())
		})
	}
}
