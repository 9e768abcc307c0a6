package conformance_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

var (
	busyTurn = turn{
		text:      "Let me <look>.",
		reasoning: "Two cities.",
		calls:     []call{{"a", "weather", `{"city":"Oslo"}`}, {"b", "order", `{"id":12345678901234567891}`}, {"c", "now", ""}},
	}
	busyCalls = []string{`weather({"city":"Oslo"})`, `order({"id":12345678901234567891})`, `now({})`}
)

func assertBusy(t *testing.T, res events.LLMResponse) {
	t.Helper()
	assert.Equal(t, busyTurn.text, res.Text)
	assert.Equal(t, busyTurn.reasoning, res.Reasoning)
	assert.Equal(t, busyCalls, written(res.ToolCalls))
	assert.Equal(t, events.FinishToolCalls, res.Finish, "though the service said stop")
}

func TestText(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		res := s.answer(s.says(turn{text: "Hello."}))
		assert.Equal(t, "Hello.", res.Text)
		assert.Equal(t, events.FinishStop, res.Finish)
		assert.Equal(t, events.Usage{Input: 100, Cached: 60, Output: 20}, res.Usage)

		req := s.last()
		assert.True(t, strings.HasPrefix(req.URL.Path, s.path), req.URL.Path)
		assert.Contains(t, req.Header.Get("Authorization")+req.Header.Get("X-Goog-Api-Key"), key)
		assert.Equal(t, s.stream, req.body.Get("stream").Bool() || req.URL.Query().Get("alt") == "sse")
	})
}

func TestReasoningAndParallelCalls(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		res := s.answer(s.says(busyTurn))
		assertBusy(t, res)
		assert.Equal(t, "b", res.ToolCalls[1].CallID)
		if s.stream {
			text, reasoning := s.streamed()
			assert.Equal(t, []string{res.Text, res.Reasoning}, []string{text, reasoning})
			assert.GreaterOrEqual(t, len(s.deltas), len(s.events(busyTurn)), "each event is a sign of life")
		}
	})
}

func TestArgumentsStream(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		for _, reply := range []http.HandlerFunc{s.says(busyTurn), sends(http.StatusOK, s.whole(busyTurn))} {
			s.answer(reply)
			require.Len(t, s.streamedCalls(), 3)
			assert.Equal(t, busyCalls[:2], s.streamedCalls()[:2])
		}
	})
	responsesFrames := []string{
		`{"type":"response.output_item.added","item":{"type":"function_call","call_id":"a","name":"weather","arguments":""}}`,
		`{"type":"response.function_call_arguments.delta","item_id":"a","delta":"{\"city\""}`,
	}
	for _, c := range []struct {
		vendor
		frames []string
	}{{chat, chat.events(busyTurn)}, {claude, claude.events(busyTurn)}, {responses, responsesFrames}} {
		s := serve(t, c.vendor, true)
		s.reply(streams(c.frames...))
		_, _ = s.generate(providers.Request{})
		assert.Contains(t, s.deltas, providers.Delta{ToolCall: &events.ToolCallChunk{CallID: "a", Name: "weather", Arguments: `{"city"`}}, c.name)
	}
}

func TestAnthropicIsAskedNotToHoldArgumentsBack(t *testing.T) {
	s := serve(t, claude, true)
	s.provider = s.new(providers.Endpoint{HTTPClient: offline(s), Headers: map[string]string{"anthropic-beta": "mine"}})
	s.sent(providers.Request{Tools: []events.ToolSpec{{Name: "f"}}})
	assert.Equal(t, "thinking-display-updates-2026-08-18,fine-grained-tool-streaming-2025-05-14,mine", s.last().Header.Get("Anthropic-Beta"))
}

func TestBodyIsReadByWhatItHolds(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		assertBusy(t, s.answer(sends(http.StatusOK, s.whole(busyTurn), "Content-Type", "text/event-stream")))
		assertBusy(t, s.answer(sends(http.StatusOK, sse(s.events(busyTurn)...))))
		assertBusy(t, s.answer(sends(http.StatusOK, "\n  \n"+s.whole(busyTurn))))
	})
}

