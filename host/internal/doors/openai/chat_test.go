package openai_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/packages/ssestream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

const completions = "POST /v1/chat/completions"

// talk makes a request whose messages are the user's and the assistant's in turn.
func talk(texts ...string) sdk.ChatCompletionNewParams {
	p := sdk.ChatCompletionNewParams{Model: "default"}
	for i, text := range texts {
		if i%2 == 0 {
			p.Messages = append(p.Messages, sdk.UserMessage(text))
		} else {
			p.Messages = append(p.Messages, sdk.AssistantMessage(text))
		}
	}
	return p
}

func inSession(name string) option.RequestOption { return option.WithHeader("Keel-Session", name) }

var weather = []sdk.ChatCompletionToolUnionParam{sdk.ChatCompletionFunctionTool(sdk.FunctionDefinitionParam{Name: "weather"})}

func (r *rig) chat(p sdk.ChatCompletionNewParams, options ...option.RequestOption) *sdk.ChatCompletion {
	r.t.Helper()
	completion, err := r.sdk.Chat.Completions.New(r.ctx, p, options...)
	require.NoError(r.t, err)
	assert.NotContains(r.t, completion.RawJSON(), "HIDDEN")
	return completion
}

// chatStream is a stream, and what has been read of it.
type chatStream struct {
	*ssestream.Stream[sdk.ChatCompletionChunk]
	t         *testing.T
	run       string
	sofar     sdk.ChatCompletionAccumulator
	reasoning string
}

func (r *rig) openChat(ctx context.Context, p sdk.ChatCompletionNewParams, options ...option.RequestOption) *chatStream {
	r.t.Helper()
	var resp *http.Response
	p.StreamOptions.IncludeUsage = sdk.Bool(true)
	stream := r.sdk.Chat.Completions.NewStreaming(ctx, p, append(options, option.WithResponseInto(&resp))...)
	require.NoError(r.t, stream.Err())
	return &chatStream{Stream: stream, t: r.t, run: resp.Header.Get("Keel-Run")}
}

// until reads up to a chunk that has some text, or with "" to the end.
func (s *chatStream) until(text string) *chatStream {
	for s.Next() {
		chunk := s.Current()
		require.True(s.t, s.sofar.AddChunk(chunk))
		assert.NotContains(s.t, chunk.RawJSON(), "HIDDEN")
		s.reasoning += gjson.Get(chunk.RawJSON(), "choices.0.delta.reasoning_content").Str
		if text != "" && strings.Contains(chunk.RawJSON(), text) {
			return s
		}
	}
	require.Empty(s.t, text, "the stream ended first: %v", s.Err())
	return s
}

// bothWays runs a test with whole completions, and with streamed ones.
func (r *rig) bothWays(test func(chat func(sdk.ChatCompletionNewParams, ...option.RequestOption) *sdk.ChatCompletion, way string)) {
	test(r.chat, "whole")
	test(func(p sdk.ChatCompletionNewParams, options ...option.RequestOption) *sdk.ChatCompletion {
		s := r.openChat(r.ctx, p, options...).until("")
		require.NoError(r.t, s.Err())
		return &s.sofar.ChatCompletion
	}, "streamed")
}

func said(c *sdk.ChatCompletion) string { return c.Choices[0].Message.Content }

func TestModelsAreTheCallersAgents(t *testing.T) {
	r := newRig(t)
	key, err := r.Client.AddKey(r.ctx, keel.Key{Name: "bob", Role: events.CallerUser, Agents: []string{"help*"}})
	require.NoError(t, err)
	bob := r.as(key)
	list, err := bob.Models.List(r.ctx)
	require.NoError(t, err)
	require.Len(t, list.Data, 1)
	assert.Equal(t, "helper", list.Data[0].ID)
	_, err = bob.Models.Get(r.ctx, "helper")
	require.NoError(t, err)
	_, err = bob.Models.Get(r.ctx, "helpless")
	r.refused(err, 404, "no agent")
	_, err = bob.Chat.Completions.New(r.ctx, talk("hi"))
	r.refused(err, 403, "not for the agent")
}

