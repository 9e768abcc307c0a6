package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/kctl/internal/report"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/regress"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers/gemini"
	"github.com/keel-agents/keel/providers/openai"
)

// readersAtOnce is how many runs are read at once when no model is asked. Each mostly waits for the server.
const readersAtOnce = 16

// backtestJob is one call of kctl backtest on runs.
type backtestJob struct {
	*app
	flags  *backtestFlags
	test   *regress.Backtest
	report backtest.Report
	// candidate is the same for a command that is run again, so that it finds the answers that were paid for.
	candidate string
	// client and store are nil for files, if no server answers or no model is asked.
	client *keel.Client
	store  *kv.Store

	// total is 0 if the runs have not been counted.
	total                     int
	tested, untested, unended atomic.Int64
}

func (a *app) backtestRuns(cmd *cobra.Command, f *backtestFlags, files []string) error {
	job, err := a.newBacktestJob(f)
	if err != nil {
		return err
	}
	ctx := cmd.Context()
	if len(files) > 0 && !f.ask {
		return job.run(ctx, regress.Each(regress.Files(files, job.candidate)))
	}
	nc, err := a.connect()
	if err == nil {
		defer nc.Close()
		err = job.useStore(cmd, nc)
	}
	switch {
	case len(files) > 0: // They need no server, so its errors only mean that the report is not kept.
		return job.run(ctx, regress.Each(regress.Files(files, job.candidate)))
	case err != nil:
		return err
	default:
		return job.run(ctx, regress.NewStored(job.client, job.store, job.candidate).Runs(ctx, f.filter.Filter, func() { job.unended.Add(1) }))
	}
}

func (a *app) newBacktestJob(f *backtestFlags) (*backtestJob, error) {
	sources := sourcesOf(f.config)
	candidate, err := config.LoadCandidate(sources)
	if err != nil {
		return nil, err
	}
	candidate.Model = f.model
	if f.model != "" {
		if _, err := candidate.ResolveModel(f.model); err != nil {
			return nil, fmt.Errorf("--model: %w", err)
		}
	}
	started := time.Now().UTC()
	job := &backtestJob{
		app: a, flags: f, candidate: naming.Digest(config.Absolute(sources.Path), f.model),
		test: &regress.Backtest{Candidate: candidate, Expect: f.checks, Parallel: readersAtOnce},
		report: backtest.Report{
			ID:      "bt_" + strings.Replace(started.Format("20060102150405.000"), ".", "", 1) + strings.ToLower(rand.Text()[:6]),
			Started: started, Model: f.model, Judge: f.judge,
		},
	}
	if sources.Path != "" {
		job.report.Config = filepath.Base(sources.Path)
	}
	if !f.ask {
		return job, nil
	}
	return job, job.addModels(sources)
}

func (j *backtestJob) addModels(sources config.Sources) (err error) {
	f, test := j.flags, j.test
	test.Models, err = config.LoadModels(sources, config.SDKs{"openai": config.AsConstructor(openai.New), "gemini": config.AsConstructor(gemini.New)})
	if err != nil {
		return err
	}
	if f.judgeModel != "" {
		judge, err := test.Models.Resolve(f.judgeModel)
		if err != nil {
			return fmt.Errorf("--judge-model: %w", err)
		}
		test.JudgeModel = &judge
	}
	test.Judge, test.Repeat, test.MaxDollars, test.Parallel = f.judge, f.repeat, f.maxDollars, f.parallel
	var once sync.Once
	test.OnRetry = func(reason string) {
		once.Do(func() {
			fmt.Fprintln(j.console.Log, "A model call failed, and is being tried again:", text.Line(reason, 500))
		})
	}
	return nil
}

// useStore makes the job read and keep things in a server's store, if that is Keel's.
func (j *backtestJob) useStore(cmd *cobra.Command, nc *nats.Conn) error {
	if err := refuseNewerStore(cmd, nc); err != nil {
		return err
	}
	b, busErr := bus.New(nc)
	client, clientErr := keel.New(nc)
	if err := cmp.Or(busErr, clientErr); err != nil {
		return err
	}
	if _, err := b.Streams.Info(cmd.Context(), bus.RunStream); err != nil {
		return fmt.Errorf("the runs at %s cannot be read: %w.\n%s", redact(nc.ConnectedUrl()), err, howToStart)
	}
	j.client, j.store = client, kv.New(b)
	j.test.Reserve = j.store.ReserveRate // The runtime's own calls count against the same limit.
	return nil
}

func (j *backtestJob) run(ctx context.Context, runs iter.Seq2[regress.Recorded, error]) error {
	files, err := report.Create(j.flags.html, j.flags.junit) // First, so that a wrong path costs nothing.
	if err != nil {
		return err
	}
	defer files.Close()
	var chosen []regress.Recorded
	if j.flags.ask || j.flags.sample > 0 {
		chosen, err = regress.Sample(runs, j.flags.sample)
		if err != nil {
			return err
		}
		runs, j.total = regress.Each(chosen), len(chosen)
	}
	if j.flags.ask && j.total > 0 {
		if err := j.beginAsking(ctx, runs); err != nil {
			return err
		}
	}
	if err := j.testAll(ctx, runs, files); err != nil {
		return err
	}
	if err := j.finish(ctx, files); err != nil {
		return err
	}
	if j.flags.ask && j.report.Stopped == "" {
		for _, run := range chosen { // The next backtest is to ask anew.
			if err := run.ForgetAnswers(ctx); err != nil {
				return err
			}
		}
	}
	return j.verdict()
}

