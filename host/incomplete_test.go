package host_test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
)

func TestAnIncompleteAnswerIsRetriedThenFallsBackThenFails(t *testing.T) {
	const config = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default: {model: FIRST, fallback: [main/spare]}
  alone: {model: FIRST}
`
	inGo := providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
		response := events.LLMResponse{Text: " \n", Usage: events.Usage{Input: 100, Output: 10}}
		if req.Model == "aborted" {
			response.Text, response.Finish = "half an", "aborted"
		}
		return response, nil
	})
	for _, first := range []string{"main/stop", "main/aborted", "go/stop", "go/aborted"} {
		t.Run(first, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				if req.Model == "spare" {
					reply.Say("ok")
				} else {
					reply.Finish(req.Model)
				}
			})
			r.startWith(strings.ReplaceAll(config, "FIRST", first), host.Options{Providers: []providers.Service{{Name: "go", Provider: inGo}}})
			run := r.prompt(keel.Prompt{Text: "go"})
			failed := r.ask("alone", "go")
			assert.Equal(t, events.StatusError, failed.Status)
			assert.Contains(t, failed.Error.Message, "tried 4 times")

			log := r.collect(run)
			var models []string
			for _, retry := range keeltest.All[events.LLMRetry](log) {
				models = append(models, retry.Model)
			}
			assert.Equal(t, []string{first, first, first, "main/spare"}, models)
			assert.Equal(t, "ok", log.Ended().Output)
			if first != "main/aborted" { // That stream is left before its counts come, so they are estimated.
				assert.Equal(t, 400, failed.Usage.Input)
			}
			assert.Positive(t, failed.Usage.Input)
		})
	}
}

func TestAnAnswerThatIsCutOffIsKept(t *testing.T) {
	cancel := func(r *rig, run string) { require.NoError(r.t, r.client.Cancel(r.ctx, run, events.CancelRequested{})) }
	for name, c := range map[string]struct {
		prompt, whenBusy string
		cut              func(r *rig, run string)
		status           events.Status
	}{
		"by a cancel":       {"hang", "queue", cancel, events.StatusCancelled},
		"by a later prompt": {"hang", "interrupt", nil, events.StatusCancelled},
		"by a failure":      {"break", "queue", nil, events.StatusError},
		"at the limit":      {"length", "queue", nil, events.StatusError},
	} {
		t.Run(name, func(t *testing.T) {
			seen := make(chan struct{})
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				if req.Prompt() == "go on" {
					reply.Say("ok")
					return
				}
				reply.Text("Once upon")
				<-seen
				switch req.Prompt() {
				case "hang":
					<-reply.Done()
				case "length":
					reply.Finish("length")
				}
			})
			r.start(3, oneAgent+"    when_busy: "+c.whenBusy+"\n")
			run := r.prompt(keel.Prompt{Session: "s", Text: c.prompt})
			keeltest.Await[events.LLMChunk](t, r.follow(run))
			close(seen)
			if c.cut != nil {
				c.cut(r, run)
			}
			assert.Equal(t, "ok", r.say("s", "go on").Output)
			assert.Equal(t, []string{c.prompt, "Once upon\n[This answer was cut off here, before its end.]", "go on"}, texts(r.lastRequest().Messages))

			ended := r.collect(run).Ended()
			assert.Equal(t, c.status, ended.Status)
			assert.Equal(t, "Once upon", ended.Output)
			assert.Equal(t, c.prompt != "length", ended.Cut)
			assert.Positive(t, ended.Usage.Input)
			assert.Positive(t, ended.Usage.Output)
			session := r.session("s")
			assert.Equal(t, events.Message{Role: events.RoleAssistant, Text: "Once upon", Cut: true}, session.Messages[1])
			assert.True(t, session.Turns[0].Cut)
		})
	}
}

func TestACancelKeepsWhatAWorkerThatIsGoneHadStreamed(t *testing.T) {
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text("Once upon")
		<-reply.Done()
	})
	first := r.startWith(oneAgent, host.Options{})
	run := r.prompt(keel.Prompt{Session: "s", Text: "go"})
	keeltest.Await[events.LLMChunk](t, r.follow(run))
	require.NoError(t, first.Close())

	last, err := r.bus().Runs.LastEvent(r.ctx, run)
	require.NoError(t, err)
	cancel := last.Event
	cancel.Sequence.Number, cancel.Data = cancel.Sequence.Number+1, events.CancelRequested{}
	_, err = r.bus().Runs.Append(r.ctx, cancel, last.Seq)
	require.NoError(t, err)
	r.start(1, oneAgent)
	assert.Equal(t, "Once upon", keeltest.All[events.StepEnd](r.collect(run))[0].Partial)
}
