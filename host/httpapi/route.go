package httpapi

import (
	"context"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/text"
)

// requestTimeout bounds every answer but a stream.
const requestTimeout = 30 * time.Second

var uncleanPath = regexp.MustCompile(`//|/\.\.?(/|$)`)

// handler answers a request, or returns an error before it has written anything.
type handler func(http.ResponseWriter, *http.Request) error

type route struct {
	pattern string
	handle  handler
	access  access
	// query is the parameters that it takes, if any. A misspelled filter must not pass for none.
	query   []string
	streams bool
}

// newMux routes by path alone, because its own answers to a wrong method are plain text.
func (a *API) newMux() *http.ServeMux {
	byPath := map[string]map[string]route{"/v1/": {}, "/v1": {}}
	for _, rt := range a.routes() {
		method, path, _ := strings.Cut(rt.pattern, " ")
		if byPath[path] == nil {
			byPath[path] = map[string]route{}
		}
		if byPath[path][method] = rt; method == http.MethodGet && !rt.streams {
			byPath[path][http.MethodHead] = rt
		}
	}
	mux := http.NewServeMux()
	for path, methods := range byPath {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			if err := a.dispatch(w, r, methods); err != nil {
				a.writeProblem(w, r, err)
			}
		})
	}
	return mux
}

func (a *API) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	// The mux would redirect it, and a DELETE of the session "a/../b" would erase "b".
	if uncleanPath.MatchString(r.URL.EscapedPath()) {
		a.writeProblem(w, r, invalid("the path has an empty, . or .. segment; in a name, write / as %%2F and . as %%2E"))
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
	if err := a.admit(r, rt.access); err != nil {
		return err
	}
	if err := rt.checkQuery(r.URL.RawQuery); err != nil {
		return err
	}
	r = r.WithContext(chain.With(r.Context(), chain.Parse(r.Header.Get(chain.Header))))
	if !rt.streams {
		ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
		defer cancel()
		r = r.WithContext(ctx)
	}
	return rt.handle(w, r)
}

func (rt route) checkQuery(raw string) error {
	if !strings.Contains(rt.pattern, " /v1/") || rt.access == signed {
		return nil // Probes, scrapers and senders of webhooks add parameters of their own.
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
		case len(values) > 1 && name != "types":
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
		guest := &guestWriter{ResponseWriter: w}
		if h.ServeHTTP(guest, r); guest.missing {
			return noRoute(r)
		}
		return nil
	}
}

// guestWriter holds back a mounted handler's 404, so that it can be a problem like any other.
type guestWriter struct {
	http.ResponseWriter
	missing bool
}

func (w *guestWriter) WriteHeader(status int) {
	if w.missing = status == http.StatusNotFound; !w.missing {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *guestWriter) Write(p []byte) (int, error) {
	if w.missing {
		return len(p), nil
	}
	return w.ResponseWriter.Write(p)
}
