// Package httpapi is Keel over HTTP: it translates the routes in openapi.yaml into calls of
// the client, and has no run logic of its own.
//
// Begin at API.routes, which names each route's handler. Every request passes through
// API.dispatch, which checks its caller and its query. A handler returns an error, which
// writeProblem turns into a status and an RFC 9457 body.
//
// A route is only for the operator with no tenant, unless it names a lesser permission. Its handler
// then uses clientOf, which keeps to what the caller may reach and see, and never API.client.
package httpapi

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

//go:embed openapi.yaml
var openAPI string

// Options is what an [API] serves.
type Options struct {
	Client *keel.Client
	// Store remembers the webhooks' deliveries.
	Store *kv.Store
	// Auth checks the callers. If it has no token, the API answers only this machine,
	// and of its browser's pages only its own and those of Origins.
	Auth *auth.Authenticator
	// Origins is the other sites whose pages may call the API.
	Origins Origins
	// Webhooks returns the current webhooks by name. They must have passed [config.Config.CheckWebhooks].
	Webhooks func() map[string]config.Webhook
	// Catalog returns the current config of an agent, or nil if this process does not run it.
	Catalog func(agent string) Catalog
	// Healthy says why the process needs a restart, and Ready why it should be sent no requests.
	Healthy, Ready func(context.Context) error
	// Console gets each GET that no route takes, outside /v1/. It is not behind the token.
	Console http.Handler
	// Doors is the other protocols that are served.
	Doors []Door
	// Await answers for a prompt that was stored with ?wait=true. It has no deadline, as a door's handler has none.
	Await func(http.ResponseWriter, *http.Request, events.Ref) error
	// Metrics is served at /metrics.
	Metrics http.Handler
	// KeepAlive is how often a stream of events shows that it is alive. It is 15 s by default.
	KeepAlive time.Duration
	Logger    *slog.Logger
}

// API is the handler of every route.
type API struct {
	opts Options
	// client reaches everything, so it is for the routes that need [auth.Administer] or a signature.
	client *keel.Client
	mux    *http.ServeMux
	links  links
	// streaming ends with [API.EndStreams].
	streaming  context.Context
	endStreams context.CancelFunc
}

// New returns the API. It does no I/O.
func New(opts Options) *API {
	opts.KeepAlive, opts.Logger = cmp.Or(opts.KeepAlive, 15*time.Second), cmp.Or(opts.Logger, slog.Default())
	a := &API{opts: opts, client: opts.Client}
	a.streaming, a.endStreams = context.WithCancel(context.Background())
	a.mux = a.newMux()
	return a
}

// EndStreams closes every stream of events, which would otherwise hold up a server's shutdown.
func (a *API) EndStreams() { a.endStreams() }

