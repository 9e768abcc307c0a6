package conformance_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// reading returns a service whose provider gets its answer from body.
func reading(t *testing.T, v vendor, body func() io.Reader) *service {
	s := &service{vendor: v, t: t, stream: true}
	s.provider = v.new(providers.Endpoint{HTTPClient: &http.Client{Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(body()), Request: r}, nil
	})}})
	return s
}

// An answer does not depend on how the network cut it up, its deltas add up to it,
// and it makes a valid request when it goes back.
func FuzzStreamAssembly(f *testing.F) {
	for i, v := range vendors {
		f.Add(uint8(i), sse(v.events(busyTurn)...))
		f.Add(uint8(i), v.whole(busyTurn))
	}
	f.Fuzz(func(t *testing.T, i uint8, body string) {
		v := vendors[int(i)%len(vendors)]
		s := reading(t, v, func() io.Reader { return strings.NewReader(body) })
		res, err := s.generate(providers.Request{})
		trickled, trickledErr := reading(t, v, func() io.Reader { return iotest.OneByteReader(strings.NewReader(body)) }).generate(providers.Request{})
		require.Equal(t, err == nil, trickledErr == nil)
		require.Equal(t, res, trickled)
		if err != nil {
			require.Empty(t, res.ToolCalls, "a failed answer runs nothing")
			return
		}
		text, reasoning := s.streamed()
		require.Equal(t, []string{res.Text, res.Reasoning}, []string{text, reasoning})
		require.Contains(t, []events.Finish{events.FinishStop, events.FinishToolCalls, events.FinishLength, events.FinishFiltered}, res.Finish)

		s.provider = v.new(providers.Endpoint{HTTPClient: offline(s)})
		s.sent(providers.Request{Messages: answered(stored(t, res))})
		res.Opaque = nil // It goes back as the service wrote it, valid or not.
		assertValid(t, s, s.sent(providers.Request{Messages: answered(stored(t, res))}))
	})
}

// endless repeats a text for ever.
type endless string

func (e endless) Read(p []byte) (int, error) { return copy(p, e), nil }

func TestAnAnswerThatNeverEndsIsCutOff(t *testing.T) {
	for start, rest := range map[string]endless{`data: {"text": "`: endless(strings.Repeat("x", 4096)), ": comment": endless(strings.Repeat("x", 500) + "\n:")} {
		_, err := reading(t, vendors[0], func() io.Reader { return io.MultiReader(strings.NewReader(start), rest) }).generate(providers.Request{})
		var failure *providers.Error
		require.ErrorAs(t, err, &failure)
		assert.Equal(t, providers.Rejected, failure.Fault)
		assert.Contains(t, failure.Message, "128 MiB")
	}
}
