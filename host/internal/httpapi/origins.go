package httpapi

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/rs/cors"

	"github.com/keel-agents/keel/internal/text"
)

// ErrOrigin is the error of [ParseOrigins].
var ErrOrigin = errors.New("cannot allow the origin")

// preflightLifetime is how long a browser may keep the answer to a preflight request.
const preflightLifetime = 10 * time.Minute

// Origins is the other sites whose pages may call the API. The zero value allows none.
type Origins struct{ cors *cors.Cors }

// ParseOrigins takes origins such as "https://app.example.com". The origin "*" stands for all, and needs
// a token: without one, any page that the user visits could prompt and approve.
func ParseOrigins(given []string, token string) (Origins, error) {
	var origins []string
	for _, entry := range given {
		origin, valid := asBrowsersSend(strings.TrimSpace(entry))
		switch {
		case !valid:
			return Origins{}, fmt.Errorf("%w %q, which is not like https://app.example.com or http://localhost:3000", ErrOrigin, text.Line(entry, 100))
		case origin == "*" && token == "":
			return Origins{}, fmt.Errorf(`%w "*" without a token, since every site could then prompt and approve`, ErrOrigin)
		}
		origins = append(origins, origin)
	}
	if len(origins) == 0 {
		return Origins{}, nil // To the library, an empty list means all.
	}
	// Cookies are not allowed, since the API reads none.
	return Origins{cors.New(cors.Options{
		AllowedOrigins: origins,
		AllowedMethods: []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodDelete},
		AllowedHeaders: []string{"*"}, // Each SDK adds some of its own.
		ExposedHeaders: []string{"*"},
		MaxAge:         int(preflightLifetime.Seconds()),
	})}, nil
}

// asBrowsersSend drops what an address bar may add to an origin: a last slash, and the scheme's default port.
func asBrowsersSend(origin string) (_ string, valid bool) {
	if origin == "*" {
		return origin, true
	}
	origin = strings.TrimSuffix(strings.ToLower(origin), "/")
	u, err := url.Parse(origin)
	if err != nil || u.Hostname() == "" || origin != u.Scheme+"://"+u.Host {
		return "", false
	}
	if strings.ContainsFunc(u.Host, func(c rune) bool { return c == '*' || c > '~' }) {
		return "", false // A browser sends such a name as punycode, and a wildcard is easily too wide.
	}
	defaultPorts := map[string]string{"http": ":80", "https": ":443"}
	return strings.TrimSuffix(origin, defaultPorts[u.Scheme]), true
}

// allow reports whether a request comes from a page of one of the origins.
func (o Origins) allow(r *http.Request) bool {
	return o.cors != nil && r.Header.Get("Origin") != "" && o.cors.OriginAllowed(r)
}

// serve answers an allowed page's preflight requests, and adds the CORS headers to next's answers to it.
// For any other request it only calls next.
func (o Origins) serve(w http.ResponseWriter, r *http.Request, next http.HandlerFunc) {
	if o.allow(r) {
		o.cors.ServeHTTP(w, r, next)
		return
	}
	next(w, r)
}
