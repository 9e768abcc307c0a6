package mcp_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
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

const done = `{"content": [{"type": "text", "text": "done"}]}`

type request struct {
	ID     json.RawMessage
	Method string
	Params struct{ RequestState string }
}

// script is a remote server that says exactly what a test wants it to. It has sessions unless it is modern.
type script struct {
	modern, announces bool
	// call returns the result of a call, and list that of tools/list.
	call func(request) string
	list func() string
	// listen serves a listen stream, and forgotten a request of a session that is not the latest.
	listen, forgotten func(http.ResponseWriter, request)

	session, calls atomic.Int32
}

func (s *script) start(t *testing.T) *rig {
	site, r := newSite(t, s), newRig(t)
	r.SetTimeouts(patience, patience, patience, patience)
	r.up(site.config())
	return r
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var req request
	if err := json.NewDecoder(r.Body).Decode(&req); err != nil {
		w.WriteHeader(http.StatusMethodNotAllowed)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	capabilities := fmt.Sprintf(`"capabilities": {"tools": {"listChanged": %t}}`, s.announces)
	result := `{"tools": [{"name": "a"}]}`
	switch {
	case req.Method == "server/discover" && !s.modern:
		w.WriteHeader(http.StatusBadRequest)
		return
	case req.Method == "server/discover":
		result = `{"supportedVersions": ["2026-07-28"], ` + capabilities + `}`
	case req.Method == "initialize":
		w.Header().Set("Mcp-Session-Id", fmt.Sprint(s.session.Add(1)))
		result = `{"protocolVersion": "2025-11-25", "serverInfo": {"name": "s"}, ` + capabilities + `}`
	case !s.modern && r.Header.Get("Mcp-Session-Id") != fmt.Sprint(s.session.Load()):
		s.forgotten(w, req)
		return
	case req.ID == nil:
		w.WriteHeader(http.StatusAccepted)
		return
	case req.Method == "subscriptions/listen":
		s.listen(w, req)
		return
	case req.Method == "tools/call":
		s.calls.Add(1)
		result = done
		if s.call != nil {
			result = s.call(req)
		}
	case s.list != nil:
		result = s.list()
	}
	fmt.Fprintf(w, `{"jsonrpc": "2.0", "id": %s, "result": %s}`, req.ID, result)
}

func TestACallGoesOnFromItsState(t *testing.T) {
	s := &script{modern: true, call: func(req request) string {
		if req.Params.RequestState == "++" {
			return done
		}
		return fmt.Sprintf(`{"resultType": "input_required", "requestState": "%s+"}`, req.Params.RequestState)
	}}
	r := s.start(t)
	assert.Equal(t, "done", r.call(r.tool("s__a"), "{}"))
	assert.EqualValues(t, 3, s.calls.Load())
}

func TestAResultThatIsNotCompleteIsAnError(t *testing.T) {
	for result, c := range map[string]struct {
		want  string
		calls int32
	}{
		`{"resultType": "input_required", "requestState": "for ever"}`:                                     {"after 20 rounds", 20},
		`{"resultType": "input_required"}`:                                                                 {"no state", 1},
		`{"resultType": "input_required", "inputRequests": {"a": {"method": "roots/list", "params": {}}}}`: {"which Keel does not have", 1},
		`{"resultType": "task", "taskId": "7"}`:                                                            {`the type "task"`, 1},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Parallel()
			s := &script{modern: true, call: func(request) string { return result }}
			r := s.start(t)
			_, err := r.try(r.tool("s__a"), "{}")
			assert.ErrorContains(t, err, c.want)
			assert.Equal(t, c.calls, s.calls.Load())
		})
	}
}

// rpc is a JSON-RPC error.
func rpc(id, message string) string {
	return fmt.Sprintf(`{"jsonrpc": "2.0", "id": %s, "error": {"code": -32600, "message": %q}}`, id, message)
}