func TestOddFraming(t *testing.T) {
	for name, frame := range map[string]func(string) string{
		"comments":       func(e string) string { return ": keep-alive\n\n:\n\ndata: " + e + "\n\n" },
		"empty data":     func(e string) string { return "data:\n\ndata: \n\ndata: " + e + "\n\n" },
		"null error":     func(e string) string { return sse(strings.Replace(e, "{", `{"error":null,`, 1)) },
		"CRLF, no space": func(e string) string { return "id: 1\r\nevent: message\r\ndata:" + e + "\r\n\r\n" },
		"no empty lines": func(e string) string { return "data: " + e + "\n" },
		"split data":     func(e string) string { return sse(strings.Replace(e, "{", "{\ndata: ", 1)) },
	} {
		t.Run(name, func(t *testing.T) {
			each(t, func(t *testing.T, s *service) {
				var body strings.Builder
				for _, event := range s.events(busyTurn) {
					body.WriteString(frame(event))
				}
				assertBusy(t, s.answer(sends(http.StatusOK, strings.TrimSpace(body.String()))))
			})
		})
	}
}

func TestLongEvent(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		long := strings.Repeat("long ", 60_000)
		assert.Len(t, s.answer(s.says(turn{text: long})).Text, len(long))
	})
}

func TestLengthDropsOnlyTheCutCall(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		res := s.answer(s.says(turn{
			reasoning: "Two cities.",
			calls:     []call{{"a", "weather", `{"city":"Oslo"}`}, {"b", "weather", `{"city":"Li`}},
			finish:    events.FinishLength,
		}))
		assert.Equal(t, events.FinishLength, res.Finish)
		assert.Equal(t, []string{`weather({"city":"Oslo"})`}, written(res.ToolCalls))
		assertValid(t, s, s.sent(providers.Request{Messages: answered(res)}))
	})
}

func TestFilteredAnswerKeepsItsTextAndRunsNothing(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		res := s.answer(s.says(turn{text: "Well", calls: busyTurn.calls, finish: events.FinishFiltered}))
		assert.Equal(t, events.FinishFiltered, res.Finish)
		assert.Equal(t, "Well", res.Text)
		assert.Empty(t, res.ToolCalls)
		assertValid(t, s, s.sent(providers.Request{Messages: answered(res)}))
	})
}

func TestBrokenArguments(t *testing.T) {
	for _, v := range []vendor{chat, responses, claude} {
		t.Run(v.name, func(t *testing.T) {
			s := serve(t, v, true)
			res := s.answer(s.says(turn{reasoning: "Hm.", calls: []call{{"a", "weather", `{city: Oslo`}}}))
			require.Len(t, res.ToolCalls, 1)
			assert.Equal(t, `{city: Oslo`, res.ToolCalls[0].RawArguments)

			body := s.sent(providers.Request{Messages: answered(res)})
			assertValid(t, s, body)
			assert.NotContains(t, body.Raw, "Oslo")
		})
	}
}

func TestCallsWithMissingOrRepeatedIDs(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		for _, id := range []string{"", "same"} {
			res := s.answer(s.says(turn{reasoning: "Hm.", calls: []call{{id, "f", `{"n":1}`}, {id, "f", `{"n":2}`}}}))
			assert.Equal(t, []string{`f({"n":1})`, `f({"n":2})`}, written(res.ToolCalls))
			assertValid(t, s, s.sent(providers.Request{Messages: answered(res)}))
		}
	})
}

