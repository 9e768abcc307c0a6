//go:build unix

package e2e

import (
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const refunds = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: ["*"]}, subagents: {allow: [clerk]}}
    approve: [{tool: refund, when: args.amount > 50}]
    auto_approve: [exec*]
    budget: {tokens: 1000}
  clerk:
    model: main/m
    permissions: {tools: {allow: [refund]}}
    approve: [refund]
tools:
  refund: {subject: shop.refund, parameters: {type: object, properties: {amount: {type: number}}}}
`

// callsFromLines is a model that makes the calls in its prompt, a line each, then repeats their results.
func callsFromLines(req keeltest.Request, reply *keeltest.Reply) {
	if results := req.Results(); results != nil {
		reply.Say(strings.Join(results, "|"))
		return
	}
	var calls []string
	for line := range strings.Lines(req.Prompt()) {
		name, arguments, _ := strings.Cut(line, " ")
		calls = append(calls, name, arguments)
	}
	reply.Call(calls...)
}

func (r *rig) awaitApprovals(n int) (open []keel.Approval) {
	keeltest.Eventually(r.t, "approvals", func() bool {
		open, _ = keeltest.Items(r.client.Approvals(r.ctx, keel.ApprovalFilter{}))
		return len(open) == n
	})
	return open
}

func (r *rig) serveRefunds() chan string {
	paid := make(chan string, 10)
	r.service("shop.refund", func(msg *nats.Msg) string { paid <- string(msg.Data); return "refunded" })
	return paid
}

func TestTwoOpenApprovalsSurviveAKill(t *testing.T) {
	r := newRig(t, refunds, callsFromLines)
	p := r.serve()
	paid := r.serveRefunds()
	run := r.prompt("refund {\"amount\":60}\nrefund {\"amount\":70}")
	before := r.awaitApprovals(2)
	p.kill()
	r.serve()

	open := r.awaitApprovals(2)
	assert.Equal(t, before, open)
	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{CallID: open[1].CallID}))
	require.NoError(t, r.client.Deny(r.ctx, run, keel.Verdict{CallID: open[0].CallID}))
	assert.Equal(t, "The call was not approved, and did not run.|refunded", r.collect(run).Ended().Output)
	assert.JSONEq(t, `{"amount":70}`, <-paid)
	assert.Empty(t, paid)
	assert.Len(t, r.model.Requests(), 2)
}

func TestAParentSurvivesAKillWhileItsChildWaits(t *testing.T) {
	r := newRig(t, refunds, callsFromLines)
	p := r.serve()
	paid := r.serveRefunds()
	run := r.prompt(`agent__clerk {"task":"refund {\"amount\":5}"}`)
	r.awaitApprovals(1)
	p.kill()
	r.serve()

	waiting := r.awaitApprovals(1)[0]
	assert.Equal(t, run, waiting.ParentRun)
	require.NoError(t, r.client.Approve(r.ctx, waiting.Run, keel.Verdict{}))
	ended := r.collect(run).Ended()
	assert.Equal(t, []any{"refunded", 400, 1}, []any{ended.Output, ended.Usage.Input, len(paid)})
	assert.Len(t, r.model.Requests(), 4)
}

func TestASleepAndABudgetSurviveAKill(t *testing.T) {
	r := newRig(t, refunds, func(req keeltest.Request, reply *keeltest.Reply) {
		reply.Call("sleep", map[bool]string{true: `{"ms":1500}`, false: `{"ms":0}`}[len(req.Results()) == 5])
	})
	p := r.serve()
	run := r.prompt("go")
	for e, err := range r.follow(run) {
		require.NoError(t, err)
		if e.Step == 6 && e.Type() == events.TypeToolCall {
			break
		}
	}
	assert.Equal(t, events.StatusOverBudget, r.restart(p, run).Ended().Status)
	assert.Len(t, r.model.Requests(), 10)
}

func TestAKillEndsBackgroundTasksAndCommandsSeeNoKey(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux can follow a daemon")
	}
	r := newRig(t, refunds, callsFromLines)
	r.moveToDisk() // The sandbox has rules of its own for /dev.
	r.write(".env", "SOME_API_KEY=sk-from-the-file")
	cmd := r.command("runtime")
	cmd.Env = append(cmd.Env, "OTHER_API_KEY=sk-from-the-process")
	p := r.startCommand(cmd)
	r.await(&p.stdout, "Keel is ready")
	inSession := func(call string) string {
		answer, _ := r.do(0, "kctl", "ask", "--session", "s", call)
		return answer
	}
	assert.Regexp(t, "PATH=", inSession(`exec {"command":"env"}`))
	assert.NotContains(t, inSession(`exec {"command":"env"}`), "sk-from")

	started := inSession(`exec_async {"command":"setsid sh -c 'echo $$ > daemon.pid; exec sleep 600' & sleep 600"}`)
	var daemon int
	keeltest.Eventually(t, "the daemon", func() bool {
		pid, _ := os.ReadFile(filepath.Join(r.dir, "daemon.pid"))
		daemon, _ = strconv.Atoi(strings.TrimSpace(string(pid)))
		return daemon > 0
	})
	require.NoError(t, syscall.Kill(daemon, 0), started)
	p.kill()
	keeltest.Eventually(t, "the daemon to end", func() bool { return syscall.Kill(daemon, 0) != nil })
}

func TestAnAnswerThatWasRefusedStaysRefusedWhenAFrozenWorkerHearsIt(t *testing.T) {
	r := newRig(t, refunds, callsFromLines)
	frozen := r.worker()
	r.worker()
	run := r.prompt("refund {\"amount\":60}\nrefund {\"amount\":70}")
	open := r.awaitApprovals(2)
	replies, err := r.nc.SubscribeSync(nats.NewInbox())
	require.NoError(t, err)
	refused := func() {
		reply, err := replies.NextMsg(keeltest.Patience)
		require.NoError(t, err)
		assert.Contains(t, string(reply.Data), `"ok":false`)
	}

	frozen.signal(syscall.SIGSTOP)
	require.NoError(t, r.nc.PublishRequest("keel.control.default."+run+".approve", replies.Subject, nil))
	refused()
	require.NoError(t, r.client.Deny(r.ctx, run, keel.Verdict{CallID: open[0].CallID}))
	frozen.signal(syscall.SIGCONT)
	refused()
	assert.Equal(t, open[1:], r.awaitApprovals(1))
}

func TestAForksWarningIsShownAndOutlivesAKill(t *testing.T) {
	r := newRig(t, strings.Replace(payConfig, "    approve: [pay]\n", "", 1), callsFromPrompt)
	runtime := r.serve()
	var paid atomic.Int32
	r.service("shop.pay", func(*nats.Msg) string { paid.Add(1); return "paid" })
	original := r.prompt(`pay {"n":1} && pay {"n":2}`)
	r.collect(original)
	warning := "needs approval because this is a fork, and the original already made this call (" + original

	asking := r.spawn("kctl", "fork", original, "--at", "1", "--id", "once")
	r.await(&asking.stderr, warning+" id1")
	asking.kill()
	runtime.kill()
	r.serve()

	fork, _ := r.do(0, "kctl", "fork", original, "--at", "1", "--id", "once", "--detach")
	fork = strings.TrimSpace(fork)
	for _, args := range [][]string{{"approvals"}, {"approvals", "--full"}, {"replay", fork}} {
		shown, _ := r.do(0, "kctl", args...)
		assert.Equal(t, 2, strings.Count(shown, warning), shown)
	}
	require.NoError(t, r.client.Approve(r.ctx, fork, keel.Verdict{CallID: "id0"}))
	require.NoError(t, r.client.Deny(r.ctx, fork, keel.Verdict{CallID: "id1"}))
	assert.Len(t, keeltest.All[events.ApprovalRequested](r.collect(fork)), 2)
	assert.EqualValues(t, 3, paid.Load())

	r.do(0, "kctl", "fork", original, "--at", "1", "--live")
	assert.EqualValues(t, 5, paid.Load())
}

func TestAlwaysDoesNotAnswerAWarning(t *testing.T) {
	r := newRig(t, strings.Replace(payConfig, "    approve: [pay]\n", "", 1), callsFromPrompt)
	r.serve()
	r.service("shop.pay", func(*nats.Msg) string { return "paid" })
	original := r.prompt(`pay {"n":1} && pay {"n":2}`)
	r.collect(original)

	fork := r.onTerminal("kctl", "fork", original, "--at", "1")
	for _, answer := range []string{"always", "n not again"} {
		assert.Contains(t, fork.expect("[n]o [reason]: "), "├ It needs approval because this is a fork")
		fork.press(answer + "\r")
	}
	fork.expect("Results: paid | The call was not approved, and did not run. The reason: not again")
	fork.exitsCleanly()
}

func TestChatAsksOnceAboutEachWriteToASkill(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	chat := r.onTerminal("runtime", "--chat")
	// The first has the agent's own rule to answer too, and the second comes after "always".
	for _, skill := range []string{"skills/first/SKILL.md", "skills/second/SKILL.md"} {
		chat.say(writes(skill))
		assert.Regexp(t, "├ It needs approval because .*"+skill, chat.expect("[n]o [reason]: "))
		assert.Empty(t, r.contentOf(skill))
		chat.press("always\r")
		assert.NotContains(t, chat.expect("completed in"), "Allow")
		assert.Equal(t, "text\n", r.contentOf(skill))
	}
	chat.say(writes("notes.txt"))
	assert.Contains(t, chat.expect("completed in"), "always allowed")
}

func TestAlwaysForALocalImageApprovesNoURL(t *testing.T) {
	r := newRig(t, `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
models:
  eyes: {provider: main, vision: true}
agents:
  default: {model: eyes, permissions: {tools: {allow: ["*"]}}, approve: [view_image]}
`, callsFromPrompt)
	chat := r.onTerminal("runtime", "--chat")
	chat.say(`view_image {"path":"a.png"}`)
	chat.answer("always")
	chat.expect("completed in")
	chat.say(`view_image {"path":"b.png"}`)
	assert.Contains(t, chat.expect("completed in"), "always allowed")
	chat.say(`view_image {"url":"no-url"}`)
	assert.NotContains(t, chat.answer("n"), "always allowed")
	assert.Contains(t, chat.expect("completed in"), "was not approved")
}