func TestChatAnswers(t *testing.T) {
	r := newRig(t)
	r.bothWays(func(chat func(sdk.ChatCompletionNewParams, ...option.RequestOption) *sdk.ChatCompletion, way string) {
		p := talk("one", "1", "two words")
		p.Messages = append([]sdk.ChatCompletionMessageParamUnion{sdk.SystemMessage("Be brief.")}, p.Messages...)
		answer := chat(p)
		assert.Equal(t, "two words", said(answer), way)
		assert.Equal(t, "stop", answer.Choices[0].FinishReason, way)
		assert.EqualValues(t, 110, answer.Usage.TotalTokens, way)
		assert.Equal(t, []string{"My instructions for this conversation:\nBe brief.", "Understood.", "one", "1", "two words"}, r.shown(), way)
		assert.Equal(t, []string{"HIDDEN system prompt"}, r.lastRequest().System, way)

		answer = chat(talk("call lookup"))
		assert.Equal(t, "Done.", said(answer), way)
		assert.Empty(t, answer.Choices[0].Message.ToolCalls, "a client would run them")
		assert.EqualValues(t, 220, answer.Usage.TotalTokens, way)

		assert.Equal(t, "length", chat(talk("long")).Choices[0].FinishReason, way)

		p = talk("```json\n{\"a\": 1}\n```")
		p.ResponseFormat.OfJSONSchema = &sdk.ResponseFormatJSONSchemaParam{JSONSchema: sdk.ResponseFormatJSONSchemaJSONSchemaParam{Name: "n", Schema: map[string]string{"type": "object"}}}
		assert.JSONEq(t, `{"a": 1}`, said(chat(p)), way)
	})
	const trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
	assert.Equal(t, trace, r.Finish(r.openChat(r.ctx, talk("hi"), option.WithHeader("Traceparent", trace)).until("").run)[0].TraceParent)
	assert.Equal(t, "Hmm.", gjson.Get(r.chat(talk("think")).RawJSON(), "choices.0.message.reasoning_content").Str)
	assert.Equal(t, "Hmm.", r.openChat(r.ctx, talk("think")).until("").reasoning)
	assert.Contains(t, r.openChat(r.ctx, talk("call lookup")).until("").reasoning, "Calling lookup.")

	r.chat(sdk.ChatCompletionNewParams{Model: "default", Messages: []sdk.ChatCompletionMessageParamUnion{sdk.UserMessage([]sdk.ChatCompletionContentPartUnionParam{
		sdk.TextContentPart("look"),
		sdk.ImageContentPart(sdk.ChatCompletionContentPartImageImageURLParam{URL: "data:image/png;base64," + png}),
		sdk.FileContentPart(sdk.ChatCompletionContentPartFileFileParam{Filename: sdk.String("a.txt"), FileData: sdk.String("bm90ZXM=")}),
	})}})
	assert.Contains(t, r.shown()[0], "data:image/png;base64,")
	assert.Contains(t, r.shown()[0], "notes")
}

func TestChatRefusals(t *testing.T) {
	r := newRig(t, doortest.Options{Config: "quotas: [{per: user, period: month, runs: 3}]\n"})
	with := func(fields string) string {
		return `{"model": "default", "messages": [{"role": "user", "content": "hi"}], ` + fields + `}`
	}
	for body, says := range map[string]string{
		`[]`: "JSON object", `{`: "not JSON", `{"model": "default"}`: "must end with", with(`"n": 2`): "n can only", with(`"stream": "yes"`): "stream cannot",
		with(`"model": ""`): "model is missing", with(`"tools": [{"type": "custom"}]`): "only function",
		with(`"response_format": {"type": "json_schema"}`):                                                                "with a schema",
		with(`"messages": [{"role": "user", "content": " "}]`):                                                            "empty",
		with(`"messages": [{"role": "robot", "content": "hi"}]`):                                                          "role",
		with(`"messages": [{"role": "tool", "tool_call_id": "x", "content": "hi"}]`):                                      "no call with that id",
		with(`"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]`):                                      "input_audio",
		with(`"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]`):                   "no uploads",
		with(`"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "` + r.URL + `"}}]}]`): "fetches no URL",
	} {
		refusal := r.do(400, completions, body)
		assert.Contains(t, refusal.Get("error.message").Str, says)
		assert.Equal(t, "invalid_request_error", refusal.Get("error.type").Str)
	}
	assert.Contains(t, r.do(400, completions, with(`"n": 1`), "Keel-Session", "{{CHAT_ID}}").Raw, "should have replaced")
	r.do(413, completions, with(`"messages": [{"role": "user", "content": "`+strings.Repeat("x", events.MaxPromptText+1)+`"}]`))
	assert.True(t, r.do(405, "GET /v1/chat/completions", "").Get("error.message").Exists())
	assert.Empty(t, r.Model.Requests())

	stranger, viewer := r.as("wrong"), r.as(r.Key(events.CallerViewer, "vic"))
	_, err := stranger.Chat.Completions.New(r.ctx, talk("hi"))
	r.refused(err, 401, "token is wrong")
	_, err = viewer.Chat.Completions.New(r.ctx, talk("hi"))
	r.refused(err, 403, "viewer")

	_, err = r.sdk.Chat.Completions.New(r.ctx, talk("fail"))
	r.refused(err, 502, "the model gave no answer")
	assert.Len(t, r.Model.Requests(), 1)
	s := r.openChat(r.ctx, talk("fail")).until("")
	assert.ErrorContains(t, s.Err(), "the model gave no answer")
	clash := talk("hi")
	clash.Tools = []sdk.ChatCompletionToolUnionParam{sdk.ChatCompletionFunctionTool(sdk.FunctionDefinitionParam{Name: "refund"})}
	_, err = r.sdk.Chat.Completions.New(r.ctx, clash)
	r.refused(err, 400, "the name of another tool")
	_, err = r.sdk.Chat.Completions.New(r.ctx, talk("hi"))
	r.refused(err, 429, "quota")
}

