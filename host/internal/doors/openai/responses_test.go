package openai_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/packages/param"
	"github.com/openai/openai-go/v3/packages/ssestream"
	"github.com/openai/openai-go/v3/responses"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

const create = "POST /v1/responses"

var fromStart responses.ResponseGetParams

func ask(text string) responses.ResponseNewParams {
	return responses.ResponseNewParams{Model: "default", Input: responses.ResponseNewParamsInputUnion{OfString: sdk.String(text)}}
}

func after(previous string, p responses.ResponseNewParams) responses.ResponseNewParams {
	p.PreviousResponseID = sdk.String(previous)
	return p
}

func answering(items ...responses.ResponseInputItemUnionParam) responses.ResponseNewParams {
	return responses.ResponseNewParams{Input: responses.ResponseNewParamsInputUnion{OfInputItemList: items}}
}

func verdict(id string, approve bool) responses.ResponseInputItemUnionParam {
	return responses.ResponseInputItemParamOfMcpApprovalResponse(id, approve)
}

func result(id, output string) responses.ResponseInputItemUnionParam {
	return param.Override[responses.ResponseInputItemUnionParam](map[string]string{"type": "function_call_output", "call_id": id, "output": output})
}

func (r *rig) respond(p responses.ResponseNewParams, options ...option.RequestOption) *responses.Response {
	r.t.Helper()
	resp, err := r.sdk.Responses.New(r.ctx, p, options...)
	require.NoError(r.t, err)
	assert.NotContains(r.t, resp.RawJSON(), "HIDDEN")
	return resp
}

func (r *rig) get(id string) *responses.Response {
	r.t.Helper()
	resp, err := r.sdk.Responses.Get(r.ctx, id, fromStart)
	require.NoError(r.t, err)
	return resp
}

func typesOf(resp *responses.Response) (types []string) {
	for _, item := range resp.Output {
		types = append(types, item.Type)
	}
	return types
}

type eventStream = ssestream.Stream[responses.ResponseStreamEventUnion]

// streamed is what has been read of a response's events.
type streamed struct {
	types   []string
	numbers map[string]int64
	id      string
	text    string
	last    responses.ResponseStreamEventUnion
}

// readUntil reads up to an event of a type, or with "" to the end.
func (r *rig) readUntil(s *eventStream, last string) streamed {
	got := streamed{numbers: map[string]int64{}}
	for s.Next() {
		e := s.Current()
		assert.NotContains(r.t, e.RawJSON(), "HIDDEN")
		if got.types != nil {
			assert.Greater(r.t, e.SequenceNumber, got.last.SequenceNumber)
		}
		got.types, got.last, got.numbers[e.Type] = append(got.types, strings.TrimPrefix(e.Type, "response.")), e, e.SequenceNumber
		got.id = cmp.Or(got.id, e.Response.ID)
		if e.Type == textDelta {
			got.text += e.Delta
		}
		if e.Type == last {
			break
		}
	}
	return got
}

const textDelta = "response.output_text.delta"

func (r *rig) readEvents(s *eventStream) streamed {
	r.t.Helper()
	got := r.readUntil(s, "")
	require.NoError(r.t, s.Err())
	return got
}

func (r *rig) resume(id string, last int64) *eventStream {
	return r.sdk.Responses.GetStreaming(r.ctx, id, responses.ResponseGetParams{StartingAfter: sdk.Int(last)})
}

// bothResponses runs a test with whole responses, and with streamed ones.
func (r *rig) bothResponses(test func(respond func(responses.ResponseNewParams) *responses.Response)) {
	test(func(p responses.ResponseNewParams) *responses.Response { return r.respond(p) })
	test(func(p responses.ResponseNewParams) *responses.Response {
		return new(r.readEvents(r.sdk.Responses.NewStreaming(r.ctx, p)).last.Response)
	})
}

