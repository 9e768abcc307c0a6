package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) score() *cobra.Command {
	var score events.Score
	var run string
	cmd := &cobra.Command{
		Use: "score RUN [NAME VALUE]", Short: "Give a run a score, or list its scores",
		Long: `Attaches feedback to a run, in place of your earlier score of that name. With only RUN, it lists the run's scores.

Scores are erased with their run. They are not indexed, so --score and kctl usage slow down as more runs have them.`,
		Example: `  kctl score r_c3tmqeuzrkmy5s6bbbhvwfxo helpful 0 --note "quoted the old price"
  kctl runs --score 'helpful<1'`,
		Args: func(cmd *cobra.Command, args []string) (err error) {
			args, err = parseAroundNumbers(cmd.Flags(), args)
			if err == nil {
				run, err = readScore(args, &score)
			}
			return err
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			if score.Name == "" {
				return a.printScores(ctx, client, run)
			}
			if _, err := client.Score(ctx, run, score); err != nil {
				return err
			}
			a.confirm("scored", receipt{Run: run, Name: score.Name})
			return nil
		}),
	}
	cmd.Flags().SetInterspersed(false) // See parseAroundNumbers.
	cmd.Flags().StringVar(&score.Note, "note", "", "why you gave this score")
	cmd.Flags().StringVar(&score.By, "by", cli.UserName(), "who gives it")
	return cmd
}

// parseAroundNumbers parses the flags among some arguments, and returns the others. The flag set
// alone would take a value of -1 for a flag.
func parseAroundNumbers(flags *pflag.FlagSet, args []string) (plain []string, _ error) {
	for len(args) > 0 {
		_, notNumber := strconv.ParseFloat(args[0], 64)
		if notNumber == nil || args[0] == "-" || !strings.HasPrefix(args[0], "-") {
			plain, args = append(plain, args[0]), args[1:]
			continue
		}
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		args = flags.Args()
	}
	if help, _ := flags.GetBool("help"); help {
		return nil, pflag.ErrHelp
	}
	return plain, nil
}

// readScore fills in a score from the arguments RUN [NAME VALUE].
func readScore(args []string, score *events.Score) (run string, err error) {
	if len(args) == 1 && score.Note == "" {
		return args[0], nil
	}
	if len(args) != 3 {
		return "", errors.New("give a run, a name and a number, as in: kctl score RUN helpful 1")
	}
	score.Name = args[1]
	score.Value, err = strconv.ParseFloat(args[2], 64)
	if err != nil {
		return "", fmt.Errorf("a score's value is a number, such as 1 or 0.5, and not %q", text.Line(args[2], 40))
	}
	return args[0], score.Check()
}

func (a *app) printScores(ctx context.Context, client *keel.Client, run string) error {
	scores, err := client.Scores(ctx, run)
	if err != nil {
		return err
	}
	return list[events.Score]{
		columns: []string{"NAME", "VALUE", "BY", "GIVEN", "NOTE"},
		none:    "The run has no scores.",
		row: func(s events.Score) []string {
			by := cmp.Or(text.Line(s.By, 60), "-")
			return []string{text.Line(s.Name, 80), fmt.Sprint(s.Value), by, s.Time.Local().Format(time.DateTime), text.Line(s.Note, events.MaxScoreNote)}
		},
	}.print(scores, a.json)
}
