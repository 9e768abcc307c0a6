package httpapi_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

const (
	appOrigin   = "https://app.example"
	allowOrigin = "Access-Control-Allow-Origin"
)

// fromPage makes a request as a page of another site does, and returns the answer's status and headers.
func (r *rig) fromPage(origin, request string, header ...string) (int, http.Header) {
	resp := r.send(request, "", append(header, "Origin", origin, "Sec-Fetch-Site", "cross-site")...)
	require.NoError(r.t, resp.Body.Close())
	return resp.StatusCode, resp.Header
}

func (r *rig) preflight(origin, request string) (int, http.Header) {
	method, path, _ := strings.Cut(request, " ")
	return r.fromPage(origin, "OPTIONS "+path, "Access-Control-Request-Method", method, "Access-Control-Request-Headers", "authorization,x-stainless-lang")
}

func TestByDefaultNoOriginIsAllowed(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: "s3cret"}, obey)
	status, header := r.preflight(appOrigin, "GET /v1/runs")
	assert.Equal(t, http.StatusMethodNotAllowed, status)
	assert.Empty(t, header.Get(allowOrigin))
	_, header = r.fromPage(appOrigin, "GET /v1/runs", "Authorization", "Bearer s3cret")
	assert.Empty(t, header.Get(allowOrigin))
}

func TestAnAllowedOriginReachesEveryRouteAndStillNeedsAToken(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: "s3cret", HTTPOrigins: []string{"HTTPS://App.Example:443/", " http://localhost:3000"}}, obey)
	for _, request := range privateRequests() {
		status, header := r.preflight(appOrigin, request)
		assert.Equal(t, http.StatusNoContent, status, request)
		assert.Equal(t, appOrigin, header.Get(allowOrigin), request)
		assert.Equal(t, "authorization,x-stainless-lang", header.Get("Access-Control-Allow-Headers"), request)
		assert.Empty(t, header.Get("Access-Control-Allow-Credentials"), request)

		status, header = r.fromPage(appOrigin, request)
		assert.Equal(t, http.StatusUnauthorized, status, request)
		assert.Equal(t, appOrigin, header.Get(allowOrigin), "the page can read why %s failed", request)
	}
	status, header := r.fromPage("http://localhost:3000", "GET /v1/runs", "Authorization", "Bearer s3cret")
	assert.Equal(t, http.StatusOK, status)
	assert.Equal(t, "*", header.Get("Access-Control-Expose-Headers"))
	for _, other := range []string{"http://app.example", appOrigin + ":8443", appOrigin + ".example", "http://localhost:3001", "null"} {
		_, header := r.preflight(other, "GET /v1/runs")
		assert.Empty(t, header.Get(allowOrigin), other)
	}
}

func TestWithoutATokenAnAllowedOriginPassesOnlyTheOriginGuard(t *testing.T) {
	r := newRig(t, host.Options{HTTPOrigins: []string{appOrigin}}, obey)
	status, header := r.fromPage(appOrigin, "GET /v1/runs")
	assert.Equal(t, http.StatusOK, status)
	assert.Equal(t, appOrigin, header.Get(allowOrigin))
	r.refused(403, "Host", "GET /v1/runs", "", "Origin", appOrigin, "Host", "rebound.example")
	r.refused(403, "--http-origins", "GET /v1/runs", "", "Origin", "https://other.example")
	r.refused(403, "another site", "GET /v1/runs", "", "Sec-Fetch-Site", "cross-site")
}

func TestEveryOriginCanBeAllowedWithAToken(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: "s3cret", HTTPOrigins: []string{"*"}}, obey)
	_, header := r.preflight(appOrigin, "POST /v1/agents/default/runs")
	assert.Equal(t, "*", header.Get(allowOrigin))
}

func TestAHostDoesNotStartWithABadOrigin(t *testing.T) {
	for _, origin := range []string{"*", "", "null", "app.example", "localhost:3000", appOrigin + "/chat", "https://*.example", "https://ann@app.example", "https://bücher.example"} {
		opts := host.Options{Data: keeltest.StoreDir(t), Open: true, HTTPOrigins: []string{origin}}
		_, err := host.Start(keeltest.Context(t), opts)
		assert.ErrorIs(t, err, host.ErrHTTPOrigin, origin)
	}
}