func TestChatRunsTheCallersTools(t *testing.T) {
	r := newRig(t)
	r.bothWays(func(chat func(sdk.ChatCompletionNewParams, ...option.RequestOption) *sdk.ChatCompletion, way string) {
		p, effects := talk("call weather lookup locate"), r.Effects.Load()
		p.Tools = weather
		paused := chat(p).Choices[0]
		require.Equal(t, "tool_calls", paused.FinishReason, way)
		require.Len(t, paused.Message.ToolCalls, 2, way)
		assert.JSONEq(t, `{"amount": 7}`, paused.Message.ToolCalls[0].Function.Arguments)
		p.Messages = append(p.Messages, paused.Message.ToParam())
		for _, call := range paused.Message.ToolCalls {
			p.Messages = append(p.Messages, sdk.ToolMessage("from "+call.Function.Name, call.ID))
		}
		bob := r.as(r.Key(events.CallerUser, "bob-"+way))
		_, err := bob.Chat.Completions.New(r.ctx, p)
		r.refused(err, 404, "")

		answer, calls := chat(p), len(r.Model.Requests())
		assert.Equal(t, "Done.", said(answer), way)
		assert.EqualValues(t, 110, answer.Usage.TotalTokens, "only what this request added")
		assert.Subset(t, r.lastRequest().Results(), []string{"from weather", "from locate"})
		assert.Equal(t, answer.ID, chat(p).ID, "a repeat")
		assert.Len(t, r.Model.Requests(), calls)
		assert.Equal(t, effects+1, r.Effects.Load())
	})

	r.do(200, completions, `{"model": "default", "messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}`)

	// The calls are another model's, so they are only history.
	r.do(200, completions, `{"model": "default", "messages": [{"role": "user", "content": "hi"},
		{"role": "assistant", "content": null, "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": "{}"}}]},
		{"role": "tool", "tool_call_id": "c", "content": "warm"}]}`)
	assert.Equal(t, []string{"hi", "weather()", "warm"}, r.shown()[:3])

	var first *http.Response
	r.chat(talk("call locate"), inSession("s"), option.WithResponseInto(&first))
	assert.Equal(t, "never mind", said(r.chat(talk("never mind"), inSession("s"))))
	assert.Equal(t, events.StatusCancelled, r.Finish(first.Header.Get("Keel-Run")).Ended().Status)
}

