package httpapi

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// access is who may use a route.
type access int

const (
	private access = iota
	// public routes give out no data, and need no token.
	public
	// signed routes check a signature, and are reached through tunnels under any name.
	signed
)

// authorize need not check Host or Origin when there is a token: a browser never
// sends one by itself, and no other site's page is allowed to.
func (a *API) authorize(r *http.Request, route access) error {
	switch {
	case route == signed:
		return nil
	case a.opts.Token == "":
		return checkLocal(r, route)
	case route == public:
		return nil
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return refuse(http.StatusUnauthorized, "send the header Authorization: Bearer TOKEN; kctl env prints the token, and kctl console a link for the browser")
	}
	// Hashed, so that the time taken does not even tell the length.
	got, want := sha256.Sum256([]byte(strings.TrimSpace(token))), sha256.Sum256([]byte(a.opts.Token))
	if subtle.ConstantTimeCompare(got[:], want[:]) != 1 {
		return refuse(http.StatusUnauthorized, "the token is wrong; kctl env prints the right one")
	}
	return nil
}

// checkLocal keeps out other machines, and other sites' pages in this machine's browser.
func checkLocal(r *http.Request, route access) error {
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
	if otherOrigin || otherSite {
		return refuse(http.StatusForbidden, "another site's page may not use this API; call it from that site's server")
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
}

func (l *links) issue(now time.Time) (code string, expires time.Time) {
	code, expires = rand.Text(), now.Add(linkLifetime)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.unused) == maxLinks {
		l.unused = l.unused[1:]
	}
	l.unused = append(l.unused, link{hash: sha256.Sum256([]byte(code)), expires: expires})
	return code, expires
}

func (l *links) redeem(code string, now time.Time) bool {
	hash := sha256.Sum256([]byte(code))
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.IndexFunc(l.unused, func(link link) bool { return link.hash == hash && now.Before(link.expires) })
	if i >= 0 {
		l.unused = slices.Delete(l.unused, i, i+1)
	}
	return i >= 0
}

// consoleLink is the answer to POST /v1/console/links.
type consoleLink struct {
	Code    string    `json:"code"`
	Expires time.Time `json:"expires"`
}

func (a *API) createLink(w http.ResponseWriter, _ *http.Request) error {
	code, expires := a.links.issue(time.Now())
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
	valid := a.links.redeem(fields.Code, time.Now())
	if !valid {
		return refuse(http.StatusUnauthorized, "this link has been used or has expired; kctl console prints a new one")
	}
	return writeJSON(w, http.StatusOK, map[string]string{"token": a.opts.Token})
}
