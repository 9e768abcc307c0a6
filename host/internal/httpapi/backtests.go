package httpapi

import (
	"net/http"

	"github.com/keel-agents/keel/backtest"
)

type backtestPage struct {
	Backtests []backtest.Report `json:"backtests"`
	Next      string            `json:"next,omitempty"`
}

func listBacktests(w http.ResponseWriter, r *http.Request) error {
	paging, err := readPaging(r.URL.Query())
	if err != nil {
		return err
	}
	reports, next, err := firstPage(clientOf(r).Backtests(r.Context(), paging.after.ID), paging.limit, func(report backtest.Report) string { return report.ID })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, backtestPage{Backtests: reports, Next: next})
}

// reportPage is a report, with a page of its results.
type reportPage struct {
	backtest.Report
	Results []backtest.Result `json:"results"`
	Next    string            `json:"next,omitempty"`
}

func getBacktest(w http.ResponseWriter, r *http.Request) error {
	paging, err := readPaging(r.URL.Query())
	if err != nil {
		return err
	}
	id := r.PathValue("backtest")
	if err := checkName("backtest's id", id); err != nil {
		return err
	}
	report, err := clientOf(r).Backtest(r.Context(), id)
	if err != nil {
		return err
	}
	results, next, err := firstPage(clientOf(r).BacktestResults(r.Context(), id, paging.after.ID), paging.limit, func(result backtest.Result) string { return result.Cursor })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, reportPage{Report: report, Results: results, Next: next})
}
