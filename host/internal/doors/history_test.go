package doors_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestMain(m *testing.M) { os.Exit(keeltest.Main(m)) }

// chat is a session whose prompts carry a history.
type chat struct {
	*doortest.Rig
	t       *testing.T
	ctx     context.Context
	session string
}

// resend sends the last of the user's messages, with the others as its history. In that, each answer is "~".
// It returns what the model was shown, in which an answer from the session repeats its prompt.
func (c chat) resend(texts ...string) string {
	c.t.Helper()
	p := keel.Prompt{Text: texts[len(texts)-1]}
	p.History = []events.Message{}
	for _, text := range texts[:len(texts)-1] {
		p.History = append(p.History, events.Message{Role: events.RoleUser, Text: text}, events.Message{Role: events.RoleAssistant, Text: "~"})
	}
	c.send(p)
	return c.shown()
}

func (c chat) send(p keel.Prompt) events.Answer {
	c.t.Helper()
	p.Session = c.session
	answer, err := c.Client.Ask(c.ctx, "default", p)
	require.NoError(c.t, err)
	recording, err := c.Client.Record(c.ctx, answer.Run)
	require.NoError(c.t, err)
	require.NoError(c.t, recording.Verify())
	return answer
}

func (c chat) shown() string {
	var texts []string
	all := c.Model.Requests()
	for _, m := range all[len(all)-1].Messages {
		texts = append(texts, m.Text)
	}
	return strings.Join(texts, " ")
}

func TestASessionIsReconciledWithAResentHistory(t *testing.T) {
	t.Parallel()
	c := chat{doortest.New(t), t, keeltest.Context(t), "s"}
	assert.Equal(t, "a ~ b", c.resend("a", "b"), "begun elsewhere")
	assert.Equal(t, "a ~ b b c", c.resend("a", "b", "c"))
	assert.Equal(t, "a ~ b b c c d", c.resend("c", "d"), "the oldest are left out")
	assert.Equal(t, "a ~ b b x", c.resend("a", "b", "x"), "an edit")
	assert.Equal(t, "a ~ b b c c d d e", c.resend("a", "b", "c", "d", "e"), "back on the other branch")
	c.Restart()
	assert.Equal(t, "a ~ b b c c d d e e f", c.resend("a", "b", "c", "d", "e", "f"))

	var file bytes.Buffer
	require.NoError(t, c.Client.ExportSession(c.ctx, &file, "default", "s"))
	_, err := c.Client.ImportSession(c.ctx, &file, "default", "copy")
	require.NoError(t, err)
	assert.Equal(t, "z", c.resend("z"), "from the start")
	c.session = "copy"
	assert.Equal(t, "a ~ b b c c d d e e g", c.resend("a", "b", "c", "d", "e", "g"))

	c.session = "failed"
	c.resend("a", "fail")
	c.send(keel.Prompt{Text: "b"})
	assert.Equal(t, "b", c.shown(), "what no model took spoils no later request")
}

func TestAHistoryChoosesAmongTheAnswersToOneMessage(t *testing.T) {
	t.Parallel()
	var answers atomic.Int32
	counts := func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say(fmt.Sprint(answers.Add(1))) }
	c := chat{doortest.New(t, doortest.Options{Model: counts}), t, keeltest.Context(t), "s"}
	// say sends the last text, with the others as the user's and the assistant's in turn.
	say := func(texts ...string) string {
		p := keel.Prompt{Text: texts[len(texts)-1]}
		p.History = []events.Message{}
		for i, text := range texts[:len(texts)-1] {
			p.History = append(p.History, events.Message{Role: []events.Role{events.RoleUser, events.RoleAssistant}[i%2], Text: text})
		}
		c.send(p)
		return c.shown()
	}
	for range 3 {
		assert.Equal(t, "a", say("a"))
	}
	assert.Equal(t, "a 1 b", say("a", "Let me see. 1", "b"), "the first of three answers")
	assert.Equal(t, "a 1 c", say("a", "forged", "c"), "an answer that it never gave")
	assert.Equal(t, "a 2 a", say("a", "2", "a"))
	assert.Equal(t, "a 2 a", say("a", "2", "a"), "a regenerate of a message that repeats the first")
	assert.Equal(t, "a 1 b 4 d", say("a", "1", "b", "4", "d"))
}

func TestAnEditDoesNotSteerTheRunThatItReplaces(t *testing.T) {
	t.Parallel()
	r, ctx := doortest.New(t, doortest.Options{Config: "  steered: {model: main/m, when_busy: steer}\n"}), keeltest.Context(t)
	send := func(text string, history ...events.Message) string {
		p := keel.Prompt{Text: text, Session: "s"}
		p.History = append([]events.Message{}, history...)
		ref, err := r.Client.Prompt(ctx, "steered", p)
		require.NoError(t, err)
		return ref.Run
	}
	first := send("hang")
	keeltest.Await[events.LLMChunk](t, r.Client.Follow(ctx, first))
	next, edit := send("next", events.Message{Role: events.RoleUser, Text: "hang"}), send("edit")
	r.Release()
	assert.Equal(t, "edit", r.Finish(edit).Ended().Output)
	assert.Equal(t, "edit", chat{Rig: r}.shown())
	assert.Equal(t, next, keeltest.All[events.RunSteered](r.Finish(first))[0].Run)
}