func TestWaysToSayThatASessionIsForgotten(t *testing.T) {
	for _, c := range []struct {
		status int
		body   string
	}{
		{404, rpc(`"server-error"`, "Session not found")}, {404, rpc("null", "Session not found")}, {404, rpc("ID", "Who?")}, {404, ""},
		{400, rpc("null", "Bad Request: No valid session ID provided")}, {400, rpc("ID", "Bad Request: Server not initialized")},
		{400, rpc("ID", "Wer?")}, {400, "Wer?"}, {401, "Unauthorized: Session not found"}, {410, ""},
		// These do not rule out that the call ran.
		{500, "no transport"}, {200, rpc("ID", "Wer?")}, {200, rpc(`"server-error"`, "Session not found")}, {200, rpc("null", "Session not found")},
	} {
		t.Run(fmt.Sprint(c.status, c.body), func(t *testing.T) {
			t.Parallel()
			s := &script{forgotten: func(w http.ResponseWriter, req request) {
				w.WriteHeader(c.status)
				fmt.Fprint(w, strings.Replace(c.body, ": ID", ": "+string(req.ID), 1))
			}}
			r := s.start(t)
			a := r.tool("s__a")
			for range 3 {
				s.session.Add(1)
				s.calls.Store(0)
				if c.status/100 != 4 {
					_, err := r.try(a, "{}")
					assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
				}
				assert.Equal(t, "done", r.call(a, "{}"))
				assert.EqualValues(t, 1, s.calls.Load())
			}
			assert.Empty(t, r.Status()[0].Error, "its tools were never withdrawn")
		})
	}
}

func TestAProcessThatForgetsItsSessionIsStartedAgain(t *testing.T) {
	for _, revision := range []string{"2025-11-25", "2026-07-28"} {
		for _, refusal := range []string{rpc("ID", "Wer?"), rpc(`"server-error"`, "Session not found"), rpc("null", "Server not initialized")} {
			t.Run(revision+refusal, func(t *testing.T) {
				t.Parallel()
				config := program("forgetful")
				config.Env["REVISION"], config.Env["REFUSAL"] = revision, refusal
				r := newRig(t)
				r.SetTimeouts(patience, patience, patience, patience)
				r.up(config)
				a := r.tool("s__a")
				assert.Equal(t, "done", r.call(a, "{}"))
				for range 2 {
					_, err := r.try(a, "{}")
					assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
					assert.Equal(t, "done", r.call(a, "{}"))
				}
			})
		}
	}
}

func TestACallDoesNotWaitOutTheBackoff(t *testing.T) {
	s := &script{modern: true}
	site, r := newSite(t, s), newRig(t)
	r.SetTimeouts(patience, patience, patience, 2*time.Second)
	r.up(site.config())
	a := r.tool("s__a")
	var handshakes atomic.Int32
	site.serve(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Mcp-Method") == "server/discover" {
			handshakes.Add(1)
		}
		w.WriteHeader(http.StatusBadRequest)
	}))
	_, err := r.try(a, "{}")
	require.Error(t, err)
	require.Eventually(t, func() bool { return handshakes.Load() >= 6 }, patience, tick) // The next is 3.2 s away.
	site.serve(s)
	assert.Equal(t, "done", r.call(a, "{}"))
}

func TestARefusalOfOneCallKeepsTheSession(t *testing.T) {
	s := &script{}
	site, r := newSite(t, s), newRig(t)
	r.up(site.config())
	var refused atomic.Int32
	site.serve(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.ContentLength < 1000 {
			s.ServeHTTP(w, req)
			return
		}
		refused.Add(1)
		http.Error(w, "too long", http.StatusBadRequest)
	}))
	_, err := r.try(r.tool("s__a"), `{"a": "`+strings.Repeat("x", 1000)+`"}`)
	assert.ErrorContains(t, err, "400 Bad Request too long")
	assert.Equal(t, "done", r.call(r.tool("s__a"), "{}"))
	assert.EqualValues(t, []int32{1, 1}, []int32{refused.Load(), s.session.Load()})
}

