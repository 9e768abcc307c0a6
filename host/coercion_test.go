package host_test

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func TestMiddlewareAndToolsGetCorrectedArgumentsAndTheLogKeepsTheModels(t *testing.T) {
	type payment struct {
		Euros int `json:"euros"`
	}
	r := newRig(t, callsFromPrompt)
	r.startWith(oneAgent, host.Options{
		Tools: []tools.Tool{tools.Func("pay", "Pays.", func(_ context.Context, _ tools.Call, in payment) (int, error) { return in.Euros, nil })},
		ToolMiddleware: []tools.Middleware{{Rewrite: func(_ context.Context, call tools.Call) (json.RawMessage, error) {
			if strings.Contains(string(call.Arguments), ":500") {
				return nil, errors.New("too much")
			}
			return call.Arguments, nil
		}}},
	})

	log := r.run(keel.Prompt{Text: `pay {"euros":"5"}
		pay {"euros":6.0}
		pay "{\"euros\":7}"
		pay {"euros":"500"}`})
	assert.Equal(t, []string{"5", "6", "7", "The call was refused: too much"}, r.lastRequest().Results())
	sent := keeltest.All[events.LLMResponse](log)[0].ToolCalls
	assert.Equal(t, `{"euros":"5"}`, string(sent[0].Arguments))
	assert.Equal(t, `"{\"euros\":7}"`, sent[2].RawArguments)
}
