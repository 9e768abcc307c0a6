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
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/settings"
)

type fields map[string]string

// assertFields compares the JSON at some paths. An empty value means absent.
func assertFields(t *testing.T, want fields, body gjson.Result) {
	t.Helper()
	for path, value := range want {
		if got := body.Get(path); value == "" {
			assert.False(t, got.Exists(), "%s in %s", path, body)
		} else {
			assert.JSONEq(t, value, got.Raw, "%s in %s", path, body)
		}
	}
}

func TestOptions(t *testing.T) {
	const safety = `[{"category":"HARM_CATEGORY_HATE_SPEECH","threshold":"BLOCK_NONE"}]`
	for _, c := range []struct {
		vendor
		options string
		want    fields
	}{
		{chat, `{"reasoning_effort":"low"}`, fields{"reasoning_effort": `"low"`}},
		{deepSeek, `{"thinking":false}`, fields{"thinking": `{"type":"disabled"}`}},
		{qwen, `{"thinking":true,"thinking_budget":50,"search":true}`, fields{"enable_thinking": "true", "thinking_budget": "50", "enable_search": "true"}},
		{qwen, `{"thinking_budget":50}`, fields{"enable_thinking": "true", "thinking_budget": "50"}},
		{responses, `{"reasoning_effort":"high","reasoning_summary":"auto","web_search":true}`, fields{"reasoning": `{"effort":"high","summary":"auto"}`, "tools": `[{"type":"web_search"}]`}},
		{claude.with("claude-opus-5-5"), `{"thinking":true,"effort":"max","speed":"fast"}`, fields{"thinking.type": `"adaptive"`, "output_config": `{"effort":"max"}`, "speed": `"fast"`}},
		{claude, `{}`, fields{"thinking": `{"type":"adaptive","display":"summarized"}`}},
		{claude.with("claude-opus-4-8"), `{}`, fields{"thinking": ""}},
		{claude.with("claude-haiku-5-5"), `{"thinking":false,"effort":"high"}`, fields{"thinking": `{"type":"disabled"}`}},
		{claude, `{"thinking":"between_tools"}`, fields{"thinking": `{"type":"between_tools"}`}},
		{claude.with("claude-sonnet-5"), `{"thinking":false}`, fields{"thinking": `{"type":"disabled"}`, "output_config": ""}},
		{claude.with("claude-haiku-4-5"), `{"thinking":true}`, fields{"thinking": `{"type":"enabled","budget_tokens":8192}`}},
		{claude.with("claude-sonnet-4-20250514"), `{"thinking_budget":40000}`, fields{"thinking.budget_tokens": "40000", "max_tokens": "48192"}},
		{google, `{"top_k":5,"thinking_level":"low"}`, fields{"generationConfig": `{"topK":5,"thinkingConfig":{"thinkingLevel":"LOW","includeThoughts":true}}`}},
		{google, `{"thinking_budget":0}`, fields{"generationConfig.thinkingConfig": `{"thinkingBudget":0}`}},
		{google, `{"safety_settings":` + safety + `}`, fields{"safetySettings": safety}},
		{google, `{"safety_settings":{"hate_speech":"block_none"}}`, fields{"safetySettings": safety}},
		{google, `{"top_k":5,"extra":{"generationConfig":{"seed":1}}}`, fields{"generationConfig": `{"topK":5,"seed":1}`}},
		{chat, `{"extra":{"stream_options":null}}`, fields{"stream_options": ""}},
	} {
		t.Run(c.name+c.options, func(t *testing.T) {
			assertFields(t, c.want, serve(t, c.vendor, true).sent(providers.Request{Options: json.RawMessage(c.options)}))
		})
	}
}

func TestQwenThinksInAStream(t *testing.T) {
	s := serve(t, qwen, false)
	s.reply(streams(s.events(busyTurn)...))
	res, err := s.generate(providers.Request{Options: json.RawMessage(`{"thinking":true}`)})
	require.NoError(t, err)
	assertBusy(t, res)
	assertFields(t, fields{"stream": "true", "stream_options.include_usage": "true"}, s.last().body)
}

