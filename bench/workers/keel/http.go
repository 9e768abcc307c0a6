package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bench/internal/work"
)

func (w *worker) listOverHTTP(ctx context.Context, o work.Order, _ int) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("%s/v1/runs?limit=%d", w.host.HTTPURL(), page), nil)
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer "+w.host.HTTPToken())
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		return fmt.Errorf("GET /v1/runs: %s", res.Status)
	}
	var listed struct {
		Runs []keel.Run `json:"runs"`
	}
	if err := json.NewDecoder(res.Body).Decode(&listed); err != nil {
		return err
	}
	return counted(len(listed.Runs), min(page, o.Stored))
}
