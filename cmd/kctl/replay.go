package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
)

// maxPause keeps a run that waited a day for a person from taking a day to play.
const maxPause = 10 * time.Second

type replayFlags struct {
	full, verify, request bool
	step                  int
	speed                 float64
}

func (a *app) replay() *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:   "replay RUN",
		Short: "Print, play or verify what is stored of a run",
		Long: `Prints what is stored of a run so far: its steps, calls, results, times and tokens. It runs nothing, and needs only
the NATS server. With --json the output stands alone, and is what kctl test takes.`,
		Example: `  kctl replay r_c3tmqeuzrkmy5s6bbbhvwfxo --verify
  kctl replay r_c3tmqeuzrkmy5s6bbbhvwfxo --step 2 --request
  kctl replay r_c3tmqeuzrkmy5s6bbbhvwfxo --json > refund.jsonl`,
		Args: cobra.ExactArgs(1),
		PreRunE: func(*cobra.Command, []string) error {
			if f.request && f.step < 1 || f.step < 0 || !(f.speed >= 0) {
				return cli.Usage(errors.New("--request needs --step, which counts from 1, and --speed is a factor such as 1 or 10"))
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			recording, err := client.Record(ctx, args[0])
			if err != nil {
				return err
			}
			if f.request {
				err = a.printRequest(recording, f.step)
			} else {
				err = a.play(ctx, args[0], recording, f)
			}
			if err != nil || !f.verify {
				return err
			}
			if err := recording.Verify(); err != nil {
				return fmt.Errorf("the run does not verify: %w", err)
			}
			fmt.Fprintln(os.Stderr, "verified: every decision and request follows from the log")
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.BoolVar(&f.full, "full", false, "show long prompts, arguments and results whole")
	flags.BoolVar(&f.verify, "verify", false, "fold the log again, and check every decision and request hash")
	flags.IntVar(&f.step, "step", 0, "only this step")
	flags.BoolVar(&f.request, "request", false, "print what the model was sent in that step, as JSON")
	flags.Float64Var(&f.speed, "speed", 0, "play it in time, this many times as fast; no pause lasts over 10 s")
	return cmd
}

func (a *app) printRequest(recording keel.Recording, step int) error {
	request, err := recording.Request(step)
	if err == nil && a.json {
		cli.PrintJSON(os.Stdout, request)
	} else if err == nil {
		cli.PrintIndentedJSON(os.Stdout, request)
	}
	return err
}

func (a *app) play(ctx context.Context, run string, recording keel.Recording, f replayFlags) error {
	if f.step > 0 && (len(recording) == 0 || f.step > recording[len(recording)-1].Step) {
		_, err := recording.Request(f.step) // Its error says how many steps there are.
		return err
	}
	show := a.printer(cli.Transcript(os.Stdout, f.full))
	var shown time.Time
	for _, e := range recording {
		if f.step > 0 && e.Step != f.step && e.Type() != events.TypeRunStarted {
			continue
		}
		if f.speed > 0 {
			pause := min(float64(e.Time.Sub(cmp.Or(shown, e.Time)))/f.speed, float64(maxPause))
			if err := bus.Pause(ctx, time.Duration(pause)); err != nil {
				return err
			}
		}
		show(e)
		shown = e.Time
	}
	if len(recording) == 0 {
		fmt.Fprintf(os.Stderr, "The run is queued; kctl watch %s follows it.\n", run)
	} else if recording[len(recording)-1].Type() != events.TypeRunEnded {
		fmt.Fprintf(os.Stderr, "\nThe run has not ended; kctl watch %s follows it.\n", run)
	}
	return nil
}

func (a *app) watch() *cobra.Command {
	var full bool
	cmd := &cobra.Command{
		Use:     "watch [RUN]",
		Short:   "Follow one run from its start to its end, or all runs from now on",
		Example: "  kctl watch\n  kctl watch $(kctl ask --detach \"What files are here?\")",
		Args:    cobra.MaximumNArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			if len(args) == 1 {
				return a.dialog(client).Watch(ctx, args[0], full)
			}
			show := a.printer(cli.EventLines(os.Stdout))
			for e, err := range client.Watch(ctx) {
				if ctx.Err() != nil {
					break // A signal is how this ends.
				}
				if err != nil {
					return err
				}
				show(e)
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&full, "full", false, "show a run's long prompts, arguments and results whole")
	return cmd
}
