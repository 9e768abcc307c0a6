package httpapi

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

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

// admit needs no look at Host or Origin when there is a token: a browser never
// sends one by itself, and no other site's page is allowed to.
func (a *API) admit(r *http.Request, route access) error {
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
