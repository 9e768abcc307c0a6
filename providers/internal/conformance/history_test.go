package conformance_test

import (
	"encoding/base64"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// assertValid applies the rules that the hosted services have for a history.
func assertValid(t *testing.T, s *service, body gjson.Result) {
	t.Helper()
	var open []string
	used := map[string]bool{}
	called := func(id, name, arguments string) {
		assert.Regexp(t, `^[a-zA-Z_][\w-]{0,63}$`, name)
		assert.True(t, gjson.Valid(arguments) && gjson.Parse(arguments).IsObject(), arguments)
		if s.name != google.name || id != "" {
			assert.Regexp(t, `^[\w-]{1,40}$`, id)
			assert.False(t, used[id], "the id %s repeats", id)
		}
		used[id], open = true, append(open, id)
	}
	returned := func(id, output string) {
		require.NotEmpty(t, open, "a result has no call: %s", body)
		assert.Equal(t, open[0], id)
		assert.NotEmpty(t, output)
		open = open[1:]
	}
	said := func(text string) {
		assert.Empty(t, open, "words come between a call and its result")
		assert.NotEmpty(t, strings.TrimSpace(text), body.Raw)
	}
	for _, m := range conversation(body) {
		parts := slices.Concat(m.Get("parts").Array(), m.Get("content").Array(), m.Get("tool_calls").Array())
		if kind := m.Get("type").Str; m.Get("role").Str == "tool" || kind != "" && kind != "message" {
			parts = []gjson.Result{m}
		}
		assert.NotEmpty(t, parts, "a message is empty")
		for _, p := range parts {
			str := func(path string) string { return p.Get(path).String() }
			switch {
			case p.Type == gjson.String && (p.Str != "" || !m.Get("tool_calls").Exists()):
				said(p.Str)
			case p.Get("text").Exists() && str("thoughtSignature") == "":
				said(str("text"))
			case str("type") == "function":
				called(str("id"), str("function.name"), str("function.arguments"))
			case str("type") == "function_call":
				called(str("call_id"), str("name"), str("arguments"))
			case str("type") == "tool_use":
				called(str("id"), str("name"), str("input"))
			case p.Get("functionCall").Exists():
				assert.True(t, len(open) > 0 || str("thoughtSignature") != "", "a first call is unsigned")
				called(str("functionCall.id"), str("functionCall.name"), str("functionCall.args"))
			case str("role") == "tool":
				returned(str("tool_call_id"), str("content"))
			case str("type") == "function_call_output":
				returned(str("call_id"), str("output"))
			case str("type") == "tool_result":
				returned(str("tool_use_id"), str("content.0.text"))
			case p.Get("functionResponse").Exists():
				returned(str("functionResponse.id"), str("functionResponse.response.output"))
			}
		}
		if s.name == deepSeek.name && m.Get("role").Str == "assistant" {
			assert.True(t, m.Get("reasoning_content").Exists())
		}
	}
	assert.Empty(t, open, "a call has no result")
	assert.NotEmpty(t, conversation(body))
}

func conversation(body gjson.Result) []gjson.Result {
	return slices.Concat(body.Get("messages").Array(), body.Get("input").Array(), body.Get("contents").Array())
}

// stored returns a response after a trip through the log and through KV.
func stored(t *testing.T, res events.LLMResponse) events.LLMResponse {
	raw, err := events.Encode(res)
	require.NoError(t, err)
	data, err := raw.Decode()
	require.NoError(t, err)
	packed, err := msgpack.Marshal(data)
	require.NoError(t, err)
	var unpacked events.LLMResponse
	require.NoError(t, msgpack.Unmarshal(packed, &unpacked))
	return unpacked
}

func TestOwnReasoningGoesBackAfterARestart(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		res := stored(t, s.answer(s.says(busyTurn)))
		res.ToolCalls[0].CallID = "renamed"
		s.provider = s.new(providers.Endpoint{BaseURL: s.url + "/", APIKey: key})

		body := s.sent(providers.Request{Messages: answered(res)})
		assertValid(t, s, body)
		assert.Contains(t, stringsIn(body), signature)
		assert.Contains(t, stringsIn(body), busyTurn.text)
		assert.Contains(t, body.Raw, "renamed")
		assert.Contains(t, body.Raw, "12345678901234567891")
		assert.NotContains(t, res.Opaque.Origin+string(res.Opaque.Data), key)
	})
}

func TestReasoningThatLedToNothingLeavesAValidHistory(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		res := s.answer(s.says(turn{reasoning: "Hm.", finish: events.FinishLength}))
		body := s.sent(providers.Request{Messages: answered(res)})
		assertValid(t, s, body)
		if s.name != google.name {
			assert.Subset(t, stringsIn(body), []string{signature, "(no answer)"})
		}
	})
}

