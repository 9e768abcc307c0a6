package skills

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestALookalikeOfASubjectIsRefusedWithTheFix(t *testing.T) {
	for subject, want := range map[string]string{
		"https://example.com/hook": "is a URL", "HTTP://localhost:8080": "is a URL", "nats://localhost:4222/shop.done": "is a URL",
		"hooks.example.com/services/T1": "is a URL", "localhost:8080": "is a URL", "10.0.0.1:80": "is a URL", "mailto:ann@example.com": "is a URL",
		"www.example.com": "is a URL", "/v1/hooks/shop": "is a path", "./out.json": "is a path", "ann.lee@example.com": "is an email address",
		"#alerts": "is a channel", "${REPLY}": "has a variable", "shop.#": "wildcard of MQTT", "shop/+/paid": "wildcard of MQTT", "shop.a,shop.b": "is a list",
		"shop.orders.created": "", "com.github.issues": "", "orders:v1.new": "", "sensors.eu.temp/c2.x": "", "shop/paid": "", "10.0.0.1.up": "", "c++.built": "",
	} {
		for key, trigger := range map[string]Trigger{
			"event": {Type: TriggerEvent, Event: subject},
			"reply": {Type: TriggerSchedule, Cron: "@daily", Reply: subject},
		} {
			_, at, err := CompileTrigger(trigger)
			if want == "" {
				assert.NoError(t, err, subject)
			} else if assert.ErrorContains(t, err, want, subject) {
				assert.Equal(t, key, at)
			}
		}
	}
	_, _, err := CompileTrigger(Trigger{Type: TriggerEvent, Event: "a", Reply: "keel.prompt.other.x"})
	assert.NoError(t, err)
}

func TestPerCauseHasBounds(t *testing.T) {
	for _, n := range []int{-1, 10_001} {
		_, key, err := CompileTrigger(Trigger{Type: TriggerEvent, Event: "a", PerCause: n})
		assert.ErrorContains(t, err, "from 1 to 10000")
		assert.Equal(t, "per_cause", key)
	}
}

func TestTicks(t *testing.T) {
	for _, c := range []struct {
		cron, zone string
		ticks      []string // The first is where to begin.
	}{
		{"30 1 * * *", "America/New_York", []string{"2026-10-31T12:00:00Z", "2026-11-01T05:30:00Z", "2026-11-02T06:30:00Z"}},
		{"30 2 * * *", "America/New_York", []string{"2026-03-07T12:00:00Z", "2026-03-08T07:30:00Z", "2026-03-09T06:30:00Z"}},
		{"30 2 * * *", "Europe/Paris", []string{"2026-03-28T12:00:00Z", "2026-03-29T01:30:00Z", "2026-03-30T00:30:00Z"}},
		{"0 * * * *", "America/New_York", []string{"2026-11-01T04:30:00Z", "2026-11-01T05:00:00Z", "2026-11-01T06:00:00Z"}},
		{"0 9 * * 6-7", "", []string{"2026-01-01T00:00:00Z", "2026-01-03T09:00:00Z", "2026-01-04T09:00:00Z", "2026-01-10T09:00:00Z"}},
	} {
		compiled, _, err := CompileTrigger(Trigger{Type: TriggerSchedule, Cron: c.cron, Timezone: c.zone})
		require.NoError(t, err)
		at, err := time.Parse(time.RFC3339, c.ticks[0])
		require.NoError(t, err)
		for _, want := range c.ticks[1:] {
			at = compiled.Schedule.Next(at)
			assert.Equal(t, want, at.UTC().Format(time.RFC3339), "%s in %s", c.cron, c.zone)
		}
	}
}

func TestSundayAsSeven(t *testing.T) {
	for written, want := range map[string]string{"7": "0", "5-7": "5,6,0", "1-7/2": "1,3,5,0", "2-7/2,1": "2,4,6,1", "*/7": "*/7", "mon": "mon"} {
		assert.Equal(t, want, sundayAsZero(written))
	}
}