func TestChatCallFragments(t *testing.T) {
	type fragment struct{ keys, name, arguments string }
	const one, two = `{"n":1}`, `{"n":2}`
	for name, c := range map[string]struct {
		fragments []fragment
		second    string
	}{
		"interleaved":         {[]fragment{{`"index":0,"id":"a",`, "f", `{"n"`}, {`"index":1,"id":"b",`, "g", `{"n"`}, {`"index":0,`, "", `:1}`}, {`"index":1,`, "", `:2}`}}, "g"},
		"interleaved by id":   {[]fragment{{`"id":"a",`, "f", `{"n"`}, {`"id":"b",`, "g", `{"n"`}, {`"id":"a",`, "", `:1}`}, {`"id":"b",`, "", `:2}`}}, "g"},
		"one index, ids":      {[]fragment{{`"index":0,"id":"a",`, "f", `{"n"`}, {`"index":0,"id":"b",`, "f", `{"n"`}, {`"index":0,"id":"a",`, "", `:1}`}, {`"index":0,"id":"b",`, "", `:2}`}}, "f"},
		"one index, no ids":   {[]fragment{{`"index":0,`, "f", one}, {`"index":0,`, "f", ""}, {`"index":0,`, "", two}}, "f"},
		"one index, one id":   {[]fragment{{`"index":0,"id":"a",`, "f", one}, {`"index":0,"id":"a",`, "g", two}}, "g"},
		"neither":             {[]fragment{{"", "f", `{"n"`}, {"", "", `:1}`}, {"", "g", ""}, {"", "", two}}, "g"},
		"empty ids":           {[]fragment{{`"index":0,"id":"a",`, "f", ""}, {`"index":0,"id":"",`, "", one}, {`"index":1,"id":"",`, "g", two}, {`"index":1,"id":"",`, "", ""}}, "g"},
		"name repeats":        {[]fragment{{`"index":1,"id":"a",`, "f", `{"n"`}, {`"index":1,"id":"a",`, "f", `:1}`}, {`"index":5,"id":"b",`, "g", two}}, "g"},
		"id changes":          {[]fragment{{`"index":0,"id":"a",`, "f", `{"n"`}, {`"index":0,"id":"x",`, "", `:1}`}, {`"index":1,"id":"b",`, "g", two}}, "g"},
		"name in pieces":      {[]fragment{{`"index":0,"id":"a",`, "f", one}, {`"index":1,"id":"b",`, "get_", ""}, {`"index":1,`, "it", two}}, "get_it"},
		"placeholder first":   {[]fragment{{`"index":0,"id":"a",`, "f", "{}"}, {`"index":0,`, "", one}, {`"index":1,"id":"b",`, "g", two}}, "g"},
		"whole call repeats":  {[]fragment{{`"index":0,"id":"a",`, "f", one}, {`"index":1,"id":"b",`, "g", two}, {`"index":0,"id":"a",`, "f", one}}, "g"},
		"name after its args": {[]fragment{{`"index":0,"id":"a",`, "f", one}, {`"index":1,"id":"b",`, "", two}, {`"index":1,`, "g", ""}}, "g"},
	} {
		t.Run(name, func(t *testing.T) {
			var frames []string
			for _, f := range c.fragments {
				frames = append(frames, chatDelta(fmt.Sprintf(`{"tool_calls":[{%s"function":{"name":%q,"arguments":%q}}]}`, f.keys, f.name, f.arguments)))
			}
			res := serve(t, chat, true).answer(streams(append(frames, chatFinish("stop"))...))
			assert.Equal(t, []string{"f(" + one + ")", c.second + "(" + two + ")"}, written(res.ToolCalls))
		})
	}
}

func TestChatWithoutFinishReason(t *testing.T) {
	s := serve(t, chat, true)
	assert.Equal(t, events.FinishStop, s.answer(streams(chatDelta(`{"content":"Hi"}`), "[DONE]")).Finish)
	cut := chatDelta(`{"tool_calls":[{"id":"a","function":{"name":"f","arguments":"{\"n\""}}]}`)
	assert.Equal(t, providers.Unavailable, s.failure(streams(cut, "[DONE]")).Fault)
}

