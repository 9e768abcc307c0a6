package conformance_test

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/events"
)

// turn is an answer that each protocol can put in its own words. All report
// 100 tokens in, 60 of them cached, and 20 out.
type turn struct {
	text string
	// reasoning is signed with signature.
	reasoning string
	calls     []call
	// finish is stop if empty, even after calls.
	finish events.Finish
}

type call struct{ id, name, arguments string }

const signature = "c2lnbmVkK3JlYXNvbmluZw=="

type protocol struct {
	path   string
	events func(turn) []string
	whole  func(turn) string
	// trailing is how many events follow the one that completes an answer.
	trailing int
	// overloaded is an event that reports a transient failure.
	overloaded string
}

func (t turn) reason(stop, length, filtered string) string {
	return cmp.Or(map[events.Finish]string{events.FinishLength: length, events.FinishFiltered: filtered}[t.finish], stop)
}

func halves(s string) []string { return []string{quote(s[:len(s)/2]), quote(s[len(s)/2:])} }

func list(items []string) string { return "[" + strings.Join(items, ",") + "]" }

const chatUsage = `"usage":{"prompt_tokens":100,"completion_tokens":20,"prompt_tokens_details":{"cached_tokens":60}}`

func chatDelta(delta string) string { return `{"choices":[{"index":0,"delta":` + delta + `}]}` }

func chatFinish(reason string) string {
	return `{"choices":[{"index":0,"delta":{},"finish_reason":"` + reason + `"}]}`
}

func chatReasoning(t turn) string {
	if t.reasoning == "" {
		return `"role":"assistant"`
	}
	return fmt.Sprintf(`"reasoning_content":%q,"reasoning_details":[{"type":"reasoning.encrypted","data":%q}]`, t.reasoning, signature)
}

var chatProtocol = protocol{
	path:       "/chat/completions",
	trailing:   2,
	overloaded: `{"error":{"code":503,"message":"Overloaded"}}`,
	events: func(t turn) []string {
		frames := []string{chatDelta("{" + chatReasoning(t) + "}")}
		for _, half := range halves(t.text) {
			frames = append(frames, chatDelta(`{"content":`+half+`}`))
		}
		for i, c := range t.calls {
			frames = append(frames, chatDelta(fmt.Sprintf(`{"tool_calls":[{"index":%d,"id":%q,"function":{"name":%q}}]}`, i, c.id, c.name)))
			for _, half := range halves(c.arguments) {
				frames = append(frames, chatDelta(fmt.Sprintf(`{"tool_calls":[{"index":%d,"function":{"arguments":%s}}]}`, i, half)))
			}
		}
		return append(frames, chatFinish(t.reason("stop", "length", "content_filter")), `{"choices":[],`+chatUsage+`}`, "[DONE]")
	},
	whole: func(t turn) string {
		var calls []string
		for _, c := range t.calls {
			calls = append(calls, fmt.Sprintf(`{"id":%q,"function":{"name":%q,"arguments":%q}}`, c.id, c.name, c.arguments))
		}
		return fmt.Sprintf(`{"choices":[{"message":{%s,"content":%q,"tool_calls":%s},"finish_reason":%q}],%s}`,
			chatReasoning(t), t.text, list(calls), t.reason("stop", "length", "content_filter"), chatUsage)
	},
}

func responsesItems(t turn) (items []string) {
	if t.reasoning != "" {
		items = append(items, fmt.Sprintf(`{"type":"reasoning","id":"rs_1","summary":[{"type":"summary_text","text":%q}],"encrypted_content":%q}`, t.reasoning, signature))
	}
	if t.text != "" {
		items = append(items, fmt.Sprintf(`{"type":"message","id":"msg_1","role":"assistant","phase":"commentary","content":[{"type":"output_text","text":%q}]}`, t.text))
	}
	for i, c := range t.calls {
		items = append(items, fmt.Sprintf(`{"type":"function_call","id":"fc_%d","call_id":%q,"name":%q,"arguments":%q}`, i, c.id, c.name, c.arguments))
	}
	return items
}

func responsesWhole(t turn) string {
	return fmt.Sprintf(`{"status":%q,"error":null,"incomplete_details":{"reason":%q},"output":%s,`+
		`"usage":{"input_tokens":100,"output_tokens":20,"input_tokens_details":{"cached_tokens":60}}}`,
		t.reason("completed", "incomplete", "incomplete"), t.reason("", "max_output_tokens", "content_filter"), list(responsesItems(t)))
}

