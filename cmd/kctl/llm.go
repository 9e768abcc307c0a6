package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) llm() *cobra.Command {
	var (
		call    keel.ModelCall
		timeout time.Duration
	)
	cmd := &cobra.Command{
		Use:     "llm TEXT",
		Short:   "Make one direct model call through the runtime",
		Long:    "Has the runtime call a model once, with its keys and settings. There are no tools and no retries, and nothing is stored.",
		Example: "  kctl llm \"Say hello.\"\n  kctl llm --model main/some-id --system \"Be brief.\" \"What is NATS?\"",
		Args:    cobra.MinimumNArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
			if call.Text, err = promptText(args); err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			response, err := client.Generate(ctx, call)
			switch {
			case err != nil:
				return err
			case a.json:
				cli.PrintJSON(os.Stdout, response)
			default:
				fmt.Println(text.Printable(response.Text))
				fmt.Fprintln(os.Stderr, cli.Tokens(response.Usage))
			}
			if response.Finish == events.FinishLength || response.Finish == events.FinishFiltered {
				return fmt.Errorf("the answer is not whole: the model stopped for %s", response.Finish)
			}
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&call.Model, "model", "", "a model that the config names, or provider/id (default: the default agent's)")
	flags.StringVar(&call.System, "system", "", "a system prompt")
	flags.DurationVar(&timeout, "timeout", 10*time.Minute, "how long to wait for the answer")
	return cmd
}