func TestCallsUnderWayOutliveTheirSession(t *testing.T) {
	began, finish := make(chan struct{}), make(chan struct{})
	s := &script{forgotten: func(w http.ResponseWriter, _ request) { w.WriteHeader(http.StatusNotFound) }}
	s.call = func(request) string {
		if s.calls.Load() == 1 {
			close(began)
			<-finish
		}
		return done
	}
	r := s.start(t)
	a := r.tool("s__a")
	call := func() {
		_, err := r.try(a, "{}")
		assert.NoError(t, err)
	}
	var slow, others sync.WaitGroup
	slow.Go(call)
	<-began
	s.session.Add(1)
	for range 8 {
		others.Go(call)
	}
	others.Wait()
	close(finish)
	slow.Wait()
	assert.EqualValues(t, 9, s.calls.Load())
}

func TestAServerThatFailsEverythingIsDown(t *testing.T) {
	site, r := newSite(t, &script{modern: true}), newRig(t)
	r.up(site.config())
	site.serve(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }))
	_, err := r.try(r.tool("s__a"), "{}")
	require.Error(t, err)
	r.await(func(s events.ServerStatus) bool { return s.State == events.ServerDown })
}

func TestLargeIntegersStayExact(t *testing.T) {
	const id = `{"id":1234567890123456789}`
	for name, handler := range map[string]http.Handler{
		"stdio": nil, "with sessions": streamable(false), "stateless": streamable(true),
		"legacy": sdk.NewSSEHandler(func(*http.Request) *sdk.Server { return sdkServer() }, nil),
		"JSON": &script{
			modern: true,
			call:   func(request) string { return `{"structuredContent": ` + id + `}` },
			list:   func() string { return `{"tools": [{"name": "exact", "inputSchema": ` + exactSchema + `}]}` },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var config mcp.Config
			if handler == nil {
				config = program("sdk")
			} else {
				config = newSite(t, handler).config()
			}
			r := newRig(t)
			r.up(config)
			assert.Equal(t, exactSchema, string(r.tool("s__exact").Spec().Parameters))
			assert.Equal(t, id, r.call(r.tool("s__exact"), id))
		})
	}
}

func TestAListDoesNotGoStale(t *testing.T) {
	stream := func(w http.ResponseWriter) {
		w.Header().Set("Content-Type", "text/event-stream")
		w.(http.Flusher).Flush()
	}
	for name, c := range map[string]struct {
		ttl    int
		listen func(w http.ResponseWriter, changed, over <-chan struct{})
	}{
		"its ttlMs passes":              {600, func(w http.ResponseWriter, _, over <-chan struct{}) { stream(w); <-over }},
		"nothing announces":             {0, nil},
		"the listen stream is refused":  {3_600_000, func(w http.ResponseWriter, _, _ <-chan struct{}) { w.WriteHeader(http.StatusNotFound) }},
		"it changes as the stream ends": {3_600_000, func(w http.ResponseWriter, changed, _ <-chan struct{}) { stream(w); <-changed }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			changed := make(chan struct{})
			var lists atomic.Int32
			s := &script{modern: true, announces: c.listen != nil}
			s.listen = func(w http.ResponseWriter, _ request) { c.listen(w, changed, t.Context().Done()) }
			s.list = func() string {
				lists.Add(1)
				select {
				case <-changed:
					return `{"tools": [{"name": "b"}]}`
				default:
					return fmt.Sprintf(`{"tools": [{"name": "a"}], "ttlMs": %d}`, c.ttl)
				}
			}
			r := s.start(t)
			require.Eventually(t, func() bool { return lists.Load() >= 2 }, patience, tick)
			close(changed)
			r.await(func(s events.ServerStatus) bool { return slices.Equal(s.Tools, []string{"s__b"}) })
			assert.Zero(t, r.Status()[0].Restarts)
		})
	}
}
