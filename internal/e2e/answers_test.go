//go:build unix

package e2e

import (
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const askingConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: [ask_user, scan]}}
tools:
  scan: {subject: jobs.scan, async: true}
`

func TestChatAsksQuestions(t *testing.T) {
	const answerPrompt = "declines): "
	r := newRig(t, chatConfig, callsFromPrompt)
	chat := r.onTerminal("runtime", "--chat")
	chat.say(`ask_user {"question":"Which\u001b[2J one?","options":["red","blue"]} && ` + delegates(`ask_user {"question":"Sure?"}`))
	shown := chat.expect(answerPrompt)
	assert.Contains(t, shown, "Which⟨U+001B⟩[2J one?")
	assert.Contains(t, shown, "2. blue")
	chat.press("\r")
	assert.Contains(t, chat.expect(answerPrompt), "it is empty")
	chat.press("2\r")
	assert.Contains(t, chat.expect(answerPrompt), "the sub-agent helper asks")
	chat.press("/skip no idea\r")
	chat.expect("Results: blue | Results: The user did not answer: declined: no idea")
}

func TestARunWithNoTerminalIsNotLeftWaitingForAnAnswer(t *testing.T) {
	r := newRig(t, askingConfig, callsFromPrompt)
	answer, _ := r.do(0, "runtime", "--prompt", `ask_user {"question":"Sure?"}`)
	assert.Contains(t, answer, "nobody can answer")
}

func TestAQuestionAndAJobSurviveAKill(t *testing.T) {
	r := newRig(t, askingConfig, callsFromPrompt)
	p := r.serve()
	subjects := make(chan string, 2)
	_, err := r.nc.Subscribe("jobs.scan", func(msg *nats.Msg) { subjects <- msg.Header.Get("Keel-Result-Subject") }) // It never acknowledges.
	require.NoError(t, err)
	require.NoError(t, r.nc.Flush())
	asker := r.spawn("kctl", "ask", `ask_user {"question":"Which one?"} && scan {}`)
	r.await(&asker.stderr, "kctl answer ")
	subject := keeltest.Receive(t, "the job", subjects)
	p.kill()

	r.serve()
	var open []keel.Unanswered
	keeltest.Eventually(t, "both calls to wait", func() bool {
		open, _ = keeltest.Items(r.client.Unanswered(r.ctx, keel.ApprovalFilter{}))
		return len(open) == 2
	})
	run := open[0].Run
	listed, _ := r.do(0, "kctl", "unanswered", "--kind", "question")
	assert.Contains(t, listed, "Which one?")
	assert.NotContains(t, listed, "scan")
	_, refusal := r.do(1, "kctl", "answer", run, "that one")
	assert.Contains(t, refusal, "name the run and the call")
	_, err = r.nc.Request(subject, []byte("clean"), keeltest.Patience)
	require.NoError(t, err)
	keeltest.Await[events.ToolResult](t, r.follow(run))
	r.do(0, "kctl", "answer", run, "that one")
	assert.Equal(t, "Results: that one | clean", r.collect(run).Ended().Output)
	assert.Empty(t, subjects, "the job was started once")
	r.do(1, "kctl", "answer", run, open[0].CallID, "again")
	r.do(0, "kctl", "replay", "--verify", run)
}