// routes is openapi.yaml, and a test holds the two together.
func (a *API) routes() []route {
	return []route{
		{pattern: "GET /v1/agents", handle: listAgents, needs: auth.Read},
		{pattern: "POST /v1/agents/{agent}/runs", handle: a.prompt, needs: auth.Converse, query: []string{"wait"}},
		{pattern: "GET /v1/agents/{agent}/sessions", handle: listSessions, needs: auth.Read, query: []string{"search", "tenant", "user", "limit", "cursor"}},
		{pattern: "GET /v1/agents/{agent}/sessions/{session...}", handle: getSession, needs: auth.Read, query: []string{"name", "tenant", "user"}},
		{pattern: "DELETE /v1/agents/{agent}/sessions/{session...}", handle: deleteSession, needs: auth.Converse, query: []string{"name", "tenant", "user"}},
		{pattern: "DELETE /v1/users/{user}", handle: eraseUser, needs: auth.Operate, query: []string{"tenant", "dry_run"}},
		{pattern: "GET /v1/runs", handle: listRuns, needs: auth.Read, query: runParameters},
		{pattern: "GET /v1/runs/{run}", handle: getRun, needs: auth.Read},
		{pattern: "GET /v1/runs/{run}/events", handle: a.followRun, needs: auth.Read, query: []string{"types", "after"}, streams: true},
		{pattern: "GET /v1/runs/{run}/steps/{step}/request", handle: getRequest, needs: auth.Inspect},
		{pattern: "POST /v1/runs/{run}/retry", handle: retry, needs: auth.Operate},
		{pattern: "GET /v1/runs/{run}/fork", handle: a.previewFork, needs: auth.Operate},
		{pattern: "POST /v1/runs/{run}/fork", handle: a.fork, needs: auth.Operate},
		{pattern: "POST /v1/runs/{run}/cancel", handle: control((*auth.Client).Cancel), needs: auth.Converse},
		{pattern: "POST /v1/runs/{run}/approve", handle: control((*auth.Client).Approve), needs: auth.Answer},
		{pattern: "POST /v1/runs/{run}/deny", handle: control((*auth.Client).Deny), needs: auth.Answer},
		{pattern: "POST /v1/runs/{run}/answer", handle: answerCall, needs: auth.Answer},
		{pattern: "POST /v1/results/{run}/{token}", handle: a.takeJobResult, exposure: signed},
		{pattern: "GET /v1/unanswered", handle: listUnanswered, needs: auth.Read, query: append([]string{"kind"}, approvalParameters...)},
		{pattern: "GET /v1/approvals", handle: listApprovals, needs: auth.Read, query: approvalParameters},
		{pattern: "POST /v1/runs/{run}/scores", handle: addScore, needs: auth.Answer},
		{pattern: "GET /v1/runs/{run}/scores", handle: listScores, needs: auth.Read},
		{pattern: "GET /v1/backtests", handle: listBacktests, needs: auth.Inspect, query: []string{"limit", "cursor"}},
		{pattern: "GET /v1/backtests/{backtest}", handle: getBacktest, needs: auth.Inspect, query: []string{"limit", "cursor"}},
		{pattern: "GET /v1/usage", handle: getUsage, needs: auth.Read, query: []string{"by", "since", "tenant", "user", "agent"}},
		{pattern: "GET /v1/activity", handle: getActivity, needs: auth.Read, query: []string{"by", "since", "tenant", "user", "agent"}},
		{pattern: "GET /v1/me", handle: getProfile, needs: auth.Read},
		{pattern: "GET /v1/keys", handle: listKeys, needs: auth.Operate},
		{pattern: "POST /v1/keys", handle: addKey, needs: auth.Operate},
		{pattern: "DELETE /v1/keys/{key}", handle: revokeKey, needs: auth.Operate},
		{pattern: "GET /v1/events", handle: a.watch, needs: auth.Read, query: []string{"types"}, streams: true},
		{pattern: "POST /v1/events/{subject}", handle: a.emit},
		{pattern: "POST /v1/hooks/{name}", handle: a.deliver, exposure: signed},
		{pattern: "GET /v1/skills", handle: a.listSkills, query: []string{"q", "tag", "category", "trigger"}},
		{pattern: "GET /v1/skills/{id...}", handle: a.getSkill},
		{pattern: "GET /v1/triggers", handle: a.listTriggers},
		{pattern: "POST /v1/triggers/{id}/pause", handle: setTrigger(a.client.PauseTrigger)},
		{pattern: "POST /v1/triggers/{id}/resume", handle: setTrigger(a.client.ResumeTrigger)},
		{pattern: "GET /v1/deliveries", handle: a.listDeliveries, query: []string{"endpoint", "run", "status", "limit", "cursor"}},
		{pattern: "POST /v1/deliveries/retry", handle: a.retryDeliveries},
		{pattern: "POST /v1/console/links", handle: a.createLink},
		{pattern: "POST /v1/console/sign-in", handle: a.signIn, exposure: public},
		{pattern: "GET /healthz", handle: probe(a.opts.Healthy), exposure: public},
		{pattern: "GET /readyz", handle: probe(a.opts.Ready), exposure: public},
		{pattern: "GET /metrics", handle: mounted(a.opts.Metrics)},
		{pattern: "GET /openapi.yaml", handle: serveOpenAPI, exposure: public},
		{pattern: "GET /", handle: mounted(a.opts.Console), exposure: public},
	}
}