func TestResponsesInterleavedCallsWithoutDoneEvents(t *testing.T) {
	res := serve(t, responses, true).answer(streams(
		`{"type":"response.output_item.added","item":{"type":"function_call","call_id":"a","name":"f","arguments":""}}`,
		`{"type":"response.output_item.added","item":{"type":"function_call","call_id":"b","name":"g","arguments":""}}`,
		`{"type":"response.function_call_arguments.delta","item_id":"a","delta":"{\"n\":"}`,
		`{"type":"response.function_call_arguments.delta","item_id":"b","delta":"{\"n\":2}"}`,
		`{"type":"response.function_call_arguments.delta","item_id":"a","delta":"1}"}`,
		`{"type":"response.completed","response":{"output":[]}}`,
	))
	assert.Equal(t, []string{`f({"n":1})`, `g({"n":2})`}, written(res.ToolCalls))
}

func TestCacheWrites(t *testing.T) {
	for _, c := range []struct {
		vendor
		field, with string
	}{
		{chat, `"cached_tokens":60`, `"cached_tokens":60,"cache_write_tokens":30`},
		{responses, `"cached_tokens":60`, `"cached_tokens":60,"cache_write_tokens":30`},
		{claude, `"input_tokens":40`, `"input_tokens":10,"cache_creation_input_tokens":30`},
	} {
		res := serve(t, c.vendor, false).answer(sends(http.StatusOK, strings.Replace(c.whole(busyTurn), c.field, c.with, 1)))
		assert.Equal(t, events.Usage{Input: 100, Cached: 60, CacheWrite: 30, Output: 20}, res.Usage, c.name)
	}
}

func TestAnthropicResumesAPausedTurn(t *testing.T) {
	s := serve(t, claude, true)
	paused := `{"type":"message","stop_reason":"pause_turn","usage":{"input_tokens":5,"output_tokens":5},"content":[
		{"type":"text","text":"Searching. "},{"type":"server_tool_use","id":"srv_1","name":"web_search","input":{"query":"x"}}]}`
	res := s.answer(sends(http.StatusOK, paused), s.says(turn{text: "Found."}))
	assert.Equal(t, "Searching. Found.", res.Text)
	assert.Equal(t, events.FinishStop, res.Finish)
	assert.Equal(t, events.Usage{Input: 105, Cached: 60, Output: 25}, res.Usage)
	assert.Equal(t, "x", s.last().body.Get("messages.1.content.1.input.query").Str)

	s.reply(sends(http.StatusOK, paused))
	_, err := s.generate(providers.Request{})
	assert.ErrorContains(t, err, "paused")
}

func TestGeminiContinuesAnAnswer(t *testing.T) {
	s := serve(t, google, true)
	first := `{"candidates":[{"content":{"parts":[{"text":"One, "}]},"finishReason":"CONTINUATION","continuationToken":"bmV4dA=="}]}`
	res := s.answer(streams(first), s.says(turn{text: "two."}))
	assert.Equal(t, "One, two.", res.Text)
	assert.Equal(t, events.FinishStop, res.Finish)
	assert.Equal(t, "bmV4dA==", s.last().body.Get("continuationToken").Str)
}

func TestGeminiVerdicts(t *testing.T) {
	s := serve(t, google, true)
	assert.Equal(t, events.FinishFiltered, s.answer(streams(`{"promptFeedback":{"blockReason":"SAFETY"}}`)).Finish)
	assert.Equal(t, providers.Unavailable, s.failure(streams(`{"candidates":[{"finishReason":"MALFORMED_FUNCTION_CALL"}]}`)).Fault)
	assert.Equal(t, providers.Rejected, s.failure(streams(`{"candidates":[{"finishReason":"MISSING_THOUGHT_SIGNATURE"}]}`)).Fault)
	bare := sse(s.events(busyTurn)[0]) + "{\n  \"error\": {\n    \"code\": 503,\n    \"message\": \"Overloaded\"\n  }\n}\n"
	assert.Equal(t, "Overloaded", s.failure(sends(http.StatusOK, bare)).Message)
}

func TestConcurrentCallsShareAHistory(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		req := providers.Request{Model: s.model, Messages: answered(s.answer(s.says(busyTurn)))}
		var calls sync.WaitGroup
		for range 8 {
			calls.Go(func() {
				res, err := s.provider.Generate(t.Context(), req)
				assert.NoError(t, err)
				assertBusy(t, res)
			})
		}
		calls.Wait()
	})
}
