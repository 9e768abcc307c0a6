package conformance_test

import (
	"errors"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

func TestHeaders(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		headers := map[string]string{"x-team": "the-secret-team", "Authorization": "Basic the-secret-token"}
		s.provider = s.new(providers.Endpoint{BaseURL: s.url, APIKey: key, Headers: headers})
		failure := s.failure(sends(http.StatusForbidden, refusal("No the-secret-team with the-secret-token.")))
		assert.Contains(t, failure.Message, "No [redacted] with [redacted].")
		assert.Equal(t, "the-secret-team", s.last().Header.Get("X-Team"))
		assert.Equal(t, []string{"Basic the-secret-token"}, s.last().Header.Values("Authorization"))

		for _, bad := range []map[string]string{{"a b": "secret"}, {"X-A": "secret\nX-B: 1"}, {"host": "secret"}, {"x-a": "secret", "X-A": "secret"}} {
			err := s.new(providers.Endpoint{Headers: bad}).Check(providers.Request{Model: s.model})
			require.ErrorContains(t, err, "headers: ")
			assert.NotContains(t, err.Error(), "secret")
		}
	})
}

func TestTheQueryOfABaseURLIsSent(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		refuses := sends(http.StatusForbidden, refusal("No the-secret-code."))
		assert.Equal(t, providers.Unauthorized, s.failure(refuses).Fault)
		plain := s.last().URL

		s.provider = s.new(providers.Endpoint{BaseURL: s.url + "?api-version=preview&code=the-secret-code", APIKey: key})
		assert.Contains(t, s.failure(refuses).Message, "No [redacted].")
		want := plain.Query()
		want.Set("api-version", "preview")
		want.Set("code", "the-secret-code")
		assert.Equal(t, want, s.last().URL.Query())
		assert.Equal(t, plain.Path, s.last().URL.Path)
	})
}

func TestKeyRotates(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		var current atomic.Value
		write := func(key string) { current.Store(key) }
		s.provider = s.new(providers.Endpoint{BaseURL: s.url, APIKeyFunc: func() (string, error) {
			if key, _ := current.Load().(string); key != "" {
				return key, nil
			}
			return "", errors.New("the file is empty")
		}})
		for _, want := range []string{"first-key", "second-key"} {
			write(want)
			s.sent(providers.Request{})
			assert.Regexp(t, "^(Bearer )?"+want+"$", s.last().Header.Get("Authorization")+s.last().Header.Get("X-Goog-Api-Key"))
		}

		write("expired-key")
		expired := sends(http.StatusUnauthorized, refusal("expired-key has expired"))
		failure := s.failure(expired)
		assert.Equal(t, providers.Unauthorized, failure.Fault)
		assert.Regexp(t, `^\[redacted\] has expired.*api_key_file`, failure.Message)
		failure = s.failure(func(w http.ResponseWriter, r *http.Request) { write("fresh-key"); expired(w, r) })
		assert.Equal(t, providers.Unavailable, failure.Fault, "a retry would send the new key")
		assert.NotContains(t, failure.Message, "expired-key")

		write("")
		_, err := s.generate(providers.Request{})
		require.ErrorAs(t, err, &failure)
		assert.Equal(t, providers.Unavailable, failure.Fault)
		assert.Contains(t, failure.Message, "api_key_file")
	})
}

func TestAModelSaysWhetherItTakesPDFs(t *testing.T) {
	prompt := []events.Message{{Role: events.RoleUser, Attachments: []events.Attachment{{Data: []byte("%PDF-1.7")}}}}
	each(t, func(t *testing.T, s *service) {
		assert.Contains(t, s.sent(providers.Request{Messages: prompt, PDF: new(true)}).Raw, "JVBERi0xLjc=")
		_, err := s.generate(providers.Request{Messages: prompt, PDF: new(false)})
		assert.ErrorContains(t, err, "pdf: true")
	})
}

func TestRawResponse(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		var got []providers.RawResponse
		req := providers.Request{OnResponse: func(raw providers.RawResponse) { got = append(got, raw) }}
		frames := s.events(busyTurn)
		s.reply(sends(http.StatusOK, sse(frames...), "X-Request-Id", "r1"), sends(http.StatusOK, s.whole(busyTurn)), sends(http.StatusTeapot, refusal("No.")))
		for n := range 3 {
			_, _ = s.generate(req)
			require.Len(t, got, n+1)
		}
		assert.Equal(t, "r1", got[0].Header.Get("X-Request-Id"))
		assert.Equal(t, sse(frames...), string(got[0].Body))
		assert.Equal(t, frames[1], string(got[0].Events[1]))
		assert.JSONEq(t, s.whole(busyTurn), string(got[1].Events[0]))
		assert.Equal(t, []any{http.StatusTeapot, refusal("No.")}, []any{got[2].Status, string(got[2].Body)})
	})
}
