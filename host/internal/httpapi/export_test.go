package httpapi

import (
	"strings"
	"testing"

	"golang.org/x/sync/semaphore"
)

// Route is what openapi.yaml must say of a route.
type Route struct {
	Query  []string
	Public bool
}

// Routes returns the routes, by method and path.
func Routes() map[string]Route {
	all := map[string]Route{}
	for _, rt := range New(Options{}).routes() {
		all[strings.Replace(rt.pattern, "...}", "}", 1)] = Route{Query: rt.query, Public: rt.exposure != private}
	}
	return all
}

// LimitStreamMemory lowers the process's budget for streams until the test ends.
// No other test may have a stream open meanwhile.
func LimitStreamMemory(t *testing.T, bytes int64) {
	whole := budget.free
	budget.free = semaphore.NewWeighted(bytes)
	t.Cleanup(func() { budget.free = whole })
}