func TestExtraAddsToTheBody(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		body := s.sent(providers.Request{
			Tools:   []events.ToolSpec{{Name: "mine"}},
			Options: json.RawMessage(`{"extra":{"a.b":12345678901234567891,"tools":[{"search":{}}]}}`),
		})
		assert.Equal(t, "12345678901234567891", body.Get(`a\.b`).Raw)
		assertFields(t, fields{"tools.#": "2", "tools.1": `{"search":{}}`}, body)
	})
}

func TestSettingsThatCannotBeTaken(t *testing.T) {
	options := func(object string) providers.Request { return providers.Request{Options: json.RawMessage(object)} }
	for _, c := range []struct {
		vendor
		req  providers.Request
		says string
	}{
		{chat, options(`{"reasoning_efort":"low"}`), `did you mean "reasoning_effort"?`},
		{chat, options(`{"top_k":1}`), `unknown option "top_k": choose from extra, reasoning_effort`},
		{chat, options(`{"extra":[]}`), "option extra: must be an object"},
		{chat, options(`[]`), "options must be an object"},
		{chat, providers.Request{Temperature: new(2.5)}, "temperature"},
		{responses, options(`{"reasoning_effort":"huge"}`), `option reasoning_effort: "huge" is not one of none, minimal`},
		{responses, options(`{"web_search":null}`), "option web_search has no value"},
		{deepSeek, options(`{"search":true}`), `unknown option "search"`},
		{deepSeek, providers.Request{Temperature: new(1.0), Options: json.RawMessage(`{"thinking":true}`)}, "temperature"},
		{qwen, options(`{"thinking":1}`), "option thinking: 1 is not one of true, false"},
		{qwen, options(`{"thinking":false,"thinking_budget":9}`), "no effect"},
		{claude, providers.Request{Temperature: new(0.0)}, "temperature"},
		{claude, options(`{"thinking_budget":2000}`), "takes effort instead"},
		{claude.with("claude-haiku-4-5"), options(`{"thinking":"adaptive"}`), "not adaptive"},
		{claude.with("claude-haiku-4-5"), options(`{"thinking_budget":1.5}`), "at least 1024"},
		{claude.with("claude-haiku-4-5"), providers.Request{MaxOutputTokens: 2000, Options: json.RawMessage(`{"thinking_budget":2000}`)}, "less than max_output_tokens"},
		{claude, options(`{"thinking":false}`), "its lowest setting is between_tools"},
		{claude, options(`{"thinking":"between_tools","effort":"max"}`), "lower it to high"},
		{claude, providers.Request{MaxOutputTokens: 128_001}, "takes at most 128000"},
		{claude.with("claude-opus-5-5"), options(`{"thinking":false}`), "always thinks"},
		{claude.with("claude-fable-5-2"), options(`{"thinking":"between_tools"}`), "always thinks"},
		{claude.with("claude-opus-5"), options(`{"thinking":false,"effort":"xhigh"}`), "lower it to high"},
		{claude.with("claude-haiku-5-5"), options(`{"thinking":"between_tools"}`), "takes false"},
		{claude.with("claude-haiku-4-5-20251001"), options(`{"effort":"low"}`), "does not take it"},
		{claude.with("claude-opus-4-6"), options(`{"effort":"xhigh"}`), "choose from low, medium, high, max"},
		{claude, options(`{"speed":"fast"}`), "does not take fast"},
		{claude.with("claude-sonnet-5-6"), options(`{"thinking":"between_tools"}`), "always thinks"},
		{claude.with("claude-opus-4-7"), options(`{"speed":"fast"}`), "does not take fast"},
		{responses, options(`{"reasoning_effort":"none"}`), "does not take none; choose from low"},
		{responses, providers.Request{Temperature: new(0.2)}, "always reasons"},
		{responses, providers.Request{MaxOutputTokens: 5}, "at least 16"},
		{responses.with("gpt-6-luna"), providers.Request{Temperature: new(0.2)}, "set the option reasoning_effort to none"},
		{responses.with("gpt-4.1"), options(`{"reasoning_effort":"low"}`), "does not take it"},
		{chat.with("gpt-6.2-sol"), options(`{"reasoning_effort":"minimal"}`), "does not take minimal"},
		{google, options(`{"thinking_level":"minimal"}`), "choose from low, medium, high"},
		{google, options(`{"thinking_budget":1,"thinking_level":"low"}`), "cannot both"},
		{google.with("gemini-2.5-flash"), options(`{"thinking_level":"low"}`), "takes thinking_budget"},
		{google, options(`{"safety_settings":{"rudeness":"off"}}`), "HARASSMENT"},
		{google, options(`{"safety_settings":[{"category":"harassment"}]}`), "needs a category and a threshold"},
	} {
		t.Run(c.name+" "+c.says, func(t *testing.T) {
			s := serve(t, c.vendor, false)
			c.req.Model = c.model
			require.ErrorContains(t, c.new(providers.Endpoint{}).Check(c.req), c.says)
			_, err := s.generate(c.req)
			require.ErrorContains(t, err, c.says)
			assert.Empty(t, s.requests())
		})
	}
}

