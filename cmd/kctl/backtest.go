package main

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/regress"
)

// Limits on a backtest's flags.
const (
	maxRepeat     = 100
	maxParallel   = 256
	maxChecks     = 32
	maxJudgeBytes = 4 << 10
)

type backtestFlags struct {
	filter        runFilter
	config, model string
	sample        int
	trigger       string

	ask               bool
	maxDollars        float64
	repeat, parallel  int
	expect            []string
	judge, judgeModel string
	html, junit       string

	// checks is expect, compiled.
	checks []regress.Expectation
}

func (a *app) backtest() *cobra.Command {
	var f backtestFlags
	cmd := &cobra.Command{
		Use:   "backtest [FILE...]",
		Short: "Show what a change of config or model would do to past runs",
		Long: `Puts past runs through a candidate config, and groups what differs by cause. It takes the runs that the filters
match, or files that replay --json saved. With --ask it asks the model again from the first request that differs, and
gives each call its recorded result. It never runs a tool, sends a reply, or changes a session.

It exits with 1 if a check fails or, with no checks, if anything differs. Finding no run is an error too.

A recorded result answers one call, unless its tool is idempotent, so a second payment diverges. The tools todo,
list_skills and load_skill are answered anew. A run in which no request differs costs nothing.

kctl calls the providers itself, with the candidate's keys, and shares requests_per_minute with the runtime. It needs
no secret of any tool. Of a model's options.extra it accepts only fields that shape an answer, such as top_p and seed,
since others could make the provider run a tool. The options web_search and search only read, and stay on.
--max-dollars needs a price for every model. Runs that it leaves untested make the command exit with 1. Answers are kept
until the backtest finishes: in the store, or in a hidden file beside a saved run.

In --expect:
  output, result   the answer as text, and as JSON if there is an output schema (otherwise null)
  calls            each with name, arguments, step, status, and approval if it waits for a person
  usage            input, output, cached and dollars, without those of sub-agents
  status           how it ended, which is "stopped" if it diverged
  steps, seconds   its steps, and its time in model and tool calls
  before           all of these for the recorded run
A run that diverged is checked as far as it went, and is not judged. One that failed fails every check, and so does
one whose requests differ if --ask is not given.`,
		Example: `  kctl backtest --agent support --since 7d --config new.yaml
  kctl backtest --since 7d --sample 50 --ask --model main/other-id --max-dollars 2 --html report.html
  kctl backtest tests/*.jsonl --ask --expect '!calls.exists(c, c.name == "refund")' --junit report.xml
  kctl backtest --trigger refund-triage --since 7d`,
		PreRunE: func(cmd *cobra.Command, files []string) error { return f.parse(cmd.Flags(), files) },
		RunE: func(cmd *cobra.Command, files []string) error {
			if cmd.Flags().Changed("trigger") {
				return a.backtestTrigger(cmd, &f, files)
			}
			return a.backtestRuns(cmd, &f, files)
		},
	}
	flags := cmd.Flags()
	filters := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.filter.register(filters)
	filters.VisitAll(func(flag *pflag.Flag) {
		if flag.Name == "model" { // Here that names the candidate.
			flag.Name = "used-model"
		}
		flags.AddFlag(flag)
	})
	flags.IntVar(&f.sample, "sample", 0, "test only this `number` of the runs, and the same ones each time")
	flags.StringVar(&f.config, "config", "", "the candidate's config `file` (default $KEEL_CONFIG, or keel.yaml if it is there)")
	flags.StringVar(&f.model, "model", "", "give every run this model: one that the config names, or any provider/id")
	flags.BoolVar(&f.ask, "ask", false, "ask the model again, from the first request that differs")
	flags.Float64Var(&f.maxDollars, "max-dollars", 0, "stop asking once this many `dollars` are spent")
	flags.IntVar(&f.repeat, "repeat", 0, "also ask this `number` of times under each run's own config, to measure noise")
	flags.IntVar(&f.parallel, "parallel", 4, "the `number` of runs to ask for at once")
	flags.StringArrayVar(&f.expect, "expect", nil, "a CEL `condition` over output, result, calls, usage and before; repeat it for more")
	flags.StringVar(&f.judge, "judge", "", "have a model compare the old and new answers by this `question`")
	flags.StringVar(&f.judgeModel, "judge-model", "", "the model that judges (default: the candidate's)")
	flags.StringVar(&f.html, "html", "", "write the report, with each difference, as one page in this `file`")
	flags.StringVar(&f.junit, "junit", "", "write the report as JUnit XML in this `file`")
	flags.StringVar(&f.trigger, "trigger", "", "count the runs that this `skill`'s trigger would have started from past events")
	_ = cmd.RegisterFlagCompletionFunc("trigger", a.fromServer(skillCandidates)) // It fails only for a flag that is missing.
	return cmd
}

func (f *backtestFlags) parse(flags *pflag.FlagSet, files []string) error {
	if err := f.check(flags, files); err != nil {
		return cli.Usage(err)
	}
	for _, source := range f.expect {
		check, err := regress.CompileCheck(source)
		if err != nil {
			return badFlag("expect", err)
		}
		f.checks = append(f.checks, check)
	}
	return f.filter.parse()
}

func (f *backtestFlags) check(flags *pflag.FlagSet, files []string) error {
	for _, name := range []string{"max-dollars", "repeat", "parallel", "judge", "judge-model"} {
		if flags.Changed(name) && !f.ask {
			return fmt.Errorf("--%s needs --ask, since no model is called without it", name)
		}
	}
	switch {
	case len(files) > 0 && f.filter.isSet():
		return errors.New("name either files, or filters such as --agent support --since 7d")
	case flags.Changed("sample") && f.sample < 1:
		return errors.New("--sample takes a number of runs, from 1")
	case flags.Changed("max-dollars") && (f.maxDollars <= 0 || math.IsNaN(f.maxDollars)): // 0 must not mean no limit.
		return errors.New("--max-dollars takes an amount above 0, such as 2.50")
	case f.repeat < 0 || f.repeat > maxRepeat:
		return fmt.Errorf("--repeat takes a number from 1 to %d", maxRepeat)
	case f.parallel < 1 || f.parallel > maxParallel:
		return fmt.Errorf("--parallel takes a number from 1 to %d", maxParallel)
	case len(f.expect) > maxChecks:
		return fmt.Errorf("--expect may be given %d times; join some with &&", maxChecks)
	case (flags.Changed("judge") || f.judgeModel != "") && strings.TrimSpace(f.judge) == "", len(f.judge) > maxJudgeBytes:
		return fmt.Errorf(`--judge takes a question of up to %d KiB, such as "Which answer is more accurate?"`, maxJudgeBytes>>10)
	case f.html != "" && f.html == f.junit:
		return errors.New("--html and --junit name the same file")
	}
	return nil
}