func TestResponsesAnswer(t *testing.T) {
	r := newRig(t)
	r.bothResponses(func(respond func(responses.ResponseNewParams) *responses.Response) {
		p := ask("two words")
		p.Instructions, p.Metadata = sdk.String("Be brief."), map[string]string{"plan": "pro"}
		first := respond(p)
		assert.Equal(t, "two words", first.OutputText())
		assert.EqualValues(t, "completed", first.Status)
		assert.EqualValues(t, 110, first.Usage.TotalTokens)
		assert.Contains(t, r.shown()[0], "Be brief.")
		assert.Equal(t, []string{"HIDDEN system prompt"}, r.lastRequest().System)
		assert.Equal(t, first.Output[0].RawJSON(), r.get(first.ID).Output[0].RawJSON())
		assert.Equal(t, "pro", r.get(first.ID).Metadata["plan"])

		second := respond(after(first.ID, ask("think")))
		assert.Equal(t, "Hmm.", second.Output[0].Summary[0].Text)
		assert.Equal(t, []string{"two words", "two words", "think"}, r.shown(), "instructions do not carry over")
		respond(after(first.ID, ask("other")))
		assert.Equal(t, []string{"two words", "two words", "other"}, r.shown())
		respond(after(second.ID, ask("back")))
		assert.Equal(t, []string{"two words", "two words", "think", "Thought.", "back"}, r.shown())

		assert.Equal(t, []string{"mcp_call", "message"}, typesOf(respond(ask("call lookup"))))
		assert.Equal(t, "max_output_tokens", respond(ask("long")).IncompleteDetails.Reason)
		p = ask("```json\n{\"a\": 1}\n```")
		p.Text.Format = responses.ResponseFormatTextConfigParamOfJSONSchema("n", map[string]any{"type": "object"})
		assert.JSONEq(t, `{"a": 1}`, respond(p).OutputText())
	})
	assert.Equal(t, strings.Fields(`created in_progress output_item.added reasoning_summary_part.added reasoning_summary_text.delta
		reasoning_summary_text.done reasoning_summary_part.done output_item.done output_item.added content_part.added output_text.delta
		output_text.done content_part.done output_item.done completed`), r.readEvents(r.sdk.Responses.NewStreaming(r.ctx, ask("think"))).types)

	r.do(200, create, `{"model": "default", "input": [{"role": "user", "content": "one"},
		{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "1"}]}, {"role": "user", "content": [
		{"type": "input_image", "image_url": "data:image/png;base64,`+png+`"}, {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,bm90ZXM="}]}]}`)
	assert.Equal(t, []string{"one", "1"}, r.shown()[:2])
	assert.Contains(t, r.shown()[2], "data:image/png;base64,")
	assert.Contains(t, r.shown()[2], "notes")

	id := r.do(200, "POST /v1/conversations", "{}").Get("id").Str
	for range 2 {
		p := ask("again")
		p.Conversation.OfString = sdk.String(id)
		assert.Equal(t, id, r.respond(p).Conversation.ID)
	}
	assert.Equal(t, []string{"again", "again"}, r.turns(id))
}

func TestAStoredResponseHasItsRequestsSettings(t *testing.T) {
	r := newRig(t)
	first, p := r.respond(ask("hi")), ask("{}")
	p.Instructions, p.Text.Format = sdk.String("Be brief."), responses.ResponseFormatTextConfigParamOfJSONSchema("n", map[string]any{"type": "object"})
	p.Tools = []responses.ToolUnionParam{responses.ToolParamOfFunction("weather", map[string]any{"type": "object"}, false)}
	id := r.respond(after(first.ID, p)).ID
	operator := r.as(r.Token)
	stored, err := operator.Responses.Get(r.ctx, id, fromStart)
	require.NoError(t, err)
	assert.Equal(t, []string{first.ID, "Be brief.", "weather", "json_schema"},
		[]string{stored.PreviousResponseID, stored.Instructions.OfString, stored.Tools[0].Name, stored.Text.Format.Type})
	assert.Equal(t, first.ID, r.get(id).PreviousResponseID)
	assert.NotContains(t, r.get(id).RawJSON(), "Be brief.", "a backend may have sent them for its user")
}

func TestGoingOnWithAnothersResponseCancelsOnlyTheirAbandonedRun(t *testing.T) {
	r := newRig(t)
	p := ask("call locate")
	p.Conversation.OfString = sdk.String("c")
	operator := r.as(r.Key(events.CallerOperator, "olga"))
	own, err := operator.Responses.New(r.ctx, p)
	require.NoError(t, err)
	answer, err := operator.Responses.New(r.ctx, after(r.respond(p).ID, ask("never mind")))
	require.NoError(t, err)
	assert.Equal(t, "never mind", answer.OutputText())
	answer, err = operator.Responses.New(r.ctx, answering(result(own.Output[0].CallID, "here")))
	require.NoError(t, err)
	assert.Equal(t, "Done.", answer.OutputText())
}