func serveOpenAPI(w http.ResponseWriter, _ *http.Request) error {
	w.Header().Set("Content-Type", "application/yaml")
	_, _ = io.WriteString(w, openAPI) // It fails only if the client has gone.
	return nil
}

// probeTimeout is short, because a supervisor would rather have a no than wait.
const probeTimeout = 2 * time.Second

func probe(check func(context.Context) error) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), probeTimeout)
		defer cancel()
		if err := check(ctx); err != nil {
			return refuse(http.StatusServiceUnavailable, "%v", err)
		}
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, "ok\n")
		return nil
	}
}

// Errors of [Listen].
var (
	ErrListen     = errors.New("cannot serve HTTP")
	ErrNeedsToken = errors.New("HTTP on an address that is not loopback needs a token")
)

// shutdownGrace is how long requests have to finish. A reader that has stalled takes all of it.
const shutdownGrace = 2 * time.Second

// Listen opens HOST:PORT, unless that would let other machines in without a token.
func Listen(address, token string) (net.Listener, error) {
	host, port, err := net.SplitHostPort(address)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return nil, fmt.Errorf("%w on %q, which is not HOST:PORT", ErrListen, address)
	}
	if token == "" && !isLoopback(host) {
		return nil, fmt.Errorf("listen on %s: %w", address, ErrNeedsToken)
	}
	if strings.ContainsFunc(token, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return nil, errors.New("the HTTP token goes in a header, so it must be ASCII with no spaces or line breaks")
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrListen, err)
	}
	return listener, nil
}

// Serve answers on a listener until stop is called, and tells onFailure if it cannot go on.
func (a *API) Serve(listener net.Listener, onFailure func(error)) (stop func()) {
	server := &http.Server{
		Handler:           a,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		WriteTimeout:      2 * time.Minute, // A stream sets its own, for each message.
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10, // A webhook's headers are stored, and JetStream takes 64 KiB of them.
		ErrorLog:          slog.NewLogLogger(a.opts.Logger.Handler(), slog.LevelWarn),
	}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			onFailure(fmt.Errorf("serve HTTP: %w", err))
		}
	}()
	return func() {
		a.EndStreams()
		ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
		defer cancel()
		if err := server.Shutdown(ctx); err != nil {
			_ = server.Close()
		}
	}
}

// requestTimeout bounds every answer but a stream, and one that waits for its run.
const requestTimeout = 30 * time.Second

var uncleanPath = regexp.MustCompile(`//|/\.\.?(/|$)`)

// handler answers a request, or returns an error before it has written anything.
type handler func(http.ResponseWriter, *http.Request) error

type route struct {
	pattern  string
	handle   handler
	exposure exposure
	// needs is what the caller of a private route must be allowed. By default that is [auth.Administer].
	needs auth.Permission
	// query is the parameters that it takes, if any. A misspelled filter must not pass for none.
	query   []string
	streams bool
	// door is set in the route of another protocol.
	door *Door
}

// newMux routes by path alone, because its own answers to a wrong method are plain text.
func (a *API) newMux() *http.ServeMux {
	byPath := map[string]map[string]route{"/v1/": {}, "/v1": {}}
	for _, rt := range slices.Concat(a.routes(), a.doorRoutes()) {
		method, path, _ := strings.Cut(rt.pattern, " ")
		if byPath[path] == nil {
			byPath[path] = map[string]route{}
		}
		byPath[path][method] = rt
		if method == http.MethodGet && !rt.streams {
			byPath[path][http.MethodHead] = rt
		}
	}
	mux := http.NewServeMux()
	for path, methods := range byPath {
		var door *Door
		for _, rt := range methods {
			door = rt.door // No two protocols share a path.
		}
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			if err := a.dispatch(w, r, methods); err != nil {
				a.writeProblem(w, r, door, err)
			}
		})
	}
	return mux
}