func TestOpenAITakesNoToolsOverChatWhileReasoning(t *testing.T) {
	check := func(url, model, options string, tools ...events.ToolSpec) error {
		return chat.new(providers.Endpoint{BaseURL: url}).Check(providers.Request{Model: model, Options: json.RawMessage(options), Tools: tools})
	}
	tool := events.ToolSpec{Name: "f"}
	require.ErrorContains(t, check("", "gpt-6.2-sol", "{}", tool), "the type openai")
	require.ErrorContains(t, check("", "gpt-6-luna", "{}", tool), "reasoning_effort to none")
	require.ErrorContains(t, check("", "gpt-5.4", `{"reasoning_effort":"low"}`, tool), "reasoning_effort to none")
	assert.NoError(t, check("", "gpt-6.2-sol", "{}"))
	assert.NoError(t, check("", "gpt-6-luna", `{"reasoning_effort":"none"}`, tool))
	assert.NoError(t, check("", "gpt-5.5", "{}", tool))
	assert.NoError(t, check("http://127.0.0.1:4000", "gpt-6.2-sol", "{}", tool), "a gateway may translate it")

	failure := serve(t, chat, true).failure(sends(http.StatusBadRequest, refusal("To use function tools, use /v1/responses or set reasoning_effort to 'none'.")))
	assert.Contains(t, failure.Message, "the type openai")
}

func TestEndpointIsChecked(t *testing.T) {
	for _, v := range vendors {
		req := providers.Request{Model: v.model}
		assert.NoError(t, v.new(providers.Endpoint{APIKey: key + "\n"}).Check(req))
		assert.ErrorContains(t, v.new(providers.Endpoint{BaseURL: "localhost:8080"}).Check(req), "base_url")
		assert.ErrorContains(t, v.new(providers.Endpoint{APIKey: "two\nlines"}).Check(req), "api_key")
	}
}

func TestLimitsAndCaching(t *testing.T) {
	cacheKey, mark := quote(naming.Digest("session")), `{"type":"ephemeral"}`
	for _, c := range []struct {
		vendor
		want fields
	}{
		{chat, fields{"max_tokens": "99", "max_completion_tokens": "", "prompt_cache_key": "", "temperature": "0", "stream_options.include_usage": "true"}},
		{chat.with("gpt-4.1"), fields{"max_tokens": "", "max_completion_tokens": "99", "prompt_cache_key": cacheKey}},
		{deepSeek, fields{"max_tokens": "99", "prompt_cache_key": ""}},
		{responses.with("gpt-5.4"), fields{"max_output_tokens": "99", "prompt_cache_key": cacheKey, "temperature": "0", "store": "false", "include": `["reasoning.encrypted_content"]`}},
		{claude, fields{"max_tokens": "99", "cache_control": mark, "system.0.cache_control": "", "system.1.cache_control": mark}},
		{google, fields{"generationConfig": `{"maxOutputTokens":99,"temperature":0}`}},
	} {
		req := providers.Request{System: []string{"A", "B"}, MaxOutputTokens: 99, CacheKey: "session"}
		if c.name != claude.name {
			req.Temperature = new(0.0)
		}
		assertFields(t, c.want, serve(t, c.vendor, true).sent(req))
	}
}