func TestResponsesRefusals(t *testing.T) {
	r := newRig(t)
	id := r.respond(ask("hi")).ID
	for body, says := range map[string]string{
		`{"model": "default"}`: "must end with",
		`{"model": "default", "input": "hi", "conversation": "c", "previous_response_id": "` + id + `"}`:          "not both",
		`{"model": "helper", "input": "hi", "previous_response_id": "` + id + `"}`:                                "one agent",
		`{"model": "default", "input": "hi", "tools": [{"type": "mcp", "server_url": "` + r.URL + `"}]}`:          "only function",
		`{"model": "default", "input": [{"type": "item_reference", "id": "x"}]}`:                                  "item_reference",
		`{"model": "default", "input": [{"type": "mcp_approval_response", "approval_request_id": "x"}]}`:          "needs approve",
		`{"model": "default", "input": [{"type": "function_call_output", "call_id": "` + id[5:] + `_x"}]}`:        "no call with that id",
		`{"model": "default", "conversation": {"id": "c"}, "input": [{"role": "assistant", "content": "hello"}]}`: "only what is new",
	} {
		assert.Contains(t, r.do(400, create, body).Get("error.message").Str, says)
	}
	r.do(400, "GET /v1/responses/"+id+"?stream=true&starting_after=x", "")
	r.do(404, "GET /v1/responses/resp_1", "")

	bob, viewer, approver := r.as(r.Key(events.CallerUser, "bob")), r.as(r.Key(events.CallerViewer, "vic")), r.as(r.Key(events.CallerApprover, "amy"))
	_, err := bob.Responses.Get(r.ctx, id, fromStart)
	r.refused(err, 404, "no response")
	_, err = bob.Responses.New(r.ctx, after(id, ask("hi")))
	r.refused(err, 404, "no response")
	_, err = bob.Responses.Cancel(r.ctx, id)
	r.refused(err, 404, "no response")
	_, err = viewer.Responses.Get(r.ctx, id, fromStart)
	require.NoError(t, err)
	_, err = viewer.Responses.Cancel(r.ctx, id)
	r.refused(err, 403, "viewer")
	_, err = approver.Responses.New(r.ctx, ask("hi"))
	r.refused(err, 403, "approver")

	_, err = r.sdk.Responses.New(r.ctx, ask("fail"))
	r.refused(err, 502, "the model gave no answer")
	failed := r.readEvents(r.sdk.Responses.NewStreaming(r.ctx, ask("fail"))).last
	assert.Equal(t, "response.failed", failed.Type)
	assert.Contains(t, r.get(failed.Response.ID).Error.Message, "the model gave no answer")
}

func TestResponsesPauseForToolsQuestionsAndApprovals(t *testing.T) {
	r := newRig(t)
	r.bothResponses(func(respond func(responses.ResponseNewParams) *responses.Response) {
		p, effects := ask("call weather ask_user close lookup"), r.Effects.Load()
		p.Tools = []responses.ToolUnionParam{responses.ToolParamOfFunction("weather", map[string]any{"type": "object"}, false)}
		first := respond(p)
		require.Equal(t, []string{"mcp_call", "function_call", "function_call", "mcp_approval_request"}, typesOf(first))
		assert.JSONEq(t, `{"question": "Which colour?", "options": ["red", "blue"]}`, first.Output[2].AsFunctionCall().Arguments)
		_, err := r.sdk.Responses.New(r.ctx, after(first.ID, ask("hello?")))
		r.refused(err, 400, "waits for an answer")

		second := respond(after(first.ID, answering(result(first.Output[1].CallID, "warm"), result(first.Output[2].CallID, "red"))))
		require.Equal(t, []string{"mcp_approval_request"}, typesOf(second))
		approval := after(second.ID, answering(verdict(second.Output[0].ID, true)))
		third := respond(approval)
		assert.Equal(t, []string{"mcp_call", "message"}, typesOf(third))
		assert.Subset(t, r.lastRequest().Results(), []string{"warm", "red"})
		assert.EqualValues(t, 220, first.Usage.TotalTokens+second.Usage.TotalTokens+third.Usage.TotalTokens)

		assert.Equal(t, third.ID, respond(approval).ID, "a repeat")
		assert.Equal(t, effects+2, r.Effects.Load())
		for _, earlier := range []*responses.Response{first, second, third} {
			assert.Equal(t, typesOf(earlier), typesOf(r.get(earlier.ID)), "a response stays as it was")
		}

		child := respond(ask("delegate call close"))
		require.Equal(t, []string{"mcp_approval_request"}, typesOf(child))
		assert.Equal(t, "Done.", respond(answering(verdict(child.Output[0].ID, false))).OutputText())
		assert.Equal(t, effects+2, r.Effects.Load())
	})

	paused := r.respond(ask("call locate"))
	both := after(paused.ID, answering(result(paused.Output[0].CallID, "here"), responses.ResponseInputItemParamOfMessage("thanks", "user")))
	assert.Equal(t, "thanks", r.respond(both).OutputText())
	assert.Equal(t, []string{"call locate", "locate()", "here", "Done.", "thanks"}, r.shown())
}

