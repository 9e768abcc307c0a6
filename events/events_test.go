package events_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestAnEventIsAValidCloudEvent(t *testing.T) {
	e := events.Event{
		Ref:      events.Ref{Agent: "support", Session: "Zoë's <chat>", Run: "r_1"},
		Sequence: events.Sequence{Number: 4}, Step: 1, Time: time.Date(2026, 12, 25, 9, 0, 0, 0, time.UTC), ParentRun: "r_0",
		Data: events.NewToolCall("c1", "refund", `{"id": 12345678901234567890}`),
	}
	body, err := json.Marshal(e)
	require.NoError(t, err)
	assert.JSONEq(t, `{
		"specversion": "1.0", "id": "r_1-00000004", "source": "/keel/runs/r_1", "type": "tool.call",
		"time": "2026-12-25T09:00:00Z", "datacontenttype": "application/json",
		"agent": "support", "session": "Zoë's <chat>", "run": "r_1", "step": 1, "sequence": "00000004", "parentrun": "r_0",
		"data": {"call_id": "c1", "name": "refund", "arguments": {"id": 12345678901234567890}}}`, string(body))

	var ce event.Event
	require.NoError(t, json.Unmarshal(body, &ce))
	require.NoError(t, ce.Validate())
	var back events.Event
	require.NoError(t, json.Unmarshal(body, &back))
	assert.Equal(t, e, back)
}

func TestUnknownTypesAndFieldsAreTolerated(t *testing.T) {
	var e events.Event
	const envelope = `{"specversion":"1.0","id":"x","source":"/s","sequence":"00000002.000003","later":"yes",`
	require.NoError(t, json.Unmarshal([]byte(envelope+`"type":"moon.rose","data":{"a":1}}`), &e))
	assert.Equal(t, events.Raw{Kind: "moon.rose", JSON: []byte(`{"a":1}`)}, e.Data)
	assert.Equal(t, events.Sequence{Number: 2, Chunk: 3}, e.Sequence)

	require.NoError(t, json.Unmarshal([]byte(envelope+`"type":"run.ended","data":{"status":"asleep","new":1}}`), &e))
	assert.Equal(t, events.RunEnded{Status: "asleep"}, e.Data)
}

func TestNewToolCall(t *testing.T) {
	deep := strings.Repeat(`{"a":`, 65) + "1" + strings.Repeat("}", 65)
	for written, want := range map[string][2]string{
		"": {"{}", ""}, "null": {"{}", ""}, "\t" + `{"a": 1}`: {`{"a":1}`, ""}, `{"a":`: {"{}", `{"a":`}, "[1]": {"{}", "[1]"}, deep: {"{}", deep},
	} {
		call := events.NewToolCall("id", "tool", written)
		assert.Equal(t, want, [2]string{string(call.Arguments), call.RawArguments}, written)
	}
}

func TestPriceCountsCachedTokensOnce(t *testing.T) {
	usage := events.Usage{Input: 1_000_000, Cached: 500_000, CacheWrite: 100_000, Output: 1_000_000}
	assert.InDelta(t, 0.4*3+0.5*0.3+0.1*3.75+15, events.Price{Input: 3, Output: 15, Cached: 0.3, CacheWrite: 3.75}.Of(usage), 1e-9)
	assert.InDelta(t, 18, events.Price{Input: 3, Output: 15}.Of(usage), 1e-9)
}

