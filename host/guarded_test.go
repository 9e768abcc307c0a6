package host_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// guarded is a tool on the agent's host that asks for approval when reason gives one.
type guarded struct {
	reason func(tools.Call) string
	calls  atomic.Int32
}

func (*guarded) Spec() events.ToolSpec {
	return events.ToolSpec{Name: "risky", Parameters: []byte(`{"type":"object"}`), OnHost: true, Bind: map[string]string{"session": "session"}}
}

func (g *guarded) ApprovalReason(_ context.Context, call tools.Call) string { return g.reason(call) }

func (g *guarded) Call(_ context.Context, call tools.Call) (tools.Result, error) {
	g.calls.Add(1)
	return tools.Result{Output: fmt.Sprint("approved: ", call.Approved)}, nil
}

// ifSkill has a reason for calls that mention a skill.
func ifSkill(call tools.Call) string {
	if !strings.Contains(string(call.Arguments), "skill") {
		return ""
	}
	return "it changes " + string(call.Arguments[:min(len(call.Arguments), 60)])
}

// answer waits for the one call that waits, and approves or denies it.
func (r *rig) answer(approve bool) keel.Approval {
	r.t.Helper()
	waiting, send := r.awaitApprovals(1)[0], r.client.Deny
	if approve {
		send = r.client.Approve
	}
	require.NoError(r.t, send(r.ctx, waiting.Run, keel.Verdict{CallID: waiting.CallID}))
	return waiting
}

func TestAGuardedCallIsAskedAboutOnceWhateverTheRulesSay(t *testing.T) {
	r := newRig(t, obeying)
	risky := &guarded{reason: ifSkill}
	r.start(2, oneAgent+"    auto_approve: ['*']\n    approve: [{tool: risky, when: has(args.ruled), timeout: 1h}]\n", risky)

	assert.Equal(t, "approved: false", r.run(keel.Prompt{Text: `risky {}`}).Ended().Output)

	run := r.prompt(keel.Prompt{Session: "s", Text: `risky {"skill":1}`})
	request := r.answer(false)
	assert.Equal(t, []string{`it changes {"skill":1,"session":"s"}`}, request.Warnings)
	assert.Equal(t, request.Warnings[0], request.Reason)
	assert.Equal(t, events.ToolDenied, statuses(r.collect(run))["risky"])
	assert.EqualValues(t, 1, risky.calls.Load())

	run = r.prompt(keel.Prompt{Text: `risky {"skill":1,"ruled":1}`})
	request = r.answer(true)
	assert.Equal(t, request.Warnings[0]+"; has(args.ruled)", request.Reason)
	assert.NotZero(t, request.Expires)
	log := r.collect(run)
	assert.Equal(t, "approved: true", log.Ended().Output)
	assert.Len(t, keeltest.All[events.ApprovalRequested](log), 1)

	run = r.prompt(keel.Prompt{Text: `risky {"ruled":1}`})
	assert.Empty(t, r.answer(true).Warnings)
	assert.Equal(t, "approved: false", r.collect(run).Ended().Output, "a rule's approval is not the tool's")
}

func TestAGuardedCallDoesNotRunForAReasonThatNobodyWasTold(t *testing.T) {
	r := newRig(t, obeying)
	var reason atomic.Value
	risky := &guarded{reason: func(tools.Call) string { return reason.Load().(string) }}
	r.start(1, oneAgent+"    approve: [risky]\n", risky)

	for _, told := range []string{"", "it is a little risky"} {
		reason.Store(told)
		run := r.prompt(keel.Prompt{Text: `risky {}`})
		r.awaitApprovals(1)
		reason.Store("it is very risky")
		r.answer(true)
		log := r.collect(run)
		assert.Equal(t, events.ToolError, statuses(log)["risky"])
		assert.Contains(t, log.Ended().Output, "because it is very risky")
	}
	assert.Zero(t, risky.calls.Load())
}

func TestAGuardIsAskedOnTheToolsHostThroughRestarts(t *testing.T) {
	// The arguments are more than a message can hold.
	r := newRig(t, calling("risky", `{"skill":"`+strings.Repeat("x", 1<<20)+`"}`))
	const config = oneAgent + "    host: far\n    approve: [risky]\n    memory: {strategy: trim}\n"
	near, far := &guarded{reason: func(tools.Call) string { return "the wrong host answered" }}, &guarded{reason: ifSkill}
	startLoop := func() *host.Host { return r.startWith(config, host.Options{Tools: []tools.Tool{near}}) }
	startFar := func() *host.Host {
		return r.startWith(config, host.Options{HostName: "far", Roles: []host.Role{host.RoleTools}, Tools: []tools.Tool{far}})
	}

	loop := startLoop()
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Await[events.LLMResponse](t, r.follow(run))
	toolHost := startFar()
	assert.Contains(t, r.awaitApprovals(1)[0].Reason, `it changes {"skill":"xxx`)

	require.NoError(t, loop.Close())
	require.NoError(t, toolHost.Close())
	startLoop()
	r.answer(true)
	startFar()
	log := r.collect(run)
	assert.Equal(t, "approved: true", keeltest.All[events.ToolResult](log)[0].Output)
	assert.Len(t, keeltest.All[events.ApprovalRequested](log), 1)
	assert.Zero(t, near.calls.Load())
}
