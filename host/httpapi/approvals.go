package httpapi

import (
	"net/http"

	"github.com/keel-agents/keel"
)

type approvalPage struct {
	Approvals []keel.Approval `json:"approvals"`
	Next      string          `json:"next,omitempty"`
}

func (a *API) listApprovals(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	paging, err := readPaging(query)
	if err != nil {
		return err
	}
	page := approvalPage{Approvals: []keel.Approval{}}
	for approval, err := range a.client.Approvals(r.Context(), keel.ApprovalFilter{Agent: query.Get("agent"), After: paging.after.ID}) {
		if err != nil {
			return err
		}
		if len(page.Approvals) == paging.limit {
			page.Next = cursor{ID: page.Approvals[paging.limit-1].Cursor}.String()
			break
		}
		page.Approvals = append(page.Approvals, approval)
	}
	return writeJSON(w, http.StatusOK, page)
}
