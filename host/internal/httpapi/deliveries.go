package httpapi

import (
	"net/http"

	"github.com/keel-agents/keel"
)

type deliveryPage struct {
	Deliveries []keel.Delivery `json:"deliveries"`
	Next       string          `json:"next,omitempty"`
}

func (a *API) listDeliveries(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	paging, err := readPaging(query)
	if err != nil {
		return err
	}
	filter := keel.DeliveryFilter{Endpoint: query.Get("endpoint"), Run: query.Get("run"), Status: keel.DeliveryStatus(query.Get("status"))}
	all, err := a.client.Deliveries(r.Context(), filter)
	if err != nil {
		return err
	}
	each := func(yield func(keel.Delivery, error) bool) {
		for _, d := range all {
			if !yield(d, nil) {
				return
			}
		}
	}
	page, next, err := pageOf(each, paging, func(d keel.Delivery) cursor { return cursor{ID: d.ID, Time: d.Time} })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, deliveryPage{Deliveries: page, Next: next})
}

func (a *API) retryDeliveries(w http.ResponseWriter, r *http.Request) error {
	filter, err := readFields[keel.DeliveryFilter](w, r, `{"endpoint": "ops", "status": "failed"}`)
	if err != nil {
		return err
	}
	retried, err := a.client.RetryDeliveries(r.Context(), filter)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, map[string]int{"retried": retried})
}
