package httptool_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/httptool"
)

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func newTool(t *testing.T, config httptool.Config) tools.Tool {
	t.Helper()
	tool, err := httptool.New(events.ToolSpec{Name: "orders"}, config)
	require.NoError(t, err)
	return tool
}

func call(ctx context.Context, tool tools.Tool, args string) (string, error) {
	result, err := tool.Call(ctx, tools.Call{
		Ref: events.Ref{Session: "a b", Run: "r1"}, ID: "c1", Arguments: json.RawMessage(args),
		State: json.RawMessage(`{"customer":"ann"}`), Spec: events.AgentSpec{MaxToolOutput: 500},
	})
	return result.Output, err
}

func TestDefaults(t *testing.T) {
	spec := newTool(t, httptool.Config{URL: "http://shop.test"}).Spec()
	assert.Equal(t, 30*time.Second, spec.Timeout)
	assert.JSONEq(t, `{"type":"object","properties":{}}`, string(spec.Parameters))
}

func TestHeaders(t *testing.T) {
	base := serve(t, func(w http.ResponseWriter, r *http.Request) {
		for _, name := range []string{"Keel-Run", "Keel-Session", "Idempotency-Key", "X-For"} {
			fmt.Fprint(w, r.Header.Get(name), "|")
		}
	})
	tool := newTool(t, httptool.Config{URL: base, Headers: map[string]string{"x-for": "{{ state.customer }} {{ session }} {{ run }} {{ args.v }}"}})
	out, err := call(t.Context(), tool, `{"v":7}`)
	require.NoError(t, err)
	assert.Equal(t, "r1|a=20b|r1:c1|ann a b r1 7|", out)

	_, err = call(t.Context(), tool, `{"v":"a\r\nX-Admin: 1"}`)
	assert.ErrorContains(t, err, "control character")
}

func TestValuesStayText(t *testing.T) {
	base := serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, strings.TrimSpace(r.RequestURI+" "+string(body)))
	})
	for _, c := range []struct{ method, path, contentType, body, args, want, wantErr string }{
		{path: "/o/{{ args.v }}/x", args: `{"v":"a/b?c#d%2F"}`, want: "/o/a%2Fb%3Fc%23d%252F/x"},
		{path: "/o?q={{ args.v }}&n=1", args: `{"v":"a&n=2 #.."}`, want: "/o?q=a%26n%3D2+%23..&n=1"},
		{path: "/o/{{ args.v }}", args: `{"v":9007199254740993}`, want: "/o/9007199254740993"},
		{path: "/o/{{ args.v }}", args: `{"v":".."}`, wantErr: "cannot be . or .."},
		{path: "/o/{{ args.v }}", args: `{"v":"../admin"}`, wantErr: "cannot be . or .."},
		{path: "/o/{{ args.v }}{{ args.v }}", args: `{"v":"."}`, wantErr: "cannot be . or .."},
		{path: "/o/{{ args.v }}", args: `{"v":""}`, wantErr: "cannot be empty"},
		{path: "/o/{{ args.v }}", args: `{}`, wantErr: "no such key"},
		{method: "post", args: `{"v":1}`, want: `/ {"v":1}`},
		{method: "DELETE", args: `{"v":1}`, want: `/`},
		{method: "PUT", body: `{"a":"\"{{ args.v }}"}`, args: `{"v":"\",\"b\":\"\n"}`, want: `/ {"a":"\"\",\"b\":\"\n"}`},
		{method: "PUT", body: `{"a":"{{ args.v }}"}`, args: `{"v":["x"]}`, want: `/ {"a":"[\"x\"]"}`},
		{method: "PUT", body: `{"a":{{ args.v }}}`, args: `{"v":"{\"b\":1}"}`, want: `/ {"a":"{\"b\":1}"}`},
		{method: "PUT", body: `[{{ args.v }},{{ args.n }}]`, args: `{"v":{"b":1},"n":null}`, want: `/ [{"b":1},null]`},
		{method: "POST", contentType: "application/x-www-form-urlencoded", body: "a={{ args.v }}", args: `{"v":"1&b=2"}`, want: "/ a=1%26b%3D2"},
		{method: "POST", contentType: "text/xml; charset=utf-8", body: "<a>{{ args.v }}</a>", args: `{"v":"</a>"}`, want: "/ <a>&lt;/a&gt;</a>"},
		{method: "POST", contentType: "text/plain", body: "{{ args.v }}", args: `{"v":"<\""}`, want: `/ <"`},
	} {
		config := httptool.Config{Method: c.method, URL: base + c.path, Body: c.body}
		if c.contentType != "" {
			config.Headers = map[string]string{"content-type": c.contentType}
		}
		out, err := call(t.Context(), newTool(t, config), c.args)
		if c.wantErr != "" {
			assert.ErrorContains(t, err, c.wantErr, "%+v", c)
		} else if assert.NoError(t, err, "%+v", c) {
			assert.Equal(t, c.want, out)
		}
	}
}