func TestMergeSystem(t *testing.T) {
	req := providers.Request{System: []string{"Rules.", "", "Persona."}, Messages: []events.Message{user("One"), user("Two")}}
	each(t, func(t *testing.T, s *service) {
		if s.name == claude.name || s.name == google.name {
			assert.Subset(t, stringsIn(s.sent(req)), []string{"Rules.", "Persona."})
		}
		s.provider = s.new(providers.Endpoint{BaseURL: s.url, MergeSystem: true})
		body := s.sent(req)
		assert.Contains(t, stringsIn(body), "Rules.\n\nPersona.")
		if s.path == chatProtocol.path {
			assertFields(t, fields{"messages.#.role": `["system","user"]`}, body)
		}
	})
}

func TestMCPStyleSchema(t *testing.T) {
	schema := `{"$schema":"http://json-schema.org/draft-07/schema#","type":"object","additionalProperties":false,
		"properties":{"zebra":{"type":"integer","maximum":9223372036854775807},"$schema":{"$ref":"#/$defs/name"},"apple":true},
		"$defs":{"name":{"$schema":"http://json-schema.org/draft-07/schema#","type":["string","null"]}}}`
	each(t, func(t *testing.T, s *service) {
		body := s.sent(providers.Request{Tools: []events.ToolSpec{{Name: "f", Parameters: json.RawMessage(schema)}, {Name: "g"}}})
		assert.NotContains(t, body.Raw, "draft-07")
		property := `"$schema":{"$ref":"#/$defs/name"}`
		if s.name == claude.name || s.name == google.name {
			property = `"_schema":{"$ref":"#/$defs/name","description":"This is the parameter $schema."}`
		}
		assert.Contains(t, body.Raw, `"properties":{"zebra":{"maximum":9223372036854775807,"type":"integer"},`+property+`,"apple":true}`)
		assert.Contains(t, body.Raw, `"properties":{}`)
		if s.name == google.name {
			assertFields(t, fields{"parameters": "", "parametersJsonSchema.additionalProperties": "false"}, body.Get("tools.0.functionDeclarations.0"))
		}
	})
}

func TestToolSchemasThatServicesRefuse(t *testing.T) {
	const union = `"oneOf":[{"$ref":"#/$defs/cat"},{"properties":{"kind":{"const":"dog"},"name":{"minLength":1},"age":true}}]`
	const definitions = `"$defs":{"cat":{"properties":{"kind":{"const":"cat"},"age":true}}}`
	cases := map[string]fields{
		`{"properties":null,"required":null}`: {"@this": `{"type":"object","properties":{}}`},
		`{"properties":{"a":{"type":"array","default":null},"b":{"additionalProperties":{"type":["array","null"]}}}}`: {
			"properties.a": `{"type":"array","default":null,"items":{}}`, "properties.b.additionalProperties.items": "{}",
		},
		`{"properties":{"a":{"type":"array","items":[{"type":"array"},true],"additionalItems":false}}}`: {
			"properties.a": `{"type":"array","prefixItems":[{"type":"array","items":{}},true],"items":{}}`,
		},
		`{"$ref":"#/definitions/in","definitions":{"in":{"properties":{"a":{"$ref":"other.json"},"b":{"$ref":"#/nothing"}}}}}`: {
			"properties": `{"a":{},"b":{}}`, "$ref": "",
		},
		`{"type":"object","required":["a","a","b"],"properties":{"a":{"type":"Int","required":true,"minimum":1,"exclusiveMinimum":true}}}`: {
			"required": `["a","b"]`, "properties": `{"a":{"type":"integer","exclusiveMinimum":1},"b":{}}`,
		},
		`{"properties":{"a":{"type":"any","enum":[],"description":5},"b":{"pattern":"^(?!x)"},"c":{"pattern":"^x$"}}}`: {
			"properties": `{"a":{},"b":{"description":"It must match the pattern ^(?!x)"},"c":{"pattern":"^x$"}}`,
		},
		`{"x-order":1,"properties":{"x-a":{"type":"string","optional":true,"example":"e"},"b":{"$ref":"#/parts/b"}},"parts":{"b":{}}}`: {
			"@this": `{"type":"object","properties":{"x-a":{"type":"string","examples":["e"]},"b":{"$ref":"#/parts/b"}},"parts":{"b":{}}}`,
		},
		`{"description":"A pet.","properties":{"name":{"type":"string"}},` + union + "," + definitions + "}": {
			"oneOf":       "",
			"properties":  `{"name":{"type":"string"},"kind":{"anyOf":[{"const":"cat"},{"const":"dog"}]},"age":true}`,
			"description": quote("A pet.\n\nIt must also match this JSON Schema: {" + union + "}"),
		},
	}
	each(t, func(t *testing.T, s *service) {
		for schema, want := range cases {
			tool := s.sent(providers.Request{Tools: []events.ToolSpec{{Name: "f", Parameters: json.RawMessage(schema)}}}).Get("tools.0")
			assertFields(t, want, tool.Get("[function.parameters,parameters,input_schema,functionDeclarations.0.parametersJsonSchema].0"))
		}
	})
}

