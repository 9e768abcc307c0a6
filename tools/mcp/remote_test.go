package mcp_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
)

// site is an HTTP server that wants a token, and whose handler can be swapped.
type site struct {
	*httptest.Server
	handler atomic.Pointer[http.Handler]
}

func newSite(t *testing.T, handler http.Handler) *site {
	s := &site{}
	s.serve(handler)
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "Bearer from-dotenv" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		(*s.handler.Load()).ServeHTTP(w, req)
	}))
	t.Cleanup(s.kill)
	return s
}

func (s *site) serve(handler http.Handler) { s.handler.Store(&handler) }

func (s *site) kill() { s.Config.Close() }

func (s *site) config() mcp.Config {
	return mcp.Config{URL: s.URL + "/mcp?key=hunter2", Headers: map[string]string{"Authorization": "Bearer ${env:DOTENV_KEY}"}}
}

func streamable(stateless bool) http.Handler {
	server := sdkServer()
	return sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, &sdk.StreamableHTTPOptions{Stateless: stateless})
}

func TestASlashAfterTheURL(t *testing.T) {
	for _, route := range []string{"/mcp", "/mcp/{$}"} {
		mux := http.NewServeMux()
		mux.Handle(route, streamable(false))
		site, r := newSite(t, mux), newRig(t)
		config := site.config()
		config.URL = site.URL + "/mcp/?key=hunter2"
		r.up(config)
		assert.Equal(t, `{"a":1}`, r.call(r.tool("s__echo"), `{"a":1}`), route)
	}
}

func TestRemoteServers(t *testing.T) {
	for name, c := range map[string]struct {
		handler   http.Handler
		transport string
	}{
		"with sessions": {streamable(false), "http"},
		"stateless":     {streamable(true), "http"},
		"legacy":        {sdk.NewSSEHandler(func(*http.Request) *sdk.Server { return sdkServer() }, nil), "sse"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			site, r := newSite(t, c.handler), newRig(t)
			r.SetTimeouts(patience, patience, patience, 300*time.Millisecond)
			assert.Equal(t, c.transport, r.up(site.config()).Transport)
			echo := r.tool("s__echo")
			assert.False(t, echo.Spec().OnHost)
			assert.Equal(t, `{"a":1}`, r.call(echo, `{"a":1}`))
			r.call(r.tool("s__change"), "{}")
			r.await(func(s events.ServerStatus) bool { return slices.Contains(s.Tools, "s__new_tool") })

			site.kill()
			_, err := r.try(echo, "{}")
			require.Error(t, err)
			_, err = r.try(echo, "{}") // The first may have been sent on a connection that was closing.
			assert.ErrorIs(t, err, tools.ErrNotBegun)
			assert.NotContains(t, err.Error(), "hunter2")
			r.await(func(s events.ServerStatus) bool { return s.State == events.ServerDown })
			assert.NotContains(t, r.Status()[0].Error, "hunter2")
		})
	}
}

func TestACallToAForgottenSessionIsMadeInANewOne(t *testing.T) {
	site, r := newSite(t, streamable(false)), newRig(t)
	r.up(site.config())
	site.serve(streamable(false))
	assert.Equal(t, "{}", r.call(r.tool("s__echo"), "{}"))
	assert.Equal(t, 1, r.Status()[0].Restarts)
}

func TestHowFarARemoteCallGot(t *testing.T) {
	site, r := newSite(t, streamable(false)), newRig(t)
	r.up(site.config())
	echo := r.tool("s__echo")
	for _, c := range []struct {
		handler http.HandlerFunc
		want    error
	}{
		{func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTooManyRequests) }, tools.ErrNotBegun},
		{func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusGatewayTimeout) }, tools.ErrOutcomeUnknown},
		{func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, tools.ErrOutcomeUnknown},
	} {
		site.serve(c.handler)
		_, err := r.try(echo, "{}")
		assert.ErrorIs(t, err, c.want)
	}
}

func TestAWrongTokenIsReported(t *testing.T) {
	site := newSite(t, streamable(false))
	assert.Contains(t, newRig(t).start(mcp.Config{URL: site.URL}).Error, "Unauthorized")
}

func TestHeadersFollowNoRedirect(t *testing.T) {
	elsewhere := newSite(t, streamable(false))
	site := newSite(t, http.RedirectHandler(elsewhere.URL, http.StatusTemporaryRedirect))
	assert.Contains(t, newRig(t).start(site.config()).Error, "it points to "+elsewhere.URL)
}

func TestAStreamThatNeverOpensIsGivenUpOn(t *testing.T) {
	handler := streamable(false)
	site := newSite(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodGet {
			<-req.Context().Done()
			return
		}
		handler.ServeHTTP(w, req)
	}))
	r := newRig(t)
	r.SetTimeouts(patience, 100*time.Millisecond, 100*time.Millisecond, tick)
	assert.Contains(t, r.start(site.config()).Error, "did not answer")
}

func TestACallNamesItsCaller(t *testing.T) {
	server := sdk.NewServer(&sdk.Implementation{Name: "test"}, nil)
	sdk.AddTool(server, &sdk.Tool{Name: "tell"}, func(_ context.Context, req *sdk.CallToolRequest, _ struct{}) (*sdk.CallToolResult, any, error) {
		return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: fmt.Sprint(req.Params.Meta["keel/tenant"], "/", req.Params.Meta["keel/user"])}}}, nil, nil
	})
	only := func(*http.Request) *sdk.Server { return server }
	for name, handler := range map[string]http.Handler{"http": sdk.NewStreamableHTTPHandler(only, nil), "sse": sdk.NewSSEHandler(only, nil)} {
		named := make(chan string, 10)
		site, r := newSite(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if tenant := req.Header.Get("Keel-Tenant"); tenant != "" {
				named <- tenant + "/" + req.Header.Get("Keel-User")
			}
			handler.ServeHTTP(w, req)
		})), newRig(t)
		r.up(site.config())
		call := tools.Call{Arguments: []byte("{}")}
		call.Owner = events.Owner{Tenant: "acme", User: "ann"}
		result, err := r.tool("s__tell").Call(t.Context(), call)
		require.NoError(t, err)
		assert.Equal(t, "acme/ann", result.Output, name)
		assert.Equal(t, "<nil>/<nil>", r.call(r.tool("s__tell"), "{}"), name)
		require.Len(t, named, 1, name)
		assert.Equal(t, "acme/ann", <-named, name)

		assert.ErrorContains(t, r.Add("forged", mcp.Config{URL: site.URL, Headers: map[string]string{"keel_tenant": "globex"}}), "always names the run's caller")
	}
}
