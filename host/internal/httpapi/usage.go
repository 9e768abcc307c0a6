package httpapi

import (
	"cmp"
	"net/http"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

func getUsage(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	since, sinceErr := text.ParseSinceIn(query.Get("since"), time.UTC)
	filter := keel.UsageFilter{
		By: cmp.Or(keel.UsageBy(query.Get("by")), keel.ByAgent), Since: since,
		Tenant: query.Get("tenant"), User: query.Get("user"), Agent: query.Get("agent"),
	}
	if err := cmp.Or(badParameter("by", filter.By.Check()), badParameter("since", sinceErr), checkOwner(query)); err != nil {
		return err
	}
	totals, err := clientOf(r).Usage(r.Context(), filter)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, map[string][]keel.UsageTotal{"usage": orEmpty(totals)})
}
