package httpapi

import (
	"cmp"
	"errors"
	"net/http"
	"strconv"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

func eraseUser(w http.ResponseWriter, r *http.Request) error {
	query, client := r.URL.Query(), clientOf(r)
	if query.Has("tenant") && query.Get("tenant") == "" {
		return invalid("tenant is empty; name one, or leave it out")
	}
	var opts keel.EraseOptions
	if query.Has("dry_run") {
		dry, err := strconv.ParseBool(cmp.Or(query.Get("dry_run"), "true"))
		if err != nil {
			return invalid("dry_run must be true or false")
		}
		opts.DryRun = dry
	}
	user := events.Owner{Tenant: cmp.Or(query.Get("tenant"), client.Caller().Tenant), User: r.PathValue("user")}
	erased, err := client.EraseUser(r.Context(), user, opts)
	if errors.Is(err, keel.ErrUnknownSession) {
		return refuse(http.StatusNotFound, "no such user")
	}
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, erased)
}