func TestChatAsksQuestions(t *testing.T) {
	r := newRig(t)
	const asked = "Which colour?\n- red\n- blue"
	r.bothWays(func(chat func(sdk.ChatCompletionNewParams, ...option.RequestOption) *sdk.ChatCompletion, way string) {
		question := chat(talk("call ask_user"), inSession(way), loseFirstAnswer())
		assert.Equal(t, asked, said(question), "a repeat is not the answer")
		assert.Equal(t, "Done.", said(chat(talk("call ask_user", asked, "red"), inSession(way), loseFirstAnswer())))
		assert.Equal(t, []string{"red"}, r.lastRequest().Results())
		chat(talk("call ask_user", asked, "red", "Done.", "next"), inSession(way))
		assert.Equal(t, []string{"call ask_user", "ask_user()", "red", "Done.", "next"}, r.shown())

		p := talk("delegate call ask_user")
		paused := chat(p).Choices[0].Message
		require.Len(t, paused.ToolCalls, 1, "without a session it is a call too")
		p.Messages = append(p.Messages, paused.ToParam(), sdk.ToolMessage("blue", paused.ToolCalls[0].ID))
		assert.Equal(t, "Done.", said(chat(p)))
	})

	keyed := func(key string) option.RequestOption { return option.WithHeader("Idempotency-Key", key) }
	for range 2 {
		assert.Equal(t, asked, said(r.chat(talk("call ask_user"), inSession("keyed"), keyed("1"))))
	}
	for range 2 {
		assert.Equal(t, "Done.", said(r.chat(talk("blue"), inSession("keyed"), keyed("2"))))
	}
	assert.Equal(t, []string{"call ask_user"}, r.turns("keyed"))

	r.chat(talk("call ask_user"), inSession("photo"))
	r.do(200, completions, `{"model": "default", "messages": [{"role": "user", "content": [{"type": "text", "text": "this one"},
		{"type": "image_url", "image_url": {"url": "data:image/png;base64,`+png+`"}}]}]}`, "Keel-Session", "photo")
	assert.Contains(t, r.lastRequest().Prompt(), png, "an answer could not have the file")

	r.chat(talk("call ask_user"), inSession("edited"))
	assert.Equal(t, "other", said(r.chat(talk("other"), inSession("edited"), option.WithHeader("Keel-History", "whole"))))
}

func TestAChatSessionIsTheHistory(t *testing.T) {
	r := newRig(t)
	s := inSession("chat")
	r.chat(talk("call lookup"), s)
	r.chat(talk("call lookup"), s)
	assert.Equal(t, []string{"call lookup"}, r.turns("chat"), "a regenerate of the first answer")

	r.chat(talk("call lookup", "forged", "two"), s)
	assert.Equal(t, []string{"Done.", "two"}, r.shown()[3:], "the log has the tool's call, and the true answer")
	r.chat(talk("three"), s)
	assert.Equal(t, []string{"call lookup", "two", "three"}, r.turns("chat"), "only what is new")
	r.chat(talk("call lookup", "Done.", "two", "two", "three"), s)
	assert.Equal(t, []string{"call lookup", "two", "three"}, r.turns("chat"), "a regenerate")
	r.chat(talk("call lookup", "Done.", "edited"), s)
	assert.Equal(t, []string{"call lookup", "edited"}, r.turns("chat"))
	assert.NotContains(t, r.shown(), "two")

	p := talk("call lookup")
	p.Tools = weather
	effects := r.Effects.Load()
	r.chat(p, s, option.WithHeader("Keel-Task", "title_generation"))
	assert.Empty(t, r.lastRequest().Tools)
	assert.Equal(t, effects, r.Effects.Load(), "a title runs no tool, though the model calls one")
	assert.Equal(t, []string{"call lookup", "edited"}, r.turns("chat"))

	r.chat(talk("anew"), s, option.WithHeader("Keel-History", "whole"), option.WithHeader("Keel-Task", ""))
	assert.Equal(t, []string{"anew"}, r.shown(), "an edit of the first message")
}

func TestAKnownChatUINeedsOnlyTheSessionsHeader(t *testing.T) {
	r := newRig(t)
	s := inSession("chat")
	r.chat(talk("one"), s)
	for _, task := range []string{
		"### Task:\nGenerate a title.\n### Chat History:\n<chat_history>\nUSER: one\n</chat_history>",
		"Provide a concise, 5-word-or-less title for the conversation.\n\nConversation:\nUser: one",
		"Analyze this conversation and provide:\n1. The detected language of the conversation",
	} {
		r.chat(talk(task), s)
		assert.Empty(t, r.lastRequest().Tools, task)
		assert.Equal(t, []string{task}, r.shown())
	}
	assert.Equal(t, []string{"one"}, r.turns("chat"))

	r.chat(talk("edited"), s)
	assert.Equal(t, []string{"edited"}, r.turns("chat"), "such a UI sends the whole conversation")
	r.chat(talk("two"), s, option.WithHeader("User-Agent", "other"))
	assert.Equal(t, []string{"edited", "two"}, r.turns("chat"), "another client need not")

	r.chat(talk("### Task:\nRespond to the user query using the provided context."), inSession("documents"))
	assert.NotEmpty(t, r.lastRequest().Tools, "that is a user's message")

	key, err := r.Client.AddKey(r.ctx, keel.Key{Name: "ui", Role: events.CallerUser, ForUsers: true})
	require.NoError(t, err)
	ui := r.as(key)
	_, err = ui.Chat.Completions.New(r.ctx, talk("hi"), option.WithHeader("Keel-User", "{{USER_ID}}"))
	r.refused(err, 400, "Keel-User")
}

