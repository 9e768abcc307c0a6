package conformance_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

func refusal(message string) string { return `{"error":{"message":` + quote(message) + `}}` }

func TestOverflowInAnyWords(t *testing.T) {
	type figures struct{ maxTokens, tokens, maxBytes int }
	s := serve(t, chat, true)
	for name, c := range map[string]struct {
		status int
		body   string
		want   figures
	}{
		"LM Studio":            {400, `{"error":"The number of tokens to keep from the initial prompt is greater than the context length (n_keep: 5000 >= n_ctx: 4096)"}`, figures{4096, 5000, 0}},
		"LM Studio, older":     {400, `{"error":"Trying to keep the first 6547 tokens when context the overflows. However, the model is loaded with context length of only 4096 tokens"}`, figures{4096, 6547, 0}},
		"OpenAI's 429":         {429, `{"error":{"message":"Request too large for gpt-4o in organization org-1234 on tokens per min (TPM): Limit 30000, Requested 45000.","code":"rate_limit_exceeded"}}`, figures{30000, 45000, 0}},
		"the same in a stream": {200, sse(`{"error":{"message":"On tokens per min: Limit 30000, Requested 45000.","code":"rate_limit_exceeded"}}`), figures{30000, 45000, 0}},
		"OpenAI":               {400, refusal("This model's maximum context length is 128000 tokens. However, you requested 130500 tokens (126404 in the messages, 4096 in the completion)."), figures{128000, 130500, 0}},
		"Anthropic":            {400, refusal("prompt is too long: 210,000 tokens > 200,000 maximum"), figures{200000, 210000, 0}},
		"Gemini":               {400, refusal("The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."), figures{1048576, 1200000, 0}},
		"llama.cpp":            {400, `{"error":{"message":"No.","type":"exceed_context_size_error","n_prompt_tokens":5016,"n_ctx":2048}}`, figures{2048, 5016, 0}},
		"llama.cpp 500":        {500, refusal("Context size has been exceeded."), figures{}},
		"vLLM":                 {400, `{"object":"error","message":"The decoder prompt (length 9000) is longer than the maximum model length of 8192."}`, figures{8192, 9000, 0}},
		"TGI":                  {422, `{"error":"Input validation error: inputs tokens + max_new_tokens must be <= 4096. Given: 5000 inputs tokens and 1024 max_new_tokens"}`, figures{4096, 5000, 0}},
		"Ollama":               {400, `{"error":"prompt too long; exceeded max context length by 4321 tokens"}`, figures{}},
		"Mistral":              {400, `{"object":"error","message":"Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 maximum context length"}`, figures{32768, 40000, 0}},
		"Gemini's 429":         {429, refusal("Quota exceeded for metric: generate_content_free_tier_input_token_count, limit: 4000, model: m"), figures{4000, 0, 0}},
		"Qwen":                 {400, refusal("Range of input length should be [1, 30720]"), figures{30720, 0, 0}},
		"Bedrock":              {400, `{"message":"Input is too long for requested model."}`, figures{}},
		"xAI":                  {400, refusal("This model's maximum prompt length is 131072 but the request contains 150000 tokens."), figures{131072, 150000, 0}},
		"vLLM, with no room":   {400, refusal("max_tokens must be at least 1, got -186."), figures{}},
		"nginx":                {413, `<html><h1>413 Request Entity Too Large</h1></html>`, figures{}},
		"in bytes":             {400, refusal("Request payload size exceeds the limit: 20971520 bytes."), figures{0, 0, 20971520}},
		"in a stream":          {200, "event: error\ndata: {\"message\":\"Your conversation doesn't fit.\"}\n\n", figures{}},
		"by its size":          {400, refusal("Eingabe zu lang: 5100 Token, erlaubt sind 4096"), figures{4096, 5100, 0}},
		"with no unit":         {400, refusal("Eingabe zu lang: 5100, erlaubt sind 4096"), figures{}},
	} {
		s.reply(sends(c.status, c.body))
		_, err := s.generate(providers.Request{Messages: []events.Message{user(strings.Repeat("word ", 4000))}})
		var failure *providers.Error
		require.ErrorAs(t, err, &failure, name)
		assert.Equal(t, providers.Overflow, failure.Fault, name)
		assert.Equal(t, c.want, figures{failure.MaxTokens, failure.Tokens, failure.MaxBytes}, name)
	}
}

