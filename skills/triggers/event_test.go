package triggers

import (
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/internal/trigger"
)

func TestEveryFormOfEvent(t *testing.T) {
	for name, c := range map[string]struct {
		header           nats.Header
		body, filter, id string
		shown            string
	}{
		"JSON":           {body: "{\n\"n\": 1, \"text\": \"<b>\"}", filter: "data.n == 1 && !has(event.id)", shown: `"data":{"n":1,"text":"<b>"}`},
		"text":           {body: "disk\nfull", filter: `data.contains("full") && subject == "a.b"`, shown: `"data":"disk\nfull"`},
		"declared text":  {header: nats.Header{"Content-Type": {"text/plain"}}, body: "12", filter: `data == "12"`, shown: `"data":"12"`},
		"nothing":        {filter: "data == null", shown: `"data":null`},
		"bytes":          {body: "\xff\x00", filter: `data == "/wA="`, shown: `"data_base64":"/wA="`},
		"headers":        {header: nats.Header{"X-Kind": {"a"}}, body: "1", filter: `headers["X-Kind"] == headers["x-kind"]`, shown: `"data":1`},
		"only like one":  {body: `{"specversion":"1.0"}`, filter: "has(data.specversion)", shown: `"data":{"specversion":"1.0"}`},
		"structured":     {body: `{"specversion":"1.0","id":"e1","time":"noon","data":{"n":1}}`, filter: `data.n == 1 && event.time == "noon"`, id: "e1", shown: `"event":{"id":"e1","specversion":"1.0","time":"noon"},"data":{"n":1}`},
		"base64 of JSON": {body: `{"specversion":"1.0","id":7,"data_base64":"eyJuIjoxfQ=="}`, filter: "data.n == 1", id: "7", shown: `"event":{"id":7,"specversion":"1.0"},"data":{"n":1}`},
		"binary": {
			header: nats.Header{"Ce-Specversion": {"1.0"}, "CE-ID": {"e%201"}}, body: `{"n":1}`, filter: `data.n == 1 && event.id == "e 1"`,
			id: "e 1", shown: `"event":{"id":"e 1","specversion":"1.0"},"data":{"n":1}`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := readEvent("S", bus.Msg{Subject: "a.b", Seq: 3, Header: c.header, Data: []byte(c.body)})
			w, err := compileWait(kv.Wait{Subject: "a.*", Filter: c.filter})
			require.NoError(t, err)
			passes, err := w.endedBy(e)
			require.NoError(t, err)
			assert.True(t, passes)
			assert.Equal(t, `{"subject":"a.b",`+c.shown+`}`, e.JSON())
			if c.id == "" {
				c.id = "S:3"
			}
			assert.Equal(t, c.id, e.id())
		})
	}
}

func TestCheckNamesTheKey(t *testing.T) {
	event := func(t skills.Trigger) skills.Trigger { return on("", "a.b", t).Trigger }
	subject := func(s string) skills.Trigger { return on("", s, skills.Trigger{}).Trigger }
	cron := func(line, zone string) skills.Trigger {
		return skills.Trigger{Type: skills.TriggerSchedule, Cron: line, Timezone: zone}
	}
	for want, triggers := range map[string][]skills.Trigger{
		"": {
			{}, subject("*.created"), subject("keel.run.>"), subject("keel.run.*.*.*.tool.call.refund"), subject("$KV.prices.>"),
			event(skills.Trigger{Start: "2026-01-31"}), cron("0 9 * * 5-7", "Asia/Kolkata"), cron("0 0 * * 7", ""), cron("@daily", ""),
		},
		"type":     {{Type: "webhook"}, {Event: "a.b"}},
		"patterns": {{Type: skills.TriggerIntent}},
		"event": {
			subject(""), subject("a..b"), subject("a b"), subject("a.>.b"), subject("a.b*"), subject(">"), subject("*.>"), subject("keel.>"),
			subject("keel.prompt.>"), subject("keel.run.*"), subject("keel.run.*.*.*.llm.chunk"), subject("keel.run.*.*.*.tool.call"),
		},
		"start":      {event(skills.Trigger{Start: "yesterday"})},
		"filter":     {event(skills.Trigger{Filter: "data.n >"}), event(skills.Trigger{Filter: "amount > 1"}), event(skills.Trigger{Filter: "1 + 1"})},
		"session":    {event(skills.Trigger{Session: "{{ data.id"})},
		"state":      {event(skills.Trigger{State: []byte(`{"a":["{{ nope }}"]}`)}), event(skills.Trigger{State: []byte(`"a"`)})},
		"reply":      {event(skills.Trigger{Reply: "a.*"}), event(skills.Trigger{Reply: "keel.log.x"}), event(skills.Trigger{Reply: "a.{{data.id}}"})},
		"agent":      {event(skills.Trigger{Agent: "a.b"})},
		"per_minute": {event(skills.Trigger{PerMinute: -1})},
		"cron":       {cron("", ""), cron("0 0 9 * * *", ""), cron("61 * * * *", ""), cron("0 0 30 2 *", ""), cron("TZ=x", ""), event(skills.Trigger{Cron: "@daily"})},
		"timezone":   {cron("@daily", "Mars/Olympus"), cron("@daily", "Local")},
	} {
		for _, spec := range triggers {
			_, key, err := trigger.Compile(trigger.Spec[skills.TriggerType](spec))
			assert.Equal(t, want, key, "%+v: %v", spec, err)
			assert.Equal(t, want == "", err == nil)
		}
	}
}