func TestARepeatStartsNoSecondRun(t *testing.T) {
	r := newRig(t)
	first := r.chat(talk("call lookup"), loseFirstAnswer())
	assert.EqualValues(t, 1, r.Effects.Load())
	second := r.chat(talk("call lookup"))
	assert.NotEqual(t, first.ID, second.ID, "the same request, asked anew")

	r.Restart()
	retry := option.WithHeader("X-Stainless-Retry-Count", "1")
	assert.Equal(t, second.ID, r.chat(talk("call lookup"), retry).ID)
	bob := r.as(r.Key(events.CallerUser, "bob"))
	_, err := bob.Chat.Completions.New(r.ctx, talk("call lookup"), retry)
	require.NoError(t, err)
	assert.EqualValues(t, 3, r.Effects.Load(), "another caller's is its own")

	key := option.WithHeader("Idempotency-Key", "k")
	assert.Equal(t, r.chat(talk("call lookup"), key).ID, r.openChat(r.ctx, talk("call lookup"), key).until("").sofar.ID)
	assert.EqualValues(t, 4, r.Effects.Load())

	for i, options := range [][]option.RequestOption{{loseFirstAnswer()}, {key}, {key}} {
		r.respond(ask("call lookup"), append(options, inSession(fmt.Sprint(min(i, 1))))...)
	}
	assert.EqualValues(t, 6, r.Effects.Load())
}

func TestAChatStreamEndsWithAnErrorWhenItsTextIsVoid(t *testing.T) {
	r := newRig(t)
	key := option.WithHeader("Idempotency-Key", "k")
	s := r.openChat(r.ctx, talk("flake"), key).until("Wrong")
	r.Release()
	assert.ErrorContains(t, s.until("").Err(), "answer_restarted")
	assert.Equal(t, "Wrong", said(&s.sofar.ChatCompletion))
	assert.Equal(t, "Right.", r.Finish(s.run).Ended().Output)
	assert.Equal(t, "Right.", said(&r.openChat(r.ctx, talk("flake"), key).until("").sofar.ChatCompletion))
}

func TestAWholeAnswerHasNoVoidText(t *testing.T) {
	r := newRig(t, doortest.Options{Model: func(req keeltest.Request, reply *keeltest.Reply) {
		if strings.Contains(req.Prompt(), "not accepted") {
			reply.Say("{}")
		} else {
			reply.Say("no JSON")
		}
	}, Config: "  strict: {model: main/m, output_schema: {type: object}}\n"})
	p := talk("hi")
	p.Model = "strict"
	assert.Equal(t, "{}", said(r.chat(p)))
	s := r.openChat(r.ctx, p).until("")
	assert.ErrorContains(t, s.Err(), "answer_restarted")

	replayed := r.readEvents(r.sdk.Responses.GetStreaming(r.ctx, "resp_"+s.run, fromStart))
	assert.Equal(t, "{}", replayed.text)
	assert.Len(t, replayed.last.Response.Output, 1)
}

func TestHangingUpCancelsAChat(t *testing.T) {
	r := newRig(t)
	s := r.openChat(r.ctx, talk("hang")).until("Wait")
	require.NoError(t, s.Close())
	assert.Equal(t, events.StatusCancelled, r.Finish(s.run).Ended().Status)

	s = r.openChat(r.ctx, talk("hang")).until("Wait")
	require.NoError(t, r.Client.Cancel(r.ctx, s.run, events.CancelRequested{}))
	assert.ErrorContains(t, s.until("").Err(), "cancelled")
}

func TestAChatWaitsForAnApproval(t *testing.T) {
	r := newRig(t)
	s := r.openChat(r.ctx, talk("call refund")).until("waits for approval")
	assert.Contains(t, s.reasoning, r.URL+"/#/runs/"+s.run)
	r.approve(s.run)
	require.NoError(t, s.until("").Err())
	assert.Equal(t, "Done.", said(&s.sofar.ChatCompletion))

	left := r.openChat(r.ctx, talk("call refund")).until("waits for approval")
	require.NoError(t, left.Close())
	cut := r.openChat(r.ctx, talk("call refund")).until("waits for approval")
	r.Restart()
	assert.ErrorContains(t, cut.until("").Err(), "the runtime is stopping")
	for _, run := range []string{left.run, cut.run} {
		r.approve(run)
		assert.Equal(t, events.StatusCompleted, r.Finish(run).Ended().Status)
	}
}
