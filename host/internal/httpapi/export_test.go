package httpapi

import "strings"

// Route is what openapi.yaml must say of a route.
type Route struct {
	Query  []string
	Public bool
}

// Routes returns the routes, by method and path.
func Routes() map[string]Route {
	all := map[string]Route{}
	for _, rt := range New(Options{}).routes() {
		all[strings.Replace(rt.pattern, "...}", "}", 1)] = Route{Query: rt.query, Public: rt.access != private}
	}
	return all
}
