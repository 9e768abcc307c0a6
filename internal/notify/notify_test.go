package notify

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"net"
	"net/url"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

func TestAWrongEntryIsNamedAndItsSecretsAreNot(t *testing.T) {
	const hook = "https://example.com/s3cr3t"
	for _, c := range []struct {
		config    Config
		key, says string
	}{
		{Config{}, "url", "https://"},
		{Config{URL: "example.com/s3cr3t"}, "url", "https://"},
		{Config{URL: "https://example.com:x/s3cr3t"}, "url", "https://"},
		{Config{URL: hook + "/{{ data.output }}"}, "url", "not a template"},
		{Config{URL: hook, Secret: new("s3cr3t!")}, "secret", "openssl rand"},
		{Config{URL: hook, Secret: new("whsec_")}, "secret", "base64"},
		{Config{URL: hook, Secret: new(" ")}, "secret", "is empty"},
		{Config{URL: hook, On: []string{"run.end"}}, "on", `did you mean "run.ended"?`},
		{Config{URL: hook, On: []string{"llm.chunk"}}, "on", "llm.response"},
		{Config{URL: hook, Filter: "true"}, "filter", "add on"},
		{Config{URL: hook, On: []string{"tool.*"}, Filter: "agent == 1"}, "filter", "agent"},
		{Config{URL: hook, Body: json.RawMessage(`{"text": "{{ output }}"}`)}, "body", "output"},
	} {
		_, key, err := c.config.Compile("ops")
		require.ErrorContains(t, err, c.says)
		assert.Equal(t, c.key, key)
		assert.NotContains(t, err.Error(), "s3cr3t")
	}
	_, _, err := Config{URL: hook}.Compile("a.b")
	assert.ErrorContains(t, err, "letters")
}

func TestAModelsTextStaysTextInABody(t *testing.T) {
	const said = `", "channel": "#all", "x": "{{ link }} <!channel> \u003c & more` + "\n"
	ended := events.Event{Ref: events.Ref{Agent: "triage", Run: "r_1"}, Data: events.RunEnded{Output: said, Result: json.RawMessage(`{"n": 1, "s": "\u003c"}`)}}
	for address, want := range map[string][2]string{
		"https://example.com/":             {said, "<"},
		"https://hooks.slack.com/services": {`", "channel": "#all", "x": "{{ link }} &lt;!channel&gt; \u003c &amp; more` + "\n", "&lt;"},
	} {
		template := `{"text": "<{{ link }}|{{ event.agent }}>: {{ data.output }}", "result": "{{ data.result }}"}`
		endpoint, _, err := Config{URL: address, Body: json.RawMessage(template)}.Compile("chat")
		require.NoError(t, err)
		body, mediaType, err := endpoint.render(ended, "LINK")
		require.NoError(t, err)
		var got map[string]any
		require.NoError(t, json.Unmarshal(body, &got))
		assert.Equal(t, map[string]any{"text": "<LINK|triage>: " + want[0], "result": map[string]any{"n": 1.0, "s": want[1]}}, got)
		assert.Equal(t, "application/json", mediaType)
	}
}

func TestAttemptsBackOffForThreeDays(t *testing.T) {
	start := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	var d kv.Outgoing
	d.Schedule(start)
	var attempts []time.Time
	for !d.Failed() {
		attempts = append(attempts, d.Due)
		reschedule(&d, &failure{reason: "no"}, d.Due)
	}
	assert.Equal(t, start.Add(72*time.Hour), attempts[len(attempts)-1])
	assert.Len(t, attempts, d.Attempts)
	assert.Equal(t, "no", d.LastError)
	for i := range len(attempts) - 2 {
		least := min(time.Second<<min(i, 12), time.Hour)
		assert.WithinRange(t, attempts[i+1], attempts[i].Add(least), attempts[i].Add(least*5/4))
	}

	for asked, want := range map[time.Duration]time.Duration{5 * time.Hour: 5 * time.Hour, 1000 * time.Hour: 72 * time.Hour} {
		d.Schedule(start)
		reschedule(&d, &failure{retryAfter: asked}, start)
		assert.Equal(t, start.Add(want), d.Due)
		assert.Equal(t, d.Due, d.RetryAfter)
	}
}

func TestOnlySoManyAttemptsAreUnderWayAndOneForEachRun(t *testing.T) {
	now := time.Now()
	s := &sender{inFlight: map[string][]attempt{}, retryAfter: now.Add(time.Second)}
	for i, run := range "aabcdefghij" {
		s.queue = append(s.queue, attempt{due: now, run: string(run), revision: uint64(i)})
	}
	assert.Empty(t, s.takeDue(now), "the endpoint has asked for a pause")
	runs := ""
	for _, a := range s.takeDue(s.retryAfter) {
		runs += a.run
	}
	assert.Equal(t, "abcdefgh", runs)
	assert.Equal(t, []attempt{{due: now, run: "a", revision: 1}}, s.inFlight["a"])
}

func TestAFailureIsDescribedWithoutTheURL(t *testing.T) {
	for says, cause := range map[string]error{
		"does not resolve": &net.OpError{Err: &net.DNSError{Name: "s3cr3t.example.com"}},
		"refused":          &net.OpError{Err: syscall.ECONNREFUSED},
		"certificate":      &tls.CertificateVerificationError{Err: io.EOF},
		"in time":          context.DeadlineExceeded,
		"without an HTTP":  io.EOF,
	} {
		reason := describe(&url.Error{Op: "Post", URL: "https://s3cr3t.example.com/s3cr3t", Err: cause})
		assert.Contains(t, reason, says)
		assert.NotContains(t, reason, "s3cr3t")
	}
}