var responsesProtocol = protocol{
	path:       "/responses",
	overloaded: `{"type":"error","code":"server_error","message":"Overloaded"}`,
	whole:      responsesWhole,
	events: func(t turn) []string {
		frames := []string{`{"type":"response.reasoning_summary_text.delta","delta":` + quote(t.reasoning) + `}`}
		for _, half := range halves(t.text) {
			frames = append(frames, `{"type":"response.output_text.delta","delta":`+half+`}`)
		}
		for i, item := range responsesItems(t) {
			frames = append(frames, fmt.Sprintf(`{"type":"response.output_item.done","output_index":%d,"item":%s}`, i, item))
		}
		final := strings.ReplaceAll(responsesWhole(t), signature, "another-copy")
		return append(frames, fmt.Sprintf(`{"type":"response.%s","response":%s}`, t.reason("completed", "incomplete", "incomplete"), final))
	},
}

var anthropicProtocol = protocol{
	path:       "/v1/messages",
	trailing:   1,
	overloaded: `{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}`,
	events: func(t turn) []string {
		frames := []string{`{"type":"message_start","message":{"content":[],"usage":{"input_tokens":40,"cache_read_input_tokens":60,"output_tokens":1}}}`}
		index := 0
		block := func(start, field, value string, more ...string) {
			frames = append(frames, fmt.Sprintf(`{"type":"content_block_start","index":%d,"content_block":%s}`, index, start))
			parts := halves(value)
			for _, delta := range append([]string{quote(field) + ":" + parts[0], quote(field) + ":" + parts[1]}, more...) {
				frames = append(frames, fmt.Sprintf(`{"type":"content_block_delta","index":%d,"delta":{%s}}`, index, delta))
			}
			index++
		}
		if t.reasoning != "" {
			block(`{"type":"thinking","thinking":""}`, "thinking", t.reasoning, `"signature":`+quote(signature))
		}
		block(`{"type":"text","text":""}`, "text", t.text)
		for _, c := range t.calls {
			block(fmt.Sprintf(`{"type":"tool_use","id":%q,"name":%q,"input":{}}`, c.id, c.name), "partial_json", c.arguments)
		}
		return append(frames,
			fmt.Sprintf(`{"type":"message_delta","delta":{"stop_reason":%q},"usage":{"output_tokens":20}}`, t.reason("end_turn", "max_tokens", "refusal")),
			`{"type":"message_stop"}`)
	},
	whole: func(t turn) string {
		var blocks []string
		if t.reasoning != "" {
			blocks = append(blocks, fmt.Sprintf(`{"type":"thinking","thinking":%q,"signature":%q}`, t.reasoning, signature))
		}
		blocks = append(blocks, fmt.Sprintf(`{"type":"text","text":%q}`, t.text))
		for _, c := range t.calls {
			blocks = append(blocks, fmt.Sprintf(`{"type":"tool_use","id":%q,"name":%q,"input":%s}`, c.id, c.name, events.NewToolCall("", "", c.arguments).Arguments))
		}
		return fmt.Sprintf(`{"type":"message","content":%s,"stop_reason":%q,"usage":{"input_tokens":40,"cache_read_input_tokens":60,"output_tokens":20}}`,
			list(blocks), t.reason("end_turn", "max_tokens", "refusal"))
	},
}

func geminiParts(t turn) (parts []string) {
	if t.reasoning != "" {
		parts = append(parts, fmt.Sprintf(`{"text":%q,"thought":true}`, t.reasoning))
	}
	for _, half := range halves(t.text) {
		parts = append(parts, `{"text":`+half+`}`)
	}
	for i, c := range t.calls {
		made := events.NewToolCall(c.id, c.name, c.arguments)
		if made.RawArguments != "" {
			continue // Gemini sends only whole calls
		}
		part := fmt.Sprintf(`"functionCall":{"id":%q,"name":%q,"args":%s}`, c.id, c.name, made.Arguments)
		if i == 0 {
			part += `,"thoughtSignature":` + quote(signature)
		}
		parts = append(parts, "{"+part+"}")
	}
	return parts
}

func geminiEnd(t turn, parts []string) string {
	return fmt.Sprintf(`{"candidates":[{"content":{"role":"model","parts":%s},"finishReason":%q}],`+
		`"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":60,"candidatesTokenCount":15,"thoughtsTokenCount":5}}`,
		list(parts), t.reason("STOP", "MAX_TOKENS", "SAFETY"))
}

var geminiProtocol = protocol{
	path:       "/v1beta/models/",
	overloaded: `{"error":{"code":503,"message":"Overloaded","status":"UNAVAILABLE"}}`,
	whole:      func(t turn) string { return geminiEnd(t, geminiParts(t)) },
	events: func(t turn) (frames []string) {
		for _, part := range geminiParts(t) {
			frames = append(frames, `{"candidates":[{"content":{"role":"model","parts":[`+part+`]}}]}`)
		}
		return append(frames, geminiEnd(t, nil))
	},
}