// beginAsking says what the backtest should cost, and stores its report.
func (j *backtestJob) beginAsking(ctx context.Context, runs iter.Seq2[regress.Recorded, error]) error {
	stop := j.working("estimating the cost")
	e, err := j.test.Estimate(ctx, runs)
	stop()
	if err != nil {
		return err
	}
	cost := "should cost about " + cmp.Or(cli.Dollars(e.Usage.Dollars), "$0")
	if e.Unpriced != "" {
		cost = "will cost an unknown amount, since " + text.Line(e.Unpriced, 200) + " has no price"
	}
	fmt.Fprintf(j.console.Log, "Asking for %d of %s %s: about %s, %d tokens in and %d out.\n",
		e.Runs, text.Count(j.total, "run"), cost, text.Count(e.Calls, "model call"), e.Usage.Input, e.Usage.Output)
	if j.store == nil {
		return nil
	}
	return j.store.SaveBacktest(ctx, j.report)
}

func (j *backtestJob) testAll(ctx context.Context, runs iter.Seq2[regress.Recorded, error], files *report.Files) error {
	defer j.console.Progress(j.progress)()
	screen := report.Terminal{Out: j.console.Out, Palette: cli.Palette(j.console.OutColour())}
	for result, err := range j.test.Run(ctx, runs) {
		switch {
		case errors.Is(err, regress.ErrMaxDollars):
			j.untested.Add(1)
			continue
		case err != nil && j.test.Paid().Input > 0:
			return fmt.Errorf("%w; run the same command again, and no answer is paid for twice", err)
		case err != nil:
			return err
		}
		j.report.Summary.Add(result)
		if j.json {
			cli.PrintJSON(j.console.Out, result)
		} else if j.flags.ask || len(result.Checks) > 0 {
			j.console.EndLine()
			screen.Result(result)
		}
		if err := files.Add(result); err != nil {
			return err
		}
		if j.flags.ask && j.store != nil && result.Run != "" {
			if err := j.store.SaveBacktestResult(ctx, j.report.ID, result); err != nil {
				return err
			}
		}
		j.countTested()
	}
	return nil
}

// countTested also prints each tenth of the way to a log, such as CI's, which shows no status line.
func (j *backtestJob) countTested() {
	tested := int(j.tested.Add(1))
	if j.flags.ask && !term.IsTerminal(int(os.Stderr.Fd())) && tested*10/j.total != (tested-1)*10/j.total {
		fmt.Fprintln(j.console.Log, j.progress())
	}
}

func (j *backtestJob) progress() string {
	line := fmt.Sprint("tested ", j.tested.Load())
	if j.total > 0 {
		line += fmt.Sprint(" of ", j.total)
	}
	if paid := cli.Dollars(j.test.Paid().Dollars); paid != "" {
		line += ", for " + paid
	}
	return line
}

// finish prints the summary, and completes the files and the kept report.
func (j *backtestJob) finish(ctx context.Context, files *report.Files) error {
	if n := int(j.unended.Load()); n > 0 {
		fmt.Fprintf(j.console.Log, "Left out %s that had not ended.\n", text.Count(n, "run"))
	}
	if n := int(j.untested.Load()); n > 0 {
		j.report.Stopped = fmt.Sprintf("stopped at --max-dollars %g, with %s untested", j.flags.maxDollars, text.Count(n, "run"))
	} else if j.report.Summary.Runs == 0 {
		return errors.New("no run that has ended matches, so nothing was tested; kctl runs lists them")
	}
	j.report.Finished, j.report.Summary.Paid = time.Now().UTC(), j.test.Paid()
	screen := report.Terminal{Out: j.console.Out, Palette: cli.Palette(j.console.OutColour())}
	if j.json {
		screen = report.Terminal{Out: j.console.Err}
	}
	screen.Summary(j.report)
	if err := files.Finish(j.report); err != nil || !j.flags.ask {
		return err
	}
	if j.store == nil {
		fmt.Fprintln(j.console.Log, "The report is not kept, since no store of Keel's answers.")
		return nil
	}
	if err := j.store.SaveBacktest(ctx, j.report); err != nil {
		return err
	}
	for _, err := range j.client.BacktestResults(ctx, j.report.ID, keel.BacktestFilter{}) {
		if err == nil {
			fmt.Fprintf(j.console.Log, "The report is kept at GET /v1/backtests/%s.\n", j.report.ID)
		}
		return err
	}
	fmt.Fprintln(j.console.Log, "The report is not kept, since the store has none of the runs that were tested.")
	return nil
}

func (j *backtestJob) verdict() error {
	switch s := j.report.Summary; {
	case j.report.Stopped != "":
		return fmt.Errorf("%s; run it again to go on, and no answer is paid for twice", j.report.Stopped)
	case s.Failing == 0:
		return nil
	case len(s.Checks) > 0 || s.Judged != nil:
		return fmt.Errorf("%d of %s failed a check", s.Failing, text.Count(s.Runs, "run"))
	default:
		return fmt.Errorf("%d of %s differed", s.Failing, text.Count(s.Runs, "run"))
	}
}
