package main

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/kctl/internal/doctor"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) doctor() *cobra.Command {
	var (
		opts   = doctor.Options{Connect: a.connect}
		forget bool
	)
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the config, the server and the runs, and say how to mend what is wrong",
		Long: `Checks the config in this folder, the server, its streams, flushing and space, the providers, MCP servers,
triggers, stuck runs, and what was set aside as damaged. It exits with 1 if a check fails.`,
		Example: "  kctl doctor\n  kctl doctor --call-models --server nats://n1:4222",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (verdict error) {
			if forget {
				if err := a.onStore("", func(b *bus.Bus) error { return b.Store.ClearAsides(cmd.Context()) }); err != nil {
					return err
				}
			}
			if opts.Config = configPath(opts.Config); opts.Config != "" && a.namedServer() == "" {
				opts.NotStarted = errNoServer // A project may be checked before it is run.
			}
			doctor.Examine(cmd.Context(), opts, func(f doctor.Finding) {
				if a.printFinding(f); f.Status == doctor.Fail {
					verdict = cli.ErrReported
				}
			})
			return cmp.Or(cmd.Context().Err(), verdict)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.Config, "config", "", "config `file` (default keel.yaml, if present)")
	flags.BoolVar(&opts.CallModels, "call-models", false, "make one short, paid call to each model that an agent uses")
	flags.DurationVar(&opts.StuckAfter, "stuck-after", 15*time.Minute, "how long a run that is not waiting may go without an event")
	flags.BoolVar(&forget, "clear", false, "first forget the reports of what was set aside")
	return cmd
}

func (a *app) printFinding(f doctor.Finding) {
	if a.json {
		cli.PrintJSON(os.Stdout, f)
		return
	}
	fmt.Printf("%-5s %-10s %s\n", f.Status, f.Check, text.Line(f.Detail, 1000))
	if f.Fix != "" {
		fmt.Printf("%16s %s\n", "fix:", text.Line(f.Fix, 1000))
	}
}
