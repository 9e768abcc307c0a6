package httpapi_test

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// privateRequests has one for each route that gives or takes data.
func privateRequests() (requests []string) {
	for name, route := range httpapi.Routes() {
		if !route.Public {
			requests = append(requests, regexp.MustCompile(`\{\w+\}`).ReplaceAllString(name, "x"))
		}
	}
	return requests
}

func TestWithoutATokenOnlyThisMachinesOwnPagesAreServed(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	for _, request := range privateRequests() {
		r.refused(403, "--open", request, "hi", "Host", "rebound.example", "Origin", "http://rebound.example")
		r.refused(403, "another site", request, "hi", "Origin", "https://other.example")
		r.refused(403, "another site", request, "hi", "Sec-Fetch-Site", "cross-site")
	}
	for _, origin := range []string{"null", "http://127.0.0.1:1", r.url + ".example"} {
		r.do(403, "POST /v1/agents/default/runs", "hi", "Origin", origin)
	}
	r.do(403, "GET /v1/runs", "", "Host", "localhost.example")
	assert.Empty(t, r.do(200, "GET /v1/runs", "").Get("runs").Array())

	r.do(200, "GET /v1/runs", "", "Origin", r.url, "Sec-Fetch-Site", "same-origin")
	r.do(200, "GET /openapi.yaml", "", "Sec-Fetch-Site", "cross-site")
	for _, name := range []string{"localhost:9000", "LOCALHOST", "[::1]:8420"} {
		r.do(200, "GET /v1/runs", "", "Host", name, "Origin", "http://"+name)
	}

	// A program may mount the handler anywhere, and a Host is easily written.
	for peer, want := range map[string]int{"192.0.2.1:5000": 403, "127.0.0.1:5000": 200} {
		req, answer := httptest.NewRequest(http.MethodGet, "http://localhost/v1/runs", nil), httptest.NewRecorder()
		req.RemoteAddr = peer
		r.host.Handler().ServeHTTP(answer, req)
		assert.Equal(t, want, answer.Code, peer)
	}
}

func TestATokenGuardsAllData(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: "s3cret"}, obey)
	for _, request := range privateRequests() {
		r.refused(401, "Bearer", request, "hi")
		r.refused(401, "wrong", request, "hi", "Authorization", "Bearer s3cre")
	}
	r.do(401, "GET /v1/runs?token=s3cret", "")
	for _, path := range []string{"/healthz", "/readyz", "/openapi.yaml"} {
		r.do(200, "GET "+path, "", "Host", "keel.example")
	}
	r.do(202, "POST /v1/hooks/github", "{}", gitHub("1", "ping", "{}")...)
	run := r.do(202, "POST /v1/agents/default/runs", "hi", "Authorization", "bearer s3cret", "Host", "keel.example").Get("run").String()
	assert.Equal(t, "hi", logOf(r.stream(eventsOf(run), "Authorization", "Bearer s3cret").rest()).Ended().Output)
}

func TestAnAddressOffLoopbackNeedsAToken(t *testing.T) {
	for _, address := range []string{":0", "0.0.0.0:0", "[::]:0"} {
		_, err := httpapi.Listen(address, "")
		assert.ErrorIs(t, err, httpapi.ErrNeedsToken, address)
	}
	_, err := httpapi.Listen("8420", "")
	assert.ErrorContains(t, err, "HOST:PORT")
	_, err = httpapi.Listen("127.0.0.1:0", "pasted\n")
	assert.ErrorContains(t, err, "line breaks")
}

func TestASecondHostMayGoOnWithoutThePort(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	second := r.opts
	second.Data = t.TempDir()
	_, err := host.Start(r.ctx, second)
	require.ErrorIs(t, err, httpapi.ErrListen)

	second.HTTPOptional = true
	h, err := host.Start(r.ctx, second)
	require.NoError(t, err)
	assert.Empty(t, h.HTTPURL())
	require.NoError(t, h.Close())
}

func TestBodiesAreLimited(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	for _, path := range []string{"/v1/agents/default/runs", "/v1/runs/x/cancel", "/v1/events/hooks.x", "/v1/hooks/github"} {
		for _, length := range []int64{9 << 20, -1} {
			req, answer := httptest.NewRequest(http.MethodPost, r.url+path, strings.NewReader(strings.Repeat(" ", 9<<20))), httptest.NewRecorder()
			req.RemoteAddr, req.ContentLength = "127.0.0.1:5000", length
			r.host.Handler().ServeHTTP(answer, req)
			assert.Equal(t, http.StatusRequestEntityTooLarge, answer.Code, path)
		}
	}
	// It fits here, and not in a NATS message once it is a CloudEvent.
	r.do(413, "POST /v1/events/hooks.x", `"`+strings.Repeat("x", 8<<20-2)+`"`)
	r.refused(415, "uncompressed", "POST /v1/agents/default/runs", "hi", "Content-Encoding", "gzip")
}