func TestBadConfigs(t *testing.T) {
	const good = "https://shop.test/"
	for _, c := range []struct {
		config httptool.Config
		want   string
	}{
		{httptool.Config{URL: "{{ args.url }}"}, "only in its path"},
		{httptool.Config{URL: "https://{{ args.v }}.test/s3cret"}, "only in its path"},
		{httptool.Config{URL: "https://shop.test{{ args.v }}"}, "only in its path"},
		{httptool.Config{URL: "https://shop.test:{{ args.v }}/"}, "only in its path"},
		{httptool.Config{URL: "https:///{{ args.v }}"}, "whole http"},
		{httptool.Config{URL: "ftp://shop.test/s3cret"}, "whole http"},
		{httptool.Config{URL: good + "s3cret/{{ args.v"}, "no }}"},
		{httptool.Config{URL: good + "{{ arg.v }}"}, "not valid CEL"},
		{httptool.Config{URL: good + "é/{{ args.v }}"}, "percent-encoded"},
		{httptool.Config{URL: good, Method: "GTE"}, "not a method"},
		{httptool.Config{URL: good, Headers: map[string]string{"host": "{{ args.v }}"}}, "cannot have"},
		{httptool.Config{URL: good, Headers: map[string]string{"A": "s3cret\n"}}, "control character"},
		{httptool.Config{URL: good, Headers: map[string]string{"A: s3cret": ""}}, "has a name"},
		{httptool.Config{URL: good, Body: "a={{ args.v }}"}, "not JSON"},
		{httptool.Config{URL: good, Body: "{{ args.v }}", Headers: map[string]string{"Content-Type": "text/csv"}}, "only if it is JSON"},
	} {
		_, err := httptool.New(events.ToolSpec{Name: "orders"}, c.config)
		require.ErrorContains(t, err, c.want)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestAFailureHasStatusAndBodyButNoSecret(t *testing.T) {
	base := serve(t, func(w http.ResponseWriter, r *http.Request) {
		token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		http.Error(w, fmt.Sprintln("no such order:", r.RequestURI, token, r.URL.Query().Get("key")), http.StatusNotFound)
	})
	_, err := call(t.Context(), newTool(t, httptool.Config{
		URL: base + "/o?key=s3cret-1", Headers: map[string]string{"Authorization": "Bearer s3cret-2"},
	}), `{}`)
	require.EqualError(t, err, "404 Not Found\nno such order: [hidden] [hidden] [hidden]")
}

func TestAnswers(t *testing.T) {
	base := serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/empty":
			w.WriteHeader(http.StatusNoContent)
		case "/binary":
			fmt.Fprint(w, "a\x00b")
		case "/endless":
			for r.Context().Err() == nil {
				fmt.Fprint(w, strings.Repeat("€", 1000))
			}
		}
	})
	get := func(path string) string {
		out, err := call(t.Context(), newTool(t, httptool.Config{URL: base + path}), `{}`)
		require.NoError(t, err)
		return out
	}
	assert.Equal(t, "204 No Content", get("/empty"))
	assert.Contains(t, get("/binary"), "not text")
	endless := get("/endless")
	assert.LessOrEqual(t, len(endless), 500)
	assert.True(t, utf8.ValidString(endless))
	assert.Contains(t, endless, "[cut")
}

func TestRedirects(t *testing.T) {
	other := serve(t, func(http.ResponseWriter, *http.Request) { t.Error("a redirect to another host was followed") })
	base := serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/away":
			http.Redirect(w, r, other, http.StatusTemporaryRedirect)
		case "/moved":
			http.Redirect(w, r, "/here", http.StatusMovedPermanently)
		case "/done":
			http.Redirect(w, r, "/here", http.StatusSeeOther)
		case "/loop":
			http.Redirect(w, r, "/loop", http.StatusFound)
		default:
			fmt.Fprint(w, r.Header.Get("X-Key"))
		}
	})
	for request, followed := range map[string]bool{"GET /moved": true, "POST /done": true, "POST /moved": false, "GET /away": false, "GET /loop": false} {
		method, path, _ := strings.Cut(request, " ")
		out, err := call(t.Context(), newTool(t, httptool.Config{Method: method, URL: base + path, Headers: map[string]string{"X-Key": "k"}}), `{}`)
		if followed {
			assert.Equal(t, "k", out, request)
		} else {
			assert.ErrorContains(t, err, "not followed", request)
		}
	}
}

