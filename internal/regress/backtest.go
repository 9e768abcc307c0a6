// Package regress puts recorded runs through a candidate config, for kctl test, kctl backtest and Go tests.
// Both commands rest on [loop.Recording.Compare], and a backtest that asks a model on [loop.Recording.Rerun].
//
// Nothing here can run a tool, send a reply or change a session. A [Backtest] has a candidate that only
// describes its tools, the models, and runs that it can read and keep answers for.
//
//	test.go      [Check] is kctl test, for one saved run
//	backtest.go  [Backtest.Run] tests many runs; begin here
//	trial.go     one run's test, and its outcome
//	checks.go    --expect and --judge
//	ask.go       a model call: stored answers, --max-dollars and rate limits
//	estimate.go  what asking should cost, and whether the models may be asked at all
//	runs.go      where the runs come from, and where their answers are kept
package regress

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"time"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/providers"
)

// Backtest is a candidate config, and how to test runs under it. Only Candidate is required.
type Backtest struct {
	Candidate *agents.Candidate
	// Expect is the checks, from [CompileCheck].
	Expect []Expectation
	// Parallel is how many runs are tested at once. It is 1 by default.
	Parallel int

	// Models is asked for each request that differs. If it is nil no model is, and the fields below have no effect.
	Models *providers.Registry
	// Judge is a question about each pair of answers. JudgeModel answers it, or else the candidate's model for that run.
	Judge      string
	JudgeModel *events.ModelSpec
	// Repeat is how many times each run is also asked anew under its own config.
	Repeat int
	// MaxDollars bounds what one call of Run pays. It is no limit if it is 0.
	MaxDollars float64
	// Reserve returns the next free time under a provider's rate limit, whose calls are to be gap apart.
	// By default the limit counts only this backtest's calls.
	Reserve func(ctx context.Context, provider string, gap time.Duration) (time.Time, error)
	// OnRetry, if set, is told why a model call is about to be tried again.
	OnRetry func(reason string)

	purse purse
	rates localRates
}

// Expectation is a compiled check.
type Expectation struct {
	source    string
	condition *expr.Expr
}

// ErrMaxDollars means that a run was left untested, since asking for it would pass MaxDollars.
var ErrMaxDollars = errors.New("--max-dollars was reached")

// Run tests runs, and yields their results in the same order. It holds only those that are under way.
// After [ErrMaxDollars] it goes on with the runs that cost nothing. Any other error is the last.
func (b *Backtest) Run(ctx context.Context, runs iter.Seq2[Recorded, error]) iter.Seq2[backtest.Result, error] {
	return inOrder(ctx, b.Parallel, runs, b.test)
}

// Paid returns what the model calls have consumed so far.
func (b *Backtest) Paid() events.Usage { return b.purse.total() }

// inOrder calls work for several runs at once, and yields what it returns in the order of the runs.
// It returns only when no call is under way.
func inOrder[T any](ctx context.Context, parallel int, runs iter.Seq2[Recorded, error], work func(context.Context, Recorded) (T, error)) iter.Seq2[T, error] {
	type done struct {
		value T
		err   error
	}
	return func(yield func(T, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		queue := make(chan chan done, max(parallel, 1)-1) // One more is being waited for.
		go func() {
			defer close(queue)
			for run, err := range runs {
				result := make(chan done, 1)
				queue <- result
				if err := cmp.Or(err, context.Cause(ctx)); err != nil {
					result <- done{err: err}
					return
				}
				go func() {
					value, err := work(ctx, run)
					result <- done{value, err}
				}()
			}
		}()
		defer func() {
			cancel()
			for result := range queue {
				<-result
			}
		}()
		for result := range queue {
			d := <-result
			if !yield(d.value, d.err) || d.err != nil && !errors.Is(d.err, ErrMaxDollars) {
				return
			}
		}
	}
}