func TestOutputSchema(t *testing.T) {
	const (
		closed = `{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"],"additionalProperties":false}`
		nested = `{"type":"object","properties":{"a":{"type":"array","items":{"anyOf":[{"$ref":"#"},{"type":"null"}]}}},"required":["a"],"additionalProperties":false}`
		loose  = `{"type":"object","properties":{"n":{"type":"integer","minimum":1}}}`
	)
	for _, c := range []struct {
		vendor
		schema string
		tools  bool
		want   fields
	}{
		{chat, closed, false, fields{"response_format.json_schema.schema": closed, "response_format.json_schema.strict": "true"}},
		{chat, closed, true, fields{"response_format": ""}},
		{chat, `{"type":"array"}`, false, fields{"response_format": ""}},
		{chat.with("gpt-5"), loose, true, fields{"response_format.json_schema.schema": loose, "response_format.json_schema.strict": "false"}},
		{deepSeek, closed, false, fields{"response_format": `{"type":"json_object"}`}},
		{responses, closed, true, fields{"text.format.schema": closed, "text.format.strict": "true", "tools.0.strict": "false"}},
		{responses, nested, false, fields{"text.format.schema": nested, "text.format.strict": "true"}},
		{claude, nested, false, fields{"output_config": ""}},
		{claude, closed, true, fields{"output_config.format": `{"type":"json_schema","schema":` + closed + `}`}},
		{claude, loose, false, fields{"output_config.format.schema": strings.Replace(closed, `"required":["n"],`, "", 1)}},
		{claude.with("claude-sonnet-4-20250514"), closed, false, fields{"output_config": ""}},
		{claude, `{"type":"object"}`, false, fields{"output_config": ""}},
		{google, loose, true, fields{"generationConfig": `{"responseMimeType":"application/json","responseJsonSchema":` + loose + `}`}},
		{google.with("gemini-2.5-flash"), loose, true, fields{"generationConfig.responseJsonSchema": ""}},
	} {
		req := providers.Request{System: []string{"Answer in JSON."}, OutputSchema: json.RawMessage(c.schema)}
		if c.tools {
			req.Tools = []events.ToolSpec{{Name: "f"}}
		}
		assertFields(t, c.want, serve(t, c.vendor, false).sent(req))
	}
}

func TestOfflineProvidersCheckAsTheRealOnesDo(t *testing.T) {
	for _, c := range []struct {
		vendor
		offline func(providers.Endpoint) *settings.Offline
	}{{responses, settings.OfflineOpenAI}, {google, settings.OfflineGemini}} {
		for _, endpoint := range []providers.Endpoint{{}, {BaseURL: "localhost:8080"}} {
			for _, options := range []string{`{}`, `{"top_k":1}`, `{"web_search":true}`, `{"thinking_budget":1,"thinking_level":"low"}`} {
				req := providers.Request{Model: c.model, Options: json.RawMessage(options)}
				assert.Equal(t, c.new(endpoint).Check(req), c.offline(endpoint).Check(req), "%s %s", c.name, options)
			}
		}
		assert.Implements(t, (*providers.ImageGenerator)(nil), c.offline(providers.Endpoint{}))
		_, err := c.offline(providers.Endpoint{}).Generate(t.Context(), providers.Request{Model: c.model})
		assert.ErrorContains(t, err, "calls no model")
	}
}
