// Package httpapi is Keel over HTTP: a translation of the routes in openapi.yaml
// onto the client, with no run logic of its own.
package httpapi

import (
	"cmp"
	"context"
	_ "embed"
	"io"
	"log/slog"
	"net/http"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/kv"
)

//go:embed openapi.yaml
var openAPI string

// Options is what an [API] serves.
type Options struct {
	Client *keel.Client
	// Store remembers the webhooks' deliveries.
	Store *kv.Store
	// Token is the bearer token. Without one, the API answers only this machine,
	// and of its browser's pages only its own.
	Token string
	// Webhooks returns those in force, by name.
	Webhooks func() map[string]Webhook
	// Healthy says why the process needs a restart, and Ready why it should be sent no requests.
	Healthy, Ready func(context.Context) error
	// Console gets each GET that no route takes, outside /v1/. It is not behind the token.
	Console http.Handler
	// Metrics is served at /metrics.
	Metrics http.Handler
	// KeepAlive is how often a stream of events shows that it is alive. It is 15 s by default.
	KeepAlive time.Duration
	Logger    *slog.Logger
}

// API is the handler of every route.
type API struct {
	opts   Options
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
		{pattern: "GET /v1/agents", handle: a.listAgents},
		{pattern: "POST /v1/agents/{agent}/runs", handle: a.prompt},
		{pattern: "GET /v1/agents/{agent}/sessions", handle: a.listSessions, query: []string{"limit", "cursor"}},
		{pattern: "GET /v1/agents/{agent}/sessions/{session...}", handle: a.getSession, query: []string{"name"}},
		{pattern: "DELETE /v1/agents/{agent}/sessions/{session...}", handle: a.deleteSession, query: []string{"name"}},
		{pattern: "GET /v1/runs", handle: a.listRuns, query: []string{"agent", "session", "status", "since", "unknown", "limit", "cursor"}},
		{pattern: "GET /v1/runs/{run}", handle: a.getRun},
		{pattern: "GET /v1/runs/{run}/events", handle: a.followRun, query: []string{"types", "after"}, streams: true},
		{pattern: "GET /v1/runs/{run}/steps/{step}/request", handle: a.getRequest},
		{pattern: "POST /v1/runs/{run}/retry", handle: a.retry},
		{pattern: "POST /v1/runs/{run}/fork", handle: a.fork},
		{pattern: "POST /v1/runs/{run}/cancel", handle: control(a.cancel)},
		{pattern: "POST /v1/runs/{run}/approve", handle: control(a.client.Approve)},
		{pattern: "POST /v1/runs/{run}/deny", handle: control(a.client.Deny)},
		{pattern: "GET /v1/approvals", handle: a.listApprovals, query: []string{"agent", "limit", "cursor"}},
		{pattern: "GET /v1/events", handle: a.watch, query: []string{"types"}, streams: true},
		{pattern: "POST /v1/events/{subject}", handle: a.emit},
		{pattern: "POST /v1/hooks/{name}", handle: a.deliver, access: signed},
		{pattern: "GET /v1/skills", handle: a.listSkills, query: []string{"q", "tag", "category", "trigger"}},
		{pattern: "GET /v1/skills/{id...}", handle: a.getSkill},
		{pattern: "GET /v1/triggers", handle: a.listTriggers},
		{pattern: "POST /v1/triggers/{id}/pause", handle: setTrigger(a.client.PauseTrigger)},
		{pattern: "POST /v1/triggers/{id}/resume", handle: setTrigger(a.client.ResumeTrigger)},
		{pattern: "POST /v1/console/links", handle: a.createLink},
		{pattern: "POST /v1/console/sign-in", handle: a.signIn, access: public},
		{pattern: "GET /healthz", handle: probe(a.opts.Healthy), access: public},
		{pattern: "GET /readyz", handle: probe(a.opts.Ready), access: public},
		{pattern: "GET /metrics", handle: mounted(a.opts.Metrics)},
		{pattern: "GET /openapi.yaml", handle: serveOpenAPI, access: public},
		{pattern: "GET /", handle: mounted(a.opts.Console), access: public},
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
