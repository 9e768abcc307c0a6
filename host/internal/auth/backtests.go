package auth

import (
	"context"
	"iter"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/backtest"
)

// Backtests yields the kept reports that have a run within the caller's reach, each summed up from only
// those runs. Like the two methods below it needs [Inspect], since a report shows system prompts and arguments.
func (c *Client) Backtests(ctx context.Context, after string) iter.Seq2[backtest.Report, error] {
	if err := c.id.require(Inspect); err != nil {
		return failed[backtest.Report](err)
	}
	return c.keel.Backtests(ctx, keel.BacktestFilter{Match: c.id.reaches, After: after})
}

// Backtest returns one of those reports, or [keel.ErrUnknownBacktest].
func (c *Client) Backtest(ctx context.Context, id string) (backtest.Report, error) {
	if err := c.id.require(Inspect); err != nil {
		return backtest.Report{}, err
	}
	return c.keel.Backtest(ctx, id, keel.BacktestFilter{Match: c.id.reaches})
}

// BacktestResults yields a report's results for the runs within the caller's reach.
func (c *Client) BacktestResults(ctx context.Context, id, after string) iter.Seq2[backtest.Result, error] {
	if err := c.id.require(Inspect); err != nil {
		return failed[backtest.Result](err)
	}
	return c.keel.BacktestResults(ctx, id, keel.BacktestFilter{Match: c.id.reaches, After: after})
}
