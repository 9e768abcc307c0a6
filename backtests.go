package keel

import (
	"context"
	"errors"
	"iter"
	"strconv"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// ErrUnknownBacktest means that no report has an id, or that none of its results is left.
var ErrUnknownBacktest = errors.New("no such backtest")

// BacktestFilter narrows what is read of the kept backtests. The zero value reads all.
type BacktestFilter struct {
	// Match, if set, keeps only the results of the runs whose agent and owner it accepts. A summary counts only those.
	Match func(agent string, owner events.Owner) bool
	// After is the ID of the last report that was seen, or for [Client.BacktestResults] the Cursor of the last result.
	After string
}

// Backtests yields the reports of the backtests that asked a model, newest first. A result goes when
// its run is erased, and a report that has none left is not listed.
func (c *Client) Backtests(ctx context.Context, f BacktestFilter) iter.Seq2[backtest.Report, error] {
	return func(yield func(backtest.Report, error) bool) {
		all, err := c.store().Backtests(ctx)
		if err != nil {
			yield(backtest.Report{}, err)
			return
		}
		for _, report := range all {
			if f.After != "" && report.ID >= f.After {
				continue
			}
			report, err := c.summarize(ctx, report, f)
			if errors.Is(err, ErrUnknownBacktest) {
				continue
			}
			if !yield(report, err) {
				return
			}
		}
	}
}

// Backtest returns one report, or [ErrUnknownBacktest]. It ignores f.After.
func (c *Client) Backtest(ctx context.Context, id string, f BacktestFilter) (backtest.Report, error) {
	report, err := c.store().Backtest(ctx, id)
	if errors.Is(err, bus.ErrNotFound) {
		return backtest.Report{}, ErrUnknownBacktest
	}
	if err != nil {
		return backtest.Report{}, err
	}
	return c.summarize(ctx, report, f)
}

func (c *Client) summarize(ctx context.Context, report backtest.Report, f BacktestFilter) (backtest.Report, error) {
	for result, err := range c.BacktestResults(ctx, report.ID, BacktestFilter{Match: f.Match}) {
		if err != nil {
			return backtest.Report{}, err
		}
		report.Summary.Add(result)
	}
	if report.Summary.Runs == 0 {
		return backtest.Report{}, ErrUnknownBacktest
	}
	return report, nil
}

// BacktestResults yields a report's results, in the order in which its runs were tested. It yields
// nothing for a report that is unknown, and may yield [ErrBadCursor].
func (c *Client) BacktestResults(ctx context.Context, id string, f BacktestFilter) iter.Seq2[backtest.Result, error] {
	return func(yield func(backtest.Result, error) bool) {
		after, err := strconv.ParseUint("0"+f.After, 10, 63)
		if err != nil {
			yield(backtest.Result{}, ErrBadCursor)
			return
		}
		for result, err := range c.store().BacktestResults(ctx, id, after) {
			if err == nil && f.Match != nil && !f.Match(result.Agent, result.Owner) {
				continue
			}
			if !yield(result, err) {
				return
			}
		}
	}
}