func TestWhatAnotherHistoryMayCure(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		for _, c := range []struct {
			status     int
			message    string
			fault      providers.Fault
			repairable bool
		}{
			{400, "Something is amiss.", providers.Rejected, true},
			{422, "Error 4096 in part 5100", providers.Rejected, true},
			{400, "messages.0: image dimensions exceed max allowed size: 8000 pixels", providers.Rejected, true},
			{500, "Conversation roles must alternate user/assistant", providers.Rejected, true},
			{500, "Jinja Exception: No user query found in messages.", providers.Rejected, true},
			{500, "tools param requires --jinja flag", providers.Rejected, false},
			{400, "max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens", providers.Rejected, false},
			{400, "Unsupported parameter: 'temperature'", providers.Rejected, false},
			{400, "'m' does not support the `speed` parameter.", providers.Rejected, false},
			{404, "Not here.", providers.Rejected, false},
			{401, "The token is too long.", providers.Unauthorized, false},
			{403, "Not for you.", providers.Unauthorized, false},
			{402, "This request needs more than your credit.", providers.QuotaExhausted, false},
			{429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 25000, Requested 8000.", providers.Unavailable, false},
			{429, "This request would exceed your rate limit of 30,000 input tokens per minute.", providers.Unavailable, false},
			{400, "Too many tokens, please wait before trying again.", providers.Unavailable, false},
			{429, "Quota exceeded for metric: input_token_count, limit: 4000, model: m", providers.Unavailable, false},
			{500, "context deadline exceeded", providers.Unavailable, false},
			{503, "The request queue is full.", providers.Unavailable, false},
			{500, "The request queue is full.", providers.Unavailable, false},
		} {
			failure := s.failure(sends(c.status, refusal(c.message)))
			assert.Equal(t, []any{c.fault, c.repairable}, []any{failure.Fault, failure.Repairable}, c.message)
		}
	})
}

func calling(ids ...string) events.Message {
	m := events.Message{Role: events.RoleAssistant}
	for _, id := range ids {
		m.ToolCalls = append(m.ToolCalls, events.NewToolCall(id, "f", ""))
	}
	return m
}

func resultOf(id string) events.Message {
	return events.Message{Role: events.RoleTool, CallID: id, Name: "f", Text: "result of " + id}
}

func TestBrokenHistoryIsMended(t *testing.T) {
	said := events.Message{Role: events.RoleAssistant, Text: "Hello."}
	req := providers.Request{System: []string{"Rules.", "A skill."}, Messages: []events.Message{
		said, said, user("One"), calling("a", "b", "c"), resultOf("c"), resultOf("a"), user("Two"), user("Three"), resultOf("stray"), said,
	}}
	each(t, func(t *testing.T, s *service) {
		body := s.sent(req)
		assertValid(t, s, body)
		assert.Regexp(t, `(?s)result of a.*no result.*result of c.*Two.*result of stray`, body.Raw)
		if s.path == chatProtocol.path {
			assertFields(t, fields{
				"messages.#.role":    `["system","user","assistant","user","assistant","user","assistant","tool","tool","tool","assistant","user","assistant","user","assistant","user"]`,
				"messages.0.content": quote("Rules.\n\nA skill."),
			}, body)
		}
	})
}

