package host_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func TestMaxRunningHoldsAcrossProcesses(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const limit, prompts = 3, 24
		r := newRigOn(t, server, calling("work", "{}"))
		var working atomic.Int32
		release := make(chan struct{})
		r.start(2, oneAgent+fmt.Sprintf("    max_running: %d\n  other: {model: main/m}\n", limit), tool("work", func(context.Context, tools.Call) (string, error) {
			working.Add(1)
			<-release
			return "done", nil
		}))
		var runs []string
		for range prompts {
			runs = append(runs, r.prompt(keel.Prompt{Text: "go"}))
		}
		keeltest.Eventually(t, "the slots to fill", func() bool { return working.Load() == limit })
		assert.Equal(t, events.StatusCompleted, r.ask("other", "go").Status, "another agent is not held up")
		queued := r.runs(keel.Filter{Status: events.StatusQueued})
		require.Len(t, queued, prompts-limit)
		require.NoError(t, r.client.Cancel(r.ctx, queued[0].ID, events.CancelRequested{}))

		close(release)
		for _, run := range runs {
			r.collect(run)
		}
		assert.EqualValues(t, prompts-1, working.Load())
		assert.Equal(t, limit, keeltest.MostAtOnce(r.runs(keel.Filter{Agent: "default", Status: events.StatusCompleted}),
			func(run keel.Run) (from, to time.Time) { return run.Time, run.Ended }))
	})
}

func TestWaitingRunsGiveUpTheirSlot(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	told, release := make(chan string, 4), make(chan struct{})
	r.start(2, strings.Replace(oneAgent, "{tools:", `{subagents: {allow: ["*"]}, tools:`, 1)+"    max_running: 1\n",
		echoTool("refund", tools.Sensitive()), blocking("work", release, told))
	waiting := r.prompt(keel.Prompt{Text: "refund {}"})
	r.awaitApprovals(1)
	assert.Contains(t, r.ask("default", `agent__default {"task":"sleep {\"ms\":1}"}`).Output, "Slept", "a parent leaves the one slot to its child")

	busy := r.prompt(keel.Prompt{Text: "work {}"})
	keeltest.Receive(t, "the slot to be taken", told)
	require.NoError(t, r.client.Approve(r.ctx, waiting, keel.Verdict{}))
	close(release)
	ended := r.collect(busy)
	for _, e := range r.collect(waiting) {
		if e.Type() == events.TypeToolCall {
			assert.True(t, e.Time.After(ended[len(ended)-1].Time), "an approved call waits for a slot")
		}
	}
}

func TestARepeatedPromptNeedsNoSlot(t *testing.T) {
	r := newRig(t, echo)
	r.start(2, oneAgent+"    max_running: 1\n")
	assert.Equal(t, r.ask("default.s", `{"text":"one","id":"1"}`), r.ask("default.s", `{"text":"two","id":"1"}`))
	r.awaitEmptyInbox()
}

func TestThePromptsOfARemovedAgentEndInAnError(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	r.write("keel.yaml", "agents: {other: {}}")
	keeltest.Eventually(t, "the reload", func() bool { return h.Specs()[0].Name == "other" })
	assert.Contains(t, r.ask("default", "hi").Error.Message, "unknown agent")
}

func TestARunHoldsOneSlotHoweverOftenItIsWoken(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	told, first, second := make(chan string, 8), make(chan struct{}), make(chan struct{})
	defer close(second)
	r.start(1, oneAgent+"    max_running: 2\n", blocking("fill", first, told), blocking("refund", second, told, tools.Sensitive()))
	require.NoError(t, r.inNewFolder().startWith(oneAgent, host.Options{Roles: []host.Role{host.RoleAgents}}).Close()) // It must not lift the limit.
	run := r.prompt(keel.Prompt{Text: "refund {}\nrefund {}"})
	open := r.awaitApprovals(2)
	for range 2 {
		r.prompt(keel.Prompt{Text: "fill {}"})
		keeltest.Receive(t, "a slot to fill", told)
	}
	for _, approval := range open {
		require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{CallID: approval.CallID}))
	}
	assert.Equal(t, run, r.runs(keel.Filter{Status: events.StatusQueued})[0].ID)

	close(first)
	keeltest.Receive(t, "the approved call", told)
	assert.Equal(t, events.StatusCompleted, r.ask("default", "cwd {}").Status, "the second slot is free")
}
