package httpapi

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/text"
)

// exposure is how a route is protected.
type exposure int

const (
	// private routes need a caller, who must have the route's permission.
	private exposure = iota
	// public routes give out no data, and need no token.
	public
	// signed routes check a signature, and are reached through tunnels under any name.
	signed
)

// serveCaller has a private route's handler answer, once the request's caller is known to have the
// route's permission and to reach the run or the agent in its path.
func (a *API) serveCaller(w http.ResponseWriter, r *http.Request, rt route) error {
	ctx, client, done, err := a.opts.Auth.Admit(r.Context(), r.Header)
	if err != nil {
		return err
	}
	defer done()
	if client.May(auth.Operate) {
		ctx = chain.With(ctx, chain.Parse(r.Header.Get(chain.Header)))
	}
	switch run, agent := r.PathValue("run"), r.PathValue("agent"); {
	case run != "":
		err = client.RequireOnRun(ctx, rt.needs, run)
	case agent != "":
		err = client.RequireOnAgent(rt.needs, agent)
	default:
		err = client.Require(rt.needs)
	}
	if err == nil {
		err = rt.serve(w, r.WithContext(context.WithValue(ctx, clientKey{}, client)))
	}
	switch status := statusOf(err); {
	case err == nil:
		return nil
	case ctx.Err() != nil && r.Context().Err() == nil:
		return context.Cause(ctx) // The credentials stopped working meanwhile.
	case status >= http.StatusInternalServerError && !client.May(auth.Administer) && !isWorded(err):
		if r.Context().Err() == nil {
			a.opts.Logger.Warn("a caller's HTTP request failed", "route", r.Pattern, "error", err)
		}
		return refuse(status, hiddenFailure)
	}
	return err
}

// hiddenFailure replaces an error whose text may name subjects, sizes and servers, which are not a tenant's business.
const hiddenFailure = "Keel cannot do this now, and its log says why; try again later"

// isWorded reports whether a handler wrote the error's text for its caller.
func isWorded(err error) bool {
	_, ok := errors.AsType[problem](err)
	return ok
}

type clientKey struct{}

// clientOf returns Keel as the caller of a private route has it.
func clientOf(r *http.Request) *auth.Client { return ClientOf(r.Context()) }

// checkLocal keeps out other machines, and the pages in this machine's browser of sites that are not among
// [Options.Origins]. A port with a token needs neither check, since a browser never sends one by itself.
func (a *API) checkLocal(r *http.Request, route exposure) error {
	const fix = "to serve others, start the runtime without --open"
	// A Go program may have put the handler on any listener.
	if peer, err := netip.ParseAddrPort(r.RemoteAddr); err == nil && !peer.Addr().IsLoopback() {
		return refuse(http.StatusForbidden, "only this machine is served; %s", fix)
	}
	// A site can point its own name at 127.0.0.1, and is then the same origin.
	if !isLoopback((&url.URL{Host: r.Host}).Hostname()) {
		return refuse(http.StatusForbidden, "the Host %q is not localhost or a loopback address; %s", text.Line(r.Host, 100), fix)
	}
	origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
	otherOrigin := origin != "" && origin != "http://"+r.Host && origin != "https://"+r.Host
	// A GET from an image or a script has no Origin. A link to the console must still work.
	otherSite := route == private && (site == "cross-site" || site == "same-site")
	if (otherOrigin || otherSite) && !a.opts.Origins.allow(r) {
		return refuse(http.StatusForbidden, "another site's page may not use this API; call it from that site's server, or list the site in --http-origins")
	}
	return nil
}

func isLoopback(host string) bool {
	addr, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && addr.IsLoopback()
}

const (
	// linkLifetime is how long a link to the console can be used.
	linkLifetime = 10 * time.Minute
	// maxLinks is how many can wait for use. A further one replaces the oldest.
	maxLinks = 100
)

// links is the one-time codes that a browser can trade for the token, so that the
// token is in no address, history or terminal. They end with the process.
type links struct {
	mu     sync.Mutex
	unused []link
}

type link struct {
	// hash is the code's, so that the time of a comparison tells nothing.
	hash    [sha256.Size]byte
	expires time.Time
	// bearer is what asked for the link. A key, which can be revoked, must not buy the runtime's token.
	bearer string
}

func (l *links) issue(bearer string, now time.Time) (code string, expires time.Time) {
	code, expires = rand.Text(), now.Add(linkLifetime)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.unused) == maxLinks {
		l.unused = l.unused[1:]
	}
	l.unused = append(l.unused, link{hash: sha256.Sum256([]byte(code)), expires: expires, bearer: bearer})
	return code, expires
}

func (l *links) redeem(code string, now time.Time) (bearer string, ok bool) {
	hash := sha256.Sum256([]byte(code))
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.IndexFunc(l.unused, func(link link) bool { return link.hash == hash && now.Before(link.expires) })
	if i < 0 {
		return "", false
	}
	bearer = l.unused[i].bearer
	l.unused = slices.Delete(l.unused, i, i+1)
	return bearer, true
}

// consoleLink is the answer to POST /v1/console/links.
type consoleLink struct {
	Code    string    `json:"code"`
	Expires time.Time `json:"expires"`
}

func (a *API) createLink(w http.ResponseWriter, r *http.Request) error {
	code, expires := a.links.issue(auth.Bearer(r.Header), time.Now())
	return writeJSON(w, http.StatusCreated, consoleLink{Code: code, Expires: expires.UTC()})
}

func (a *API) signIn(w http.ResponseWriter, r *http.Request) error {
	r.Body = http.MaxBytesReader(w, r.Body, 1<<10) // Anyone may send it.
	fields, err := readFields[struct {
		Code string `json:"code"`
	}](w, r, `{"code": "…"}`)
	if err != nil {
		return invalid(`the body must be like {"code": "…"}, and under 1 KiB`)
	}
	bearer, valid := a.links.redeem(fields.Code, time.Now())
	if !valid {
		return refuse(http.StatusUnauthorized, "this link has been used or has expired; kctl console prints a new one")
	}
	return writeJSON(w, http.StatusOK, map[string]string{"token": bearer})
}