func TestAPromptFollowsOnlyARunOfItsSession(t *testing.T) {
	t.Parallel()
	c := chat{doortest.New(t), t, keeltest.Context(t), "s"}
	p := keel.Prompt{Text: "c"}
	p.Follows = c.send(keel.Prompt{Text: "a"}).Run
	c.send(keel.Prompt{Text: "b"})
	c.send(p)
	assert.Equal(t, "a a c", c.shown())

	c.session = "other"
	assert.ErrorContains(t, c.send(p).Error, "to follow")
	p.Follows = "*.>"
	assert.ErrorContains(t, c.send(p).Error, "to follow")
	p.Follows, p.History = "", []events.Message{{Role: events.RoleTool, CallID: "x"}}
	assert.ErrorContains(t, c.send(p).Error, "not the result of the call before it")
}

func TestAHistoryDoesNotGetPastHooks(t *testing.T) {
	t.Parallel()
	check := agents.Hook{Before: func(_ context.Context, _ events.Ref, p *events.Prompt) error {
		p.Text = strings.ReplaceAll(p.Text, "4111", "****")
		if p.Text == "bad" {
			return errors.New("no")
		}
		return nil
	}}
	c := chat{doortest.New(t, doortest.Options{Host: host.Options{Hooks: []agents.Hook{check}}}), t, keeltest.Context(t), "s"}
	const start = "**** ~ [A check refused this message.] ~ x****"
	assert.Equal(t, start, c.resend("4111", "bad", "x4111"))
	assert.Equal(t, start+" x**** b", c.resend("4111", "bad", "x4111", "b"), "the changed messages are still recognized")

	p := keel.Prompt{Text: "c"}
	p.Instructions = "Use 4111."
	c.send(p)
	assert.Contains(t, c.shown(), "Use ****.")
}

func TestAForkAndARetryKeepTheHistoryThatTheirPromptCarried(t *testing.T) {
	t.Parallel()
	c := chat{doortest.New(t), t, keeltest.Context(t), "s"}
	p := keel.Prompt{Text: "hang", Session: c.session}
	p.History = []events.Message{{Role: events.RoleUser, Text: "a"}, {Role: events.RoleAssistant, Text: "~"}}
	ref, err := c.Client.Prompt(c.ctx, "default", p)
	require.NoError(t, err)
	keeltest.Await[events.LLMChunk](t, c.Client.Follow(c.ctx, ref.Run))
	require.NoError(t, c.Client.Cancel(c.ctx, ref.Run, events.CancelRequested{}))
	c.Finish(ref.Run)
	c.Release()

	fork, err := c.Client.Fork(c.ctx, ref.Run, keel.Fork{At: 1})
	require.NoError(t, err)
	c.Finish(fork.Run)
	assert.Equal(t, "a ~ hang", c.shown())
	retry, err := c.Client.Retry(c.ctx, ref.Run)
	require.NoError(t, err)
	c.Finish(retry.Run)
	assert.Equal(t, "a ~ hang Wait no more. b", c.resend("a", "hang", "b"))
}

func TestHistoryPairsCallsWithResults(t *testing.T) {
	call := func(id string) events.ToolCall { return events.NewToolCall(id, "f", "{}") }
	history := doors.History([]events.Message{
		{Role: events.RoleTool, CallID: "stray"},
		{Role: events.RoleAssistant, ToolCalls: []events.ToolCall{call("a"), call("b")}},
		{Role: events.RoleAssistant},
		{Role: events.RoleTool, CallID: "b", Text: "B"},
	})
	require.NoError(t, events.CheckMessages(history))
	require.Len(t, history, 3)
	assert.True(t, history[1].Failed)
	assert.Equal(t, "B", history[2].Text)
	assert.NotNil(t, doors.History(nil))

	// Some providers give the calls of every answer the same ids.
	again := events.Message{Role: events.RoleAssistant, ToolCalls: []events.ToolCall{call("a")}}
	history = doors.History([]events.Message{again, again, {Role: events.RoleTool, CallID: "a", Text: "A"}})
	assert.Equal(t, []bool{true, false}, []bool{history[1].Failed, history[3].Failed})
}

func TestAttachmentReadsOnlyDataURLs(t *testing.T) {
	for url, mediaType := range map[string]string{"data:text/csv;base64,YSxi": "text/csv", "DATA:Text/CSV;charset=utf-8,a%2Cb": "text/csv", "data:;base64,YSxi": "text/plain; charset=utf-8"} {
		file, err := doors.Attachment("f", url)
		require.NoError(t, err, url)
		assert.Equal(t, events.Attachment{Name: "f", MediaType: mediaType, Data: []byte("a,b")}, file)
	}
	for _, url := range []string{"", "https://files.example/a,b", "data:;base64,", "data:;base64,!"} {
		_, err := doors.Attachment("", url)
		assert.Error(t, err, url)
	}
}
