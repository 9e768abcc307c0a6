package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
)

func (a *app) fork() *cobra.Command {
	var (
		f       keel.Fork
		system  string
		results []string
		detach  bool
	)
	cmd := &cobra.Command{
		Use:   "fork RUN --at STEP",
		Short: "Take a run another way from one of its steps",
		Long: `Starts a run in a new session that keeps the steps before STEP, and prints as ask does. None of those steps runs again,
later turns are left out, and the original is untouched. From STEP on, tools run for real, under today's config.
A call that is not idempotent waits for approval, which says whether the original made it, unless --live is given.`,
		Example: `  kctl fork r_c3tmqeuzrkmy5s6bbbhvwfxo --at 3 --model main/other-id
  kctl fork r_c3tmqeuzrkmy5s6bbbhvwfxo --at 2 --result 'lookup_order={"status":"lost"}'`,
		Args: cobra.ExactArgs(1),
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if f.At < 1 {
				return cli.Usage(errors.New("--at must name the first step to take again, from 1; kctl replay RUN shows the steps"))
			}
			if cmd.Flags().Changed("system") {
				f.System = &system
			}
			f.Results = map[string]string{}
			for _, result := range results {
				call, output, ok := strings.Cut(result, "=")
				if f.Results[call] = output; !ok {
					return cli.Usage(fmt.Errorf("--result takes CALL=TEXT, and not %q", result))
				}
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			ref, err := client.Fork(ctx, args[0], f)
			if err != nil {
				return err
			}
			return a.attend(ctx, client, ref, detach)
		}),
	}
	flags := cmd.Flags()
	flags.IntVar(&f.At, "at", 0, "the first `step` to take again")
	flags.StringVar(&f.Model, "model", "", "another model: one that the config names, or any provider/id")
	flags.StringVar(&system, "system", "", "another system prompt")
	flags.StringArrayVar(&results, "result", nil, "`CALL=TEXT`: another result for a kept call, named by its id or its tool")
	flags.StringVar(&f.Session, "session", "", "the new session's name (default: one of its own)")
	flags.BoolVar(&f.Live, "live", false, "run calls that are not idempotent without asking, even those that the original made")
	flags.StringVar(&f.ID, "id", "", "makes the command safe to repeat: the same `id` gives the same fork")
	flags.BoolVar(&detach, "detach", false, "print the run's id, and do not wait")
	return cmd
}
