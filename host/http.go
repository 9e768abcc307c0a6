package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/console"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/kv"
)

// Errors of [Start] about [Options.HTTP].
var (
	// ErrHTTPListen means that the address is malformed or in use.
	ErrHTTPListen = httpapi.ErrListen
	// ErrHTTPNeedsToken means that the address is not loopback, and [Options.Open] left the API without a token.
	ErrHTTPNeedsToken = httpapi.ErrNeedsToken
	// ErrHTTPOrigin means that one of [Options.HTTPOrigins] is malformed, or is "*" while the API has no token.
	ErrHTTPOrigin = httpapi.ErrOrigin
)

// httpServer is the HTTP API and, if the host opened a port for it, its listener.
type httpServer struct {
	api      *httpapi.API
	auth     *auth.Authenticator
	origins  httpapi.Origins
	listener net.Listener
	stop     func()
	webhooks atomic.Pointer[map[string]config.Webhook]
}

// Handler returns the HTTP API and the console, for a program that has a server of its own.
// It asks for [Host.HTTPToken], a key or a JWT. Close the host before that server, whose shutdown would
// wait for the readers of events.
func (h *Host) Handler() http.Handler {
	h.access.save()
	return h.http.api
}

// HTTPURL returns where the host serves HTTP, or "" if it opened no port for that.
func (h *Host) HTTPURL() string {
	if h.http.listener == nil {
		return ""
	}
	return "http://" + h.http.listener.Addr().String()
}

// PublicURL returns [Options.PublicURL] with no slash at its end, or else [Host.HTTPURL]. If that is on all
// interfaces, it has the machine's name in place of the address.
func (h *Host) PublicURL() string {
	if h.opts.PublicURL != "" || h.http.listener == nil {
		return strings.TrimRight(h.opts.PublicURL, "/")
	}
	address, _ := netip.ParseAddrPort(h.http.listener.Addr().String()) // It is a TCP listener.
	name, err := os.Hostname()
	if err != nil || !address.Addr().IsUnspecified() {
		return h.HTTPURL()
	}
	return fmt.Sprintf("http://%s:%d", name, address.Port())
}

// checkPublicURL does not repeat the URL in its error, since a wrong one may hold a password.
func checkPublicURL(public string) error {
	u, err := url.Parse(public)
	isWeb := err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != ""
	if public != "" && (!isWeb || u.User != nil || strings.ContainsAny(public, "?# ")) {
		return errors.New("the public URL must be like https://keel.example.com, perhaps with a path, and with no user, query or fragment")
	}
	return nil
}

// listenHTTP comes before any work is taken, so that a port in use cuts none short.
func (h *Host) listenHTTP(context.Context) (err error) {
	if err := checkPublicURL(h.opts.PublicURL); err != nil {
		return err
	}
	h.http.origins, err = httpapi.ParseOrigins(h.opts.HTTPOrigins, h.access.http)
	if err != nil || h.opts.HTTP == "" {
		return err
	}
	h.http.listener, err = httpapi.Listen(h.opts.HTTP, h.access.http)
	switch {
	case h.opts.HTTPOptional && errors.Is(err, httpapi.ErrListen):
		h.log.Warn("going on without the HTTP API, console and webhooks", "error", err)
		return nil
	case err == nil && h.access.http == "" && h.opts.Token != "":
		h.log.Warn("NATS has a token and HTTP has none, so any program on this machine can prompt and approve", "url", h.HTTPURL())
	}
	return err
}

// prepareAuth comes before the config is applied, which gives it the identity provider.
func (h *Host) prepareAuth(context.Context) error {
	h.http.auth = auth.NewAuthenticator(auth.Options{Client: h.client, Store: kv.New(h.bus), Quotas: h.quotas, Token: h.access.http, HTTP: h.httpClient, Logger: h.log})
	return nil
}

func (h *Host) serveHTTP(context.Context) error {
	h.http.api = httpapi.New(httpapi.Options{
		Client: h.client, Store: kv.New(h.bus), Auth: h.http.auth, Logger: h.log, Healthy: h.healthy, Ready: h.ready, Metrics: h.telemetry.Handler(),
		Origins:  h.http.origins,
		Doors:    h.doors(),
		Await:    doors.Await,
		Console:  console.Handler(),
		Catalog:  h.catalogFor,
		Webhooks: func() map[string]config.Webhook { return *h.http.webhooks.Load() },
	})
	h.http.stop = h.http.api.EndStreams
	if h.http.listener != nil {
		h.http.stop = h.http.api.Serve(h.http.listener, h.fail)
	}
	return nil
}

// catalogFor returns nil unless this host runs an agent. Another process may have other models and keys.
func (h *Host) catalogFor(agent string) httpapi.Catalog {
	h.reload() // A run would see a config that was saved a moment ago.
	if !h.opts.has(RoleAgents) || !slices.Contains(h.catalog.Names(), agent) {
		return nil
	}
	return h.catalog
}

func (s *httpServer) close() {
	if s.stop != nil {
		s.stop()
	}
	if s.listener != nil {
		_ = s.listener.Close() // It is still open only if the start failed.
	}
}

// healthy ignores an outage of NATS, which a restart of this process would not fix.
func (h *Host) healthy(context.Context) error {
	if err := h.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (h *Host) ready(ctx context.Context) error {
	if err := h.healthy(ctx); err != nil {
		return err
	}
	if h.closed.Load() {
		return errors.New("the runtime is stopping")
	}
	return h.bus.Store.Ready(ctx)
}
