package trigger

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestALookalikeOfASubjectIsRefusedWithTheFix(t *testing.T) {
	for subject, want := range map[string]string{
		"https://example.com/hook": "is a URL", "HTTP://localhost:8080": "is a URL", "nats://localhost:4222/shop.done": "is a URL",
		"hooks.example.com/services/T1": "is a URL", "localhost:8080": "is a URL", "10.0.0.1:80": "is a URL", "mailto:ann@example.com": "is a URL",
		"www.example.com": "is a URL", "/v1/hooks/shop": "is a path", "./out.json": "is a path", "ann.lee@example.com": "is an email address",
		"#alerts": "is a channel", "${REPLY}": "has a variable", "shop.#": "wildcard of MQTT", "shop/+/paid": "wildcard of MQTT", "shop.a,shop.b": "is a list",
		"shop.orders.created": "", "com.github.issues": "", "orders:v1.new": "", "sensors.eu.temp/c2.x": "", "shop/paid": "", "10.0.0.1.up": "", "c++.built": "",
	} {
		for key, trigger := range map[string]Spec[string]{
			"event": {Type: typeEvent, Event: subject},
			"reply": {Type: typeSchedule, Cron: "@daily", Reply: subject},
		} {
			_, at, err := Compile(trigger)
			if want == "" {
				assert.NoError(t, err, subject)
			} else if assert.ErrorContains(t, err, want, subject) {
				assert.Equal(t, key, at)
			}
		}
	}
	_, _, err := Compile(Spec[string]{Type: typeEvent, Event: "a", Reply: "keel.prompt.other.x"})
	assert.NoError(t, err)
}

func TestPerCauseHasBounds(t *testing.T) {
	for _, n := range []int{-1, 10_001} {
		_, key, err := Compile(Spec[string]{Type: typeEvent, Event: "a", PerCause: n})
		assert.ErrorContains(t, err, "from 1 to 10000")
		assert.Equal(t, "per_cause", key)
	}
}

func TestABatchsDefaults(t *testing.T) {
	for written, want := range map[events.Batching]string{
		{}:                              "30s 5m0s 500",
		{Quiet: "1h"}:                   "1h0m0s 10h0m0s 500",
		{MaxWait: "1h", Max: 2}:         "1h0m0s 1h0m0s 2",
		{Quiet: "1s", MaxWait: "500ms"}: "1s 500ms 500",
	} {
		c, _, err := Compile(Spec[string]{Type: "event", Event: "a", Batch: &written})
		require.NoError(t, err)
		assert.Equal(t, want, fmt.Sprint(c.Batch.Quiet, c.Batch.MaxWait, c.Batch.Max))
	}
	_, key, _ := Compile(Spec[string]{Type: "schedule", Cron: "@daily", Batch: &events.Batching{}})
	assert.Equal(t, "batch", key)
}
