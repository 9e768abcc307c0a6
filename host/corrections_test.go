package host_test

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// boundRefund returns its arguments. It has one that is bound, and one that makes it do the work of wire.
func boundRefund() tools.Tool {
	type args struct {
		Amount   int    `json:"amount"`
		Customer string `json:"customer"`
		Account  string `json:"account,omitempty"`
	}
	return tools.Func("refund", "Refunds.", func(_ context.Context, call tools.Call, _ args) (string, error) { return string(call.Arguments), nil },
		func(spec *events.ToolSpec) {
			spec.Bind, spec.ActsAs = map[string]string{"customer": "state.customer"}, map[string]string{"account": "wire"}
		})
}

func TestACorrectedCallTakesTheWayOfTheModels(t *testing.T) {
	r := newRig(t, calling("refund", `{"amount":90}`))
	config := strings.Replace(oneAgent, `allow: ["*"]`, `deny: [wire]`, 1) + `    approve:
      - {tool: refund, self: true}
      - {tool: refund, when: args.amount > 100}
`
	for range 2 {
		r.startWith(config, host.Options{Tools: []tools.Tool{boundRefund(), echoTool("wire")}, ToolMiddleware: []tools.Middleware{{
			Rewrite: func(_ context.Context, call tools.Call) (json.RawMessage, error) {
				if strings.Contains(string(call.Arguments), "666") {
					return nil, errors.New("unlucky")
				}
				return call.Arguments, nil
			},
		}}})
	}
	ann := events.Caller{User: "ann", Role: events.CallerUser}
	run := r.prompt(keel.Prompt{Text: "go", PromptOptions: events.PromptOptions{Caller: ann, State: json.RawMessage(`{"customer":"c7"}`)}})
	r.awaitApprovals(1)

	for arguments, why := range map[string]string{
		`{"amount":"lots"}`:            "amount",
		`{}`:                           "amount",
		`[1]`:                          "one JSON object",
		`null`:                         "one JSON object",
		`{"amount":`:                   "not JSON",
		`{"amount":1,"Amount":500}`:    "",
		`{"amount":666}`:               "unlucky",
		`{"amount":1,"account":"DE1"}`: "wire",
	} {
		err := r.client.Approve(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(arguments)})
		require.ErrorIs(t, err, keel.ErrBadControl, arguments)
		assert.ErrorContains(t, err, why)
	}
	for _, arguments := range []string{`{"amount":500}`, `{"amount":666}`} {
		err := r.client.For(ann).Approve(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(arguments)})
		assert.ErrorContains(t, err, "only an approver", "a user cannot raise its own call past an approver's rule, nor read middleware's reasons")
	}
	assert.ErrorContains(t, r.client.Deny(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(`{}`)}), "only approve")
	r.awaitApprovals(1)

	reply, err := r.nc.RequestWithContext(r.ctx, "keel.control.default."+run+".approve", []byte(`{"arguments":{"amount":"40","Customer":"c8"},"reason":"one item"}`))
	require.NoError(t, err)
	assert.Contains(t, string(reply.Data), `"ok":true`)
	assert.ErrorIs(t, r.client.Approve(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(`{"amount":1}`)}), keel.ErrNotWaiting)

	log := r.collect(run)
	assert.JSONEq(t, `{"amount":90,"customer":"c7"}`, string(keeltest.All[events.ApprovalRequested](log)[0].Arguments))
	assert.JSONEq(t, `{"amount":40,"customer":"c7"}`, string(keeltest.All[events.ApprovalResolved](log)[0].Correction.Final))
	assert.JSONEq(t, `{"amount":40,"customer":"c7"}`, keeltest.All[events.ToolResult](log)[0].Output)
	told, _, _ := strings.Cut(r.lastRequest().Results()[0], "\n")
	assert.Regexp(t, `corrected.*\{"amount":40\}.*one item`, told)
	assert.NotContains(t, told, "c7", "the model sees no bound argument")
}

func TestACorrectionCannotBringAWarningThatNobodyRead(t *testing.T) {
	r := newRig(t, calling("write_file", `{"path":"notes.txt","content":"x"}`))
	r.start(1, oneAgent+"    approve: [write_file]\n")
	run := r.prompt(keel.Prompt{Text: "go"})
	r.awaitApprovals(1)

	err := r.client.Approve(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(`{"path":"skills/new/SKILL.md","content":"x"}`)})
	assert.ErrorContains(t, err, "an approval of its own")
	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(`{"path":"other.txt","content":"x"}`)}))
	assert.Equal(t, events.ToolOK, statuses(r.collect(run))["write_file"])
	assert.FileExists(t, r.dir+"/other.txt")
	assert.NoFileExists(t, r.dir+"/notes.txt")
}

func TestOnlyAProcessThatRunsTheAgentChecksACorrection(t *testing.T) {
	r := newRig(t, calling("refund", `{"amount":90}`))
	config, refund := oneAgent+"    approve: [refund]\n", []tools.Tool{echoTool("refund")}
	r.startWith(config, host.Options{Tools: refund, Roles: []host.Role{host.RoleTools}})
	capped := tools.Middleware{Rewrite: func(context.Context, tools.Call) (json.RawMessage, error) {
		return json.RawMessage(`{"amount":50}`), nil
	}}
	r.startWith(config, host.Options{Tools: refund, Roles: []host.Role{host.RoleAgents}, ToolMiddleware: []tools.Middleware{capped}})
	for i := range 8 { // Either process may be first, and only one gets a request that has no reply subject.
		run := r.awaitAsked(keel.Prompt{Text: "go"})
		if i%2 == 0 {
			require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{Arguments: json.RawMessage(`{"amount":666}`)}))
		} else {
			require.NoError(t, r.nc.Publish("keel.control.default."+run+".approve", []byte(`{"arguments":{"amount":666}}`)))
		}
		assert.JSONEq(t, `{"amount":50}`, string(keeltest.All[events.ToolCall](r.collect(run))[0].Arguments))
	}
}