func TestQuirksOfAServerAreLearnt(t *testing.T) {
	req := providers.Request{
		System:   []string{"Rules."},
		Tools:    []events.ToolSpec{{Name: "f", Parameters: json.RawMessage(`{"properties":{"$top":{}}}`)}},
		Messages: []events.Message{user("Hi"), calling("call_1", "call_2"), resultOf("call_1"), resultOf("call_2")},
	}
	hasShortIDs := func(body gjson.Result) {
		for _, result := range body.Get(`messages.#(role=="tool")#.tool_call_id`).Array() {
			assert.Regexp(t, `^[a-zA-Z0-9]{9}$`, result.Str)
		}
	}
	hasShortIDs(serve(t, chat.with("mistral-large-latest"), true).sent(req))
	for message, check := range map[string]func(gjson.Result){
		"Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.": hasShortIDs,
		"System role not supported": func(body gjson.Result) {
			assertFields(t, fields{"messages.0": `{"role":"user","content":"Rules.\n\nHi"}`}, body)
		},
		"tools.0.custom.input_schema.properties: Property keys should match pattern": func(body gjson.Result) {
			assert.True(t, body.Get("tools.0.function.parameters.properties._top").Exists())
		},
	} {
		s := serve(t, chat, true)
		s.reply(sends(http.StatusBadRequest, refusal(message)), s.says(turn{text: "Hello."}))
		_, err := s.generate(req)
		require.NoError(t, err, message)
		assertValid(t, s, s.last().body)
		check(s.last().body)
		check(s.sent(req))

		s = serve(t, chat, true)
		s.reply(sends(http.StatusBadRequest, refusal(message)))
		_, err = s.generate(req)
		require.ErrorContains(t, err, message)
		assert.Len(t, s.requests(), 2, "each workaround is tried once")
	}
}

func TestARequestIsNotSentAgainOnceACallHasStreamed(t *testing.T) {
	s := serve(t, chat, true)
	begun := chatDelta(`{"tool_calls":[{"index":0,"id":"a","function":{"name":"f","arguments":"{\"a"}}]}`)
	s.reply(streams(begun, `{"error":{"code":400,"message":"Invalid image."}}`), s.says(busyTurn))
	_, err := s.generate(fromTool(picture))
	require.ErrorContains(t, err, "Invalid image")
	assert.Len(t, s.requests(), 1)
}

func TestRefusedNamesAreMappedThereAndBack(t *testing.T) {
	const (
		schema = `{"type":"object","required":["$filter"],"$defs":{"row":{"properties":{"a b":{"type":"integer"}}}},"properties":{
			"$filter":{"type":"string"},"_filter":{"type":"string"},"same":{"$ref":"#/properties/$filter"},
			"rows":{"type":"array","items":{"anyOf":[{"$ref":"#/$defs/row"}]}},"free":{"type":"object"}}}`
		own  = `{"$filter":"x","_filter":"y","rows":[{"a b":12345678901234567891}],"free":{"a_b":1,"$filter":2}}`
		sent = `{"_filter_2":"x","_filter":"y","rows":[{"a_b":12345678901234567891}],"free":{"a_b":1,"$filter":2}}`
	)
	tools := []events.ToolSpec{{Name: "odata.query", Parameters: json.RawMessage(schema)}, {Name: "odata_query"}}
	for _, v := range []vendor{claude, google, chat.with("anthropic/claude-opus-5")} {
		s := serve(t, v, true)
		s.reply(s.says(turn{reasoning: "Hm.", calls: []call{{"a", "odata_query_2", sent}}}))
		res, err := s.generate(providers.Request{Tools: tools})
		require.NoError(t, err)
		assert.Equal(t, []string{"odata.query(" + own + ")"}, written(res.ToolCalls))
		assert.Equal(t, []string{"odata.query(" + sent + ")"}, s.streamedCalls())
		offered := s.last().body.Get("tools.0.[function.parameters,input_schema,functionDeclarations.0.parametersJsonSchema].0")
		assertFields(t, fields{
			"properties.@keys": `["_filter_2","_filter","same","rows","free"]`, "required": `["_filter_2"]`,
			"properties.same.$ref": `"#/properties/_filter_2"`, "$defs.row.properties.@keys": `["a_b"]`,
		}, offered)

		body := s.sent(providers.Request{Tools: tools, Messages: answered(stored(t, res))})
		assertValid(t, s, body)
		assert.Contains(t, strings.ReplaceAll(body.Raw, `\"`, `"`), sent)
		assert.Contains(t, body.Raw, signature)
		assert.NotContains(t, body.Raw, "odata.query")
	}
}