func TestACallThatIsNotIdempotentIsSentOnce(t *testing.T) {
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		var requests atomic.Int32
		base := serve(t, func(http.ResponseWriter, *http.Request) {
			if requests.Add(1) == 2 {
				panic(http.ErrAbortHandler)
			}
		})
		tool := newTool(t, httptool.Config{Method: method, URL: base + "/s3cret"})
		_, err := call(t.Context(), tool, `{}`) // It would leave a connection to reuse.
		require.NoError(t, err)
		_, err = call(t.Context(), tool, `{}`)
		require.ErrorIs(t, err, tools.ErrOutcomeUnknown)
		assert.NotContains(t, err.Error(), "s3cret")
		assert.EqualValues(t, 2, requests.Load())
	}
}

func TestACutBodyIsAnUnknownOutcome(t *testing.T) {
	base := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "100")
		fmt.Fprint(w, "half")
	})
	_, err := call(t.Context(), newTool(t, httptool.Config{URL: base}), `{}`)
	assert.ErrorIs(t, err, tools.ErrOutcomeUnknown)
}

// whenRefused runs then once, after the first connection that fails.
func whenRefused(ctx context.Context, then func()) context.Context {
	then = sync.OnceFunc(then)
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{ConnectDone: func(_, _ string, err error) {
		if err != nil {
			then()
		}
	}})
}

func TestAServerThatIsDown(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "up") }))
	defer server.Close()
	address := server.Listener.Addr().String()
	require.NoError(t, server.Listener.Close())
	tool := newTool(t, httptool.Config{Method: "POST", URL: "http://" + address + "/s3cret"})

	ctx, cancel := context.WithCancel(t.Context())
	_, err := call(whenRefused(ctx, cancel), tool, `{}`)
	require.ErrorIs(t, err, tools.ErrNotBegun)
	assert.NotContains(t, err.Error(), "s3cret")

	ctx, cancel = context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	out, err := call(whenRefused(ctx, func() {
		if listener, err := net.Listen("tcp", address); assert.NoError(t, err) {
			server.Listener = listener
			server.Start()
		}
	}), tool, `{}`)
	require.NoError(t, err)
	assert.Equal(t, "up", out)
}

func TestABadCertificateIsNotTriedAgain(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	_, err := call(t.Context(), newTool(t, httptool.Config{URL: server.URL}), `{}`)
	require.ErrorIs(t, err, tools.ErrNotBegun)
	assert.ErrorContains(t, err, "certificate")
}

func TestOnlyAnIdempotentToolRetries(t *testing.T) {
	const hangUp = 0
	for name, c := range map[string]struct {
		idempotent bool
		failures   []int
		retryAfter string
		requests   int
		takes      time.Duration
		wantErr    string
	}{
		"transient statuses":  {idempotent: true, failures: []int{503, 429, 502}, requests: 4},
		"a broken connection": {idempotent: true, failures: []int{hangUp}, requests: 2},
		"Retry-After":         {idempotent: true, failures: []int{429}, retryAfter: "1", requests: 2, takes: time.Second},
		"past the timeout":    {idempotent: true, failures: []int{429}, retryAfter: "120", requests: 1, wantErr: "429 Too Many Requests (retry after 2m0s)"},
		"a date past it":      {idempotent: true, failures: []int{503}, retryAfter: time.Now().Add(time.Hour).UTC().Format(http.TimeFormat), requests: 1, wantErr: "503"},
		"no end to it":        {idempotent: true, failures: []int{503, 503, 503, 503, 504, 503}, requests: 5, wantErr: "504"},
		"a lasting failure":   {idempotent: true, failures: []int{404}, requests: 1, wantErr: "404"},
		"not idempotent":      {failures: []int{503}, requests: 1, wantErr: "503"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var requests atomic.Int32
			base := serve(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				assert.Equal(t, `r1:c1 {"id":1234567890123456789}`, r.Header.Get("Idempotency-Key")+" "+string(body))
				n := int(requests.Add(1))
				if n > len(c.failures) {
					return
				}
				if c.failures[n-1] == hangUp {
					panic(http.ErrAbortHandler)
				}
				w.Header().Set("Retry-After", c.retryAfter)
				w.WriteHeader(c.failures[n-1])
			})
			tool, err := httptool.New(events.ToolSpec{Name: "orders", Idempotent: c.idempotent}, httptool.Config{Method: "PUT", URL: base})
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			began := time.Now()
			_, err = call(ctx, tool, `{"id":1234567890123456789}`)
			if c.wantErr == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.wantErr)
			}
			assert.EqualValues(t, c.requests, requests.Load())
			assert.GreaterOrEqual(t, time.Since(began), c.takes)
		})
	}
}