func (a *API) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	a.opts.Origins.serve(w, r, a.servePath)
}

func (a *API) servePath(w http.ResponseWriter, r *http.Request) {
	// The mux would redirect it, and a DELETE of the session "a/../b" would erase "b".
	if uncleanPath.MatchString(r.URL.EscapedPath()) {
		a.writeProblem(w, r, nil, invalid("the path has an empty, . or .. segment; in a name, write / as %%2F and . as %%2E"))
		return
	}
	a.mux.ServeHTTP(w, r)
}

func (a *API) dispatch(w http.ResponseWriter, r *http.Request, methods map[string]route) error {
	rt, ok := methods[r.Method]
	if !ok {
		if len(methods) == 0 || r.Pattern == "/" && r.URL.Path != "/" {
			return noRoute(r)
		}
		allowed := strings.Join(slices.Sorted(maps.Keys(methods)), ", ")
		w.Header().Set("Allow", allowed)
		return refuse(http.StatusMethodNotAllowed, "this path takes %s, and not %s", allowed, text.Line(r.Method, 20))
	}
	if !a.opts.Auth.HasToken() && rt.exposure != signed {
		if err := a.checkLocal(r, rt.exposure); err != nil {
			return err
		}
	}
	if !rt.streams && !rt.waits(r) {
		ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
		defer cancel()
		r = r.WithContext(ctx)
	}
	if rt.exposure == private {
		return a.serveCaller(w, r, rt)
	}
	return rt.serve(w, r.WithContext(chain.With(r.Context(), chain.Parse(r.Header.Get(chain.Header)))))
}

// waits reports whether a request asks to be answered only when its run ends or waits.
func (rt route) waits(r *http.Request) bool {
	return slices.Contains(rt.query, "wait") && r.URL.Query().Get("wait") == "true"
}

func (rt route) serve(w http.ResponseWriter, r *http.Request) error {
	if err := rt.checkQuery(r.URL.RawQuery); err != nil {
		return err
	}
	return rt.handle(w, r)
}

func (rt route) checkQuery(raw string) error {
	if !strings.Contains(rt.pattern, " /v1/") || rt.exposure == signed || rt.door != nil {
		return nil // Probes, scrapers, senders of webhooks and the clients of other protocols add parameters of their own.
	}
	query, err := url.ParseQuery(raw)
	if err != nil {
		return invalid("the query is malformed (%v); percent-encode its values", err)
	}
	for name, values := range query {
		switch {
		case len(rt.query) == 0:
			return invalid("there is no parameter %q, and this route takes none; what it needs goes in the path or the body", text.Line(name, 40))
		case !slices.Contains(rt.query, name):
			return invalid("there is no parameter %q; %s", text.Line(name, 40), text.Hint(name, rt.query))
		case len(values) > 1 && !slices.Contains([]string{"types", "status", "label", "score", "session"}, name):
			return invalid("the parameter %q is given %d times; give it once", name, len(values))
		}
	}
	return nil
}

func noRoute(r *http.Request) error {
	return refuse(http.StatusNotFound, "there is nothing at %s; /openapi.yaml lists the routes", text.Line(r.URL.EscapedPath(), 200))
}

// mounted serves another package's handler, which may be nil.
func mounted(h http.Handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if h == nil {
			return noRoute(r)
		}
		inner := &notFoundWriter{ResponseWriter: w}
		h.ServeHTTP(inner, r)
		if inner.missing {
			return noRoute(r)
		}
		return nil
	}
}

// notFoundWriter holds back a mounted handler's 404, so that it can be a problem like any other.
type notFoundWriter struct {
	http.ResponseWriter
	missing bool
}

func (w *notFoundWriter) WriteHeader(status int) {
	w.missing = status == http.StatusNotFound
	if !w.missing {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *notFoundWriter) Write(p []byte) (int, error) {
	if w.missing {
		return len(p), nil
	}
	return w.ResponseWriter.Write(p)
}
