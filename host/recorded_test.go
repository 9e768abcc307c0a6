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
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

func TestARecordedForkAnswersTheOriginalsCallsFromItsLog(t *testing.T) {
	var paid atomic.Int32
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch results, system := req.Results(), strings.Join(req.System, ""); {
		case req.Prompt() == "delegate" && results == nil:
			reply.Call("agent__helper", fmt.Sprintf(`{"task":%q}`, "pay "+system))
		case req.Prompt() == "delegate":
			reply.Say(results...)
		case len(results) < 2, len(results) == 2 && system == "Thrice.":
			reply.Call("pay", `{"amount":70}`)
		case len(results) == 2 && system == "More.":
			reply.Call("pay", `{"amount":5}`)
		default:
			reply.Say(strings.Join(results, "|"))
		}
	})
	const config = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default: {model: main/m, permissions: {tools: {allow: [pay]}, subagents: {allow: [helper]}}}
  helper: {model: main/m, permissions: {tools: {allow: [pay]}}}
`
	r.start(2, config, tools.Func("pay", "", func(context.Context, tools.Call, map[string]int) (string, error) {
		return fmt.Sprint("paid ", paid.Add(1)), nil
	}))
	original := r.run(keel.Prompt{Text: "pay"})[0].Run

	fork := r.fork(original, keel.Fork{At: 1, Recorded: true})
	assert.Equal(t, "paid 1|paid 2", fork.Ended().Output)
	assert.Equal(t, original+" id0", keeltest.All[events.ToolResult](fork)[0].Recorded)
	assert.Empty(t, keeltest.All[events.ToolCall](fork))
	assert.Equal(t, "paid 1|paid 2", r.fork(original, keel.Fork{At: 2, Recorded: true}).Ended().Output, "the kept call has had the first result")
	assert.Equal(t, "paid 1|paid 2", r.fork(fork[0].Run, keel.Fork{At: 1, Recorded: true}).Ended().Output)
	assert.Equal(t, "paid 1|paid 2|paid 2", r.fork(original, keel.Fork{At: 1, Recorded: true, Live: true, System: new("Thrice.")}).Ended().Output)
	assert.EqualValues(t, 2, paid.Load())

	ref, err := r.client.Fork(r.ctx, original, keel.Fork{At: 1, Recorded: true, System: new("More.")})
	require.NoError(t, err)
	keeltest.Await[events.ApprovalRequested](t, r.follow(ref.Run))
	assert.EqualValues(t, 2, paid.Load(), "a new call waits, as in any fork")
	require.NoError(t, r.client.Approve(r.ctx, ref.Run, keel.Verdict{}))
	assert.Equal(t, "paid 1|paid 2|paid 3", r.collect(ref.Run).Ended().Output)

	parent := r.run(keel.Prompt{Text: "delegate"})[0].Run
	asked := len(r.model.Requests())
	assert.Equal(t, "paid 4|paid 5", r.fork(parent, keel.Fork{At: 1, Recorded: true}).Ended().Output)
	assert.Len(t, r.model.Requests(), asked+2, "the same task is not handed out again")
	assert.Equal(t, "paid 4|paid 5", r.fork(parent, keel.Fork{At: 1, Recorded: true, System: new("Other.")}).Ended().Output)
	assert.EqualValues(t, 5, paid.Load(), "a sub-agent with another task has the results of the original's")
}
