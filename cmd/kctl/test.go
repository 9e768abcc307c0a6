package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/regress"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) test() *cobra.Command {
	var (
		path   string
		update bool
	)
	cmd := &cobra.Command{
		Use:   "test FILE...",
		Short: "Check saved runs against today's config and skills",
		Long: `Checks runs that were saved with replay --json against today's config, skills and AGENTS.md. It needs no server,
key or model. It shows how each request would change, and which calls would now be denied or need approval.`,
		Example: "  kctl replay --json r_c3tmqeuzrkmy5s6bbbhvwfxo > tests/refund.jsonl\n  kctl test tests/*.jsonl\n  kctl test --update tests/refund.jsonl",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, files []string) error {
			parts := config.Parts{Config: configPath(path)}
			if parts.Config == "" {
				parts.Workspace = "." // As the runtime has it.
			}
			today, err := config.Today(parts)
			if err != nil {
				return err
			}
			failed, hint := 0, ""
			for _, file := range files {
				result := regress.Check(file, today, update)
				if !result.OK && result.Error == "" {
					hint = "; --update accepts a change that is meant"
				}
				if !result.OK {
					failed++
				}
				a.report(result)
			}
			if failed > 0 {
				return fmt.Errorf("%d of %s failed%s", failed, text.Count(len(files), "file"), hint)
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&path, "config", "", "the config `file` (default $KEEL_CONFIG, or keel.yaml if it is there)")
	cmd.Flags().BoolVar(&update, "update", false, "accept the changes, by noting today's setup in each file")
	return cmd
}

func (a *app) report(result regress.Result) {
	if a.json {
		cli.PrintJSON(os.Stdout, result)
		return
	}
	palette := cli.Palette(a.console.OutColour())
	for line := range strings.SplitSeq(strings.TrimSuffix(result.String(), "\n"), "\n") {
		if strings.HasPrefix(line, "    +") {
			line = palette.Green(line)
		} else if strings.HasPrefix(line, "    -") {
			line = palette.Red(line)
		}
		fmt.Println(line)
	}
}