func TestParsePrompt(t *testing.T) {
	const ce = `{"specversion":"1.0","id":"e1","source":"/shop","type":"t",`
	for name, c := range map[string]struct {
		body string
		want events.Prompt
	}{
		"text":                     {"hello", events.Prompt{Text: "hello"}},
		"text with a BOM":          {"\uFEFFこんにちは", events.Prompt{Text: "こんにちは"}},
		"UTF-16":                   {"\xff\xfeh\x00i\x00", events.Prompt{Text: "hi"}},
		"fields":                   {`{"text":"hi","id":"1","session":"s","model":"m"}`, events.Prompt{Text: "hi", ID: "1", Session: "s", Model: "m"}},
		"numbers as names":         {`{"text":"hi","id":12345678901234567890,"session":7}`, events.Prompt{Text: "hi", ID: "12345678901234567890", Session: "7"}},
		"nulls":                    {`{"text":"hi","id":null,"state":null}`, events.Prompt{Text: "hi"}},
		"JSON with no text":        {`{"id":"1","session":"s"}`, events.Prompt{Text: `{"id":"1","session":"s"}`}},
		"broken JSON":              {`{"text":`, events.Prompt{Text: `{"text":`}},
		"an event with a string":   {ce + `"data":"hi"}`, events.Prompt{Text: "hi", ID: "e1"}},
		"an event with plain text": {ce + `"datacontenttype":"text/plain","data":"\"hi\""}`, events.Prompt{Text: `"hi"`, ID: "e1"}},
		"an event in base64":       {ce + `"data_base64":"aGk="}`, events.Prompt{Text: "hi", ID: "e1"}},
		"an event with fields":     {ce + `"data":{"text":"hi","id":"own"}}`, events.Prompt{Text: "hi", ID: "own"}},
		"an event with other data": {ce + `"data":{"order":7}}`, events.Prompt{Text: `{"order":7}`, ID: "e1"}},
		"a trigger's reply": {ce + `"triggerdepth":3,"data":"hi"}`, events.Prompt{Text: "hi", ID: "e1", PromptOptions: events.PromptOptions{
			Trigger: &events.Cause{EventID: "e1", Depth: 3},
		}}},
		"no tools": {`{"text":"hi","tools":[]}`, events.Prompt{Text: "hi", PromptOptions: events.PromptOptions{Tools: []string{}}}},
		"only an attachment": {`{"text":"","attachments":[{"data":"R0lGODlh"}]}`, events.Prompt{PromptOptions: events.PromptOptions{
			Attachments: []events.Attachment{{MediaType: "image/gif", Data: []byte("GIF89a")}},
		}}},
	} {
		got, err := events.ParsePrompt([]byte(c.body))
		require.NoError(t, err, name)
		assert.Equal(t, c.want, got, name)
	}
}

func TestParsePromptNamesTheFault(t *testing.T) {
	for body, want := range map[string]string{
		"":                                      "empty",
		"\r\n":                                  "empty",
		`{"text":""}`:                           "empty",
		"\x89PNG\x00":                           "not UTF-8",
		`{"text":"a\u0000"}`:                    "binary",
		strings.Repeat("x", 512<<10+1):          "512 KiB",
		`{"text":5}`:                            `"text" must be a string`,
		`{"text":"a","tools":"ls"}`:             `"tools" must be a list`,
		`{"text":"a","tools":["["]}`:            "glob",
		`{"text":"a","state":[1]}`:              `"state" must be an object`,
		`{"text":"a","attachments":[{}]}`:       "attachment 1 is empty",
		`{"specversion":"9","data":"a"}`:        "not a valid CloudEvent",
		`{"specversion":"1.0","data_base64":1}`: "not a valid CloudEvent",
		`{"text":"a","attachments":["!!!!"]}`:   "base64",
	} {
		_, err := events.ParsePrompt([]byte(body))
		assert.ErrorContains(t, err, want, body[:min(len(body), 50)])
	}
	p, err := events.ParsePrompt([]byte(`{"text":5,"session":"s","id":"1"}`))
	require.Error(t, err)
	assert.Equal(t, events.Prompt{Session: "s", ID: "1"}, p, "the refusal still reaches its session")
}

func TestWhatIsNoEventIsRefused(t *testing.T) {
	for body, fault := range map[string]string{
		`{"type":"moon.rose","sequence":"1","data":{"a`: "not JSON",
		`["step.end"]`:                  "no type",
		`{"type":7,"sequence":"1"}`:     "no type",
		`{"type":"step.end","data":{}}`: "not a position in a run",
		`{"type":"step.end","sequence":"1","time":"noon","data":{}}`: "noon",
		`{"type":"step.end","sequence":"1","data":[]}`:               "decode step.end",
	} {
		assert.ErrorContains(t, new(events.Event).UnmarshalJSON([]byte(body)), fault, body)
	}
}

func BenchmarkDecodeAChunk(b *testing.B) {
	body, err := json.Marshal(events.Event{
		Ref: events.RefOf("support", "", "1"), Sequence: events.Sequence{Number: 2, Chunk: 9}, Step: 1, Time: time.Now(),
		Data: events.LLMChunk{Attempt: 1, Text: "a few words"},
	})
	require.NoError(b, err)
	b.ReportAllocs()
	for b.Loop() {
		require.NoError(b, new(events.Event).UnmarshalJSON(body))
	}
}