func TestAnyRunCanBeWatchedAndApprovedAsAResponse(t *testing.T) {
	r := newRig(t)
	ref, err := r.Client.For(events.Caller{Tenant: "acme", User: "ann"}).Prompt(r.ctx, "default", keel.Prompt{Text: "call refund"})
	require.NoError(t, err)
	request := r.readEvents(r.sdk.Responses.GetStreaming(r.ctx, ref.Run, fromStart)).last.Response.Output[0]
	_, err = r.sdk.Responses.New(r.ctx, answering(verdict(request.ID, true)))
	r.refused(err, 403, "waits for an approver")

	r.Restart()
	approver := r.as(r.Key(events.CallerApprover, "amy"))
	done, err := approver.Responses.New(r.ctx, answering(verdict(request.ID, true)))
	require.NoError(t, err)
	assert.Equal(t, "Done.", done.OutputText())
	assert.Equal(t, []string{"mcp_call", "message"}, typesOf(r.get(ref.Run)))
	assert.Equal(t, done.ID, r.respond(answering(verdict(request.ID, true))).ID, "the user's client goes on in the same way")
	assert.EqualValues(t, 1, r.Effects.Load())
}

func TestABackgroundResponseResumesAfterItsChunksHaveExpired(t *testing.T) {
	r := newRig(t)
	p := ask("hang")
	p.Background = sdk.Bool(true)
	cancelled := r.respond(p)
	assert.EqualValues(t, "queued", cancelled.Status)
	keeltest.Eventually(t, "the first word", func() bool { return r.get(cancelled.ID).OutputText() == "Wait" })
	assert.EqualValues(t, "in_progress", r.get(cancelled.ID).Status)
	for range 2 {
		resp, err := r.sdk.Responses.Cancel(r.ctx, cancelled.ID)
		require.NoError(t, err)
		assert.EqualValues(t, "cancelled", resp.Status)
	}

	s := r.sdk.Responses.NewStreaming(r.ctx, p)
	start := r.readUntil(s, textDelta)
	require.NoError(t, s.Close())
	r.Release()
	live := r.readEvents(r.resume(start.id, start.last.SequenceNumber))
	assert.Equal(t, " no more.", live.text)

	js, err := jetstream.New(r.Host.Conn())
	require.NoError(t, err)
	chunks, err := js.Stream(r.ctx, bus.ChunkStream)
	require.NoError(t, err)
	require.NoError(t, chunks.Purge(r.ctx))
	late := r.readEvents(r.resume(start.id, start.last.SequenceNumber))
	assert.Equal(t, " no more.", late.text)
	assert.Equal(t, live.numbers, late.numbers)

	// The npm SDK reads from the start, and drops what it has by the numbers.
	rest := ""
	for s := r.sdk.Responses.GetStreaming(r.ctx, start.id, fromStart); s.Next(); {
		if e := s.Current(); e.Type == textDelta && e.SequenceNumber > start.last.SequenceNumber {
			rest += e.Delta
		}
	}
	assert.Equal(t, " no more.", rest)
}

func TestAResponsesStreamEndsWithAnErrorWhenItsTextIsVoid(t *testing.T) {
	r := newRig(t)
	s := r.sdk.Responses.NewStreaming(r.ctx, ask("flake"))
	start := r.readUntil(s, textDelta)
	r.Release()
	assert.Empty(t, r.readUntil(s, "").types)
	assert.ErrorContains(t, s.Err(), "answer_restarted")

	resumed := r.resume(start.id, start.last.SequenceNumber)
	assert.Empty(t, r.readUntil(resumed, "").types)
	assert.ErrorContains(t, resumed.Err(), "answer_restarted")
	assert.Equal(t, "Right.", r.readEvents(r.sdk.Responses.GetStreaming(r.ctx, start.id, fromStart)).text)
	assert.Equal(t, "Right.", r.get(start.id).OutputText())
}

func TestAPromptThatSteersARunGetsItsPausesAndItsAnswer(t *testing.T) {
	r := newRig(t, doortest.Options{Config: "  steered: {model: main/m, when_busy: steer, permissions: {tools: {allow: [locate]}}}\n"})
	in := func(text string) responses.ResponseNewParams {
		p := ask(text)
		p.Model, p.Conversation.OfString, p.Background = "steered", sdk.String("c"), sdk.Bool(true)
		return p
	}
	r.readUntil(r.sdk.Responses.NewStreaming(r.ctx, in("hang")), textDelta)
	id := r.respond(in("call locate")).ID
	r.Release()
	paused := r.readEvents(r.sdk.Responses.GetStreaming(r.ctx, id, fromStart)).last.Response
	require.Equal(t, []string{"function_call"}, typesOf(&paused))
	assert.Equal(t, []string{"function_call"}, typesOf(r.get(id)))
	assert.Equal(t, "Done.", r.respond(after(id, answering(result(paused.Output[0].CallID, "here")))).OutputText())
	r.respond(after(id, responses.ResponseNewParams{Input: ask("next").Input}))
	assert.Equal(t, []string{"hang", "Wait no more.", "call locate", "locate()", "here", "Done.", "next"}, r.shown())
}