func TestHistorySuitsEveryOtherService(t *testing.T) {
	each(t, func(t *testing.T, from *service) {
		messages := answered(from.answer(from.says(busyTurn)))
		from.model = "another-model"
		others := []*service{from}
		for _, v := range vendors {
			others = append(others, serve(t, v, true))
		}
		for _, to := range others {
			body := to.sent(providers.Request{Messages: messages})
			assertValid(t, to, body)
			assert.NotContains(t, body.Raw, signature, to.name)
			assert.NotContains(t, body.Raw, busyTurn.reasoning, to.name)
			assert.Contains(t, stringsIn(body), busyTurn.text, to.name)
			assert.Contains(t, body.Raw, "12345678901234567891", to.name)
		}
	})
}

func TestEditedAnswerIsSentAsEdited(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		res := s.answer(s.says(busyTurn))
		res.Text = "Censored."
		body := s.sent(providers.Request{Messages: answered(res)})
		assertValid(t, s, body)
		assert.Contains(t, stringsIn(body), "Censored.")
		assert.NotContains(t, stringsIn(body), busyTurn.text)
	})
}

func TestRejectedReasoningIsLeftOutOnRetry(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		messages := answered(s.answer(s.says(busyTurn)))
		s.reply(sends(http.StatusBadRequest, `{"error":{"message":"The encrypted content could not be verified."}}`), s.says(busyTurn))
		_, err := s.generate(providers.Request{Messages: messages})
		require.NoError(t, err)
		assert.NotContains(t, s.last().body.Raw, signature)
		assert.NotNil(t, messages[1].Opaque)

		s.model = "another-model"
		s.reply(sends(http.StatusBadRequest, `{"error":{"message":"A call lacks its thought_signature."}}`))
		_, err = s.generate(providers.Request{Messages: messages})
		require.Error(t, err)
		assert.Len(t, s.requests(), 1, "nothing went back, so a second request would be the same")
	})
}

func TestUntidyHistoryIsValidAndStable(t *testing.T) {
	assistant := func(calls ...events.ToolCall) events.Message {
		return events.Message{Role: events.RoleAssistant, ToolCalls: calls}
	}
	result := func(text string) events.Message { return events.Message{Role: events.RoleTool, Text: text} }
	messages := []events.Message{
		user("One"), assistant(), user("Two"), {Role: events.RoleAssistant, Text: "\n"}, user("Three"),
		assistant(events.NewToolCall("functions.f:0", "9 größe.get", "{broken"), events.NewToolCall("call_0", "", "")),
		result(""), result("ok"), user("Four"),
		assistant(events.NewToolCall("call_0", strings.Repeat("f", 99), ""), events.NewToolCall(strings.Repeat("x", 70), "f", "")),
		result("ok"), result(" "),
	}
	each(t, func(t *testing.T, s *service) {
		before, _ := json.Marshal(messages)
		short := conversation(s.sent(providers.Request{Messages: messages[:9]}))
		body := s.sent(providers.Request{Messages: messages})
		assertValid(t, s, body)
		for i, m := range short {
			assert.Equal(t, m.Raw, conversation(body)[i].Raw)
		}
		after, _ := json.Marshal(messages)
		assert.Equal(t, before, after, "the caller's messages changed")
	})
}

func TestAnthropicThinkingIsBoundToItsPrefix(t *testing.T) {
	s := serve(t, claude, true)
	signatures := func(req providers.Request) int {
		body := s.sent(req)
		assertValid(t, s, body)
		return strings.Count(body.Raw, signature)
	}
	messages := answered(s.answer(s.says(busyTurn)))
	assert.Equal(t, 1, signatures(providers.Request{Messages: messages}))
	assert.Zero(t, signatures(providers.Request{Messages: messages, Tools: []events.ToolSpec{{Name: "f"}}}))
	assert.Zero(t, signatures(providers.Request{Messages: slices.Concat([]events.Message{user("A summary")}, messages[1:])}))

	changed := providers.Request{Messages: messages, System: []string{"New rules."}}
	s.reply(s.says(busyTurn))
	res, err := s.generate(changed)
	require.NoError(t, err)
	changed.Messages = slices.Concat(messages, answered(stored(t, res))[1:])
	assert.Equal(t, 1, signatures(changed), "only the thinking that followed the change goes back")

	s.model = "claude-haiku-4-5"
	changed.Messages = answered(s.answer(s.says(busyTurn)))
	assert.Equal(t, 1, signatures(changed), "older models do not bind theirs")
}

func TestResponsesReplaysOnlyReasoningThatStandsAlone(t *testing.T) {
	s := serve(t, responses, false)
	res := s.answer(sends(http.StatusOK, strings.Replace(s.whole(busyTurn), signature, "", 1)))
	body := s.sent(providers.Request{Messages: answered(res)})
	assert.Empty(t, body.Get("input.#.id").Array())
	assert.Equal(t, "commentary", body.Get("input.1.phase").Str)
}

func TestAttachments(t *testing.T) {
	png := picture.Data
	pdf := []byte("%PDF-1.7 and so on")
	with := func(files ...events.Attachment) []events.Message {
		return []events.Message{{Role: events.RoleUser, Text: "Look", Attachments: files}}
	}
	each(t, func(t *testing.T, s *service) {
		body := s.sent(providers.Request{Messages: with(events.Attachment{Data: png}, events.Attachment{Name: "a.csv", MediaType: "text/csv", Data: []byte("x,y")})})
		assert.Contains(t, body.Raw, base64.StdEncoding.EncodeToString(png))
		assert.Contains(t, body.Raw, "image/png")
		assert.Contains(t, stringsIn(body), "Look\n\n<attachment name=\"a.csv\">\nx,y\n</attachment>")

		_, err := s.generate(providers.Request{Messages: with(events.Attachment{Name: "a.pdf", Data: pdf})})
		if s.path == chatProtocol.path {
			assert.ErrorContains(t, err, `"a.pdf" is application/pdf`)
		} else {
			assert.Contains(t, s.last().body.Raw, base64.StdEncoding.EncodeToString(pdf))
		}

		archive := with(events.Attachment{Name: "a.zip", MediaType: "application/zip", Data: []byte{0, 1}})
		_, err = s.generate(providers.Request{Messages: archive})
		var failure *providers.Error
		require.ErrorAs(t, err, &failure)
		assert.Equal(t, providers.Rejected, failure.Fault)
		assert.Contains(t, s.sent(providers.Request{Messages: append(archive, user("Never mind"))}).Raw, "cannot read")
	})
}

func TestAnAttachmentWithNoCaptionSendsNoBlankText(t *testing.T) {
	image := events.Message{Role: events.RoleUser, Attachments: []events.Attachment{{Data: picture.Data}}}
	each(t, func(t *testing.T, s *service) {
		// The second is a session whose first run had no answer.
		for _, messages := range [][]events.Message{{image}, {image, image}} {
			body := s.sent(providers.Request{Messages: messages})
			assert.Equal(t, len(messages), strings.Count(body.Raw, encodedPicture))
			assert.NotRegexp(t, `"text": ?"(\\n)*"`, body.Raw)
		}
	})
}

// The digest is stored with each answer. If the same request gave another after an
// upgrade, every open session would lose its thinking.
func TestAnthropicPrefixDigestIsStable(t *testing.T) {
	const awkward = "<a> & \"b\"\b\f\n\u2028é\xff"
	s := serve(t, claude, true)
	for want, req := range map[string]providers.Request{
		"6bl7dr6kn2vwhfvbyjhd3prx": {Messages: []events.Message{user("Hi")}},
		"s2s4a6astjmpfbc5tmrujszl": {
			System:  []string{"Rules.", awkward},
			Tools:   []events.ToolSpec{{Name: "f"}, {Name: "g", Description: awkward, Parameters: json.RawMessage(`{"properties":{"z":{"title":"<"},"a":true}}`)}},
			Options: json.RawMessage(`{"extra":{"top_k":1}}`),
			Messages: slices.Concat(answered(s.answer(s.says(busyTurn))), []events.Message{
				{Role: events.RoleUser, Text: awkward, Attachments: []events.Attachment{picture, {Data: []byte("%PDF-1.7")}}},
				{Role: events.RoleAssistant, Text: awkward, ToolCalls: []events.ToolCall{events.NewToolCall("x", "g", `{"z":"<","a":1}`)}},
				{Role: events.RoleTool, Text: awkward, Failed: true},
			}),
		},
	} {
		s.reply(s.says(busyTurn))
		res, err := s.generate(req)
		require.NoError(t, err)
		assert.Equal(t, want, gjson.GetBytes(res.Opaque.Data, "state.prefix").Str)
	}
}

func TestGeminiKeepsWhatItsSDKDrops(t *testing.T) {
	for _, stream := range []bool{true, false} {
		s := serve(t, google, stream)
		const part = `{"newField":{"n":12345678901234567891},"text":"","thoughtSignature":"url-safe_"}`
		res := s.answer(streams(geminiEnd(turn{}, []string{`{"text":"Hi"}`, part})))
		assert.Equal(t, part, s.sent(providers.Request{Messages: answered(stored(t, res))}).Get("contents.1.parts.1").Raw)

		failure := s.failure(streams(`{"candidates":[{"finishReason":"MALFORMED_FUNCTION_CALL","finishMessage":"Bad: f("}]}`))
		assert.Contains(t, failure.Message, "MALFORMED_FUNCTION_CALL: Bad: f(")
	}
}
