package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) ask() *cobra.Command {
	var (
		p      keel.Prompt
		agent  string
		detach bool
		attach []string
	)
	cmd := &cobra.Command{
		Use:   "ask [TEXT]",
		Short: "Send a prompt and stream the answer",
		Long: `Sends a prompt and streams the answer. A TEXT of - is read from standard input, and with --attach it may be
left out. Ctrl-C cancels the run.

On a terminal it asks about each call that needs approval. Elsewhere it prints the commands that answer, and waits.`,
		Example: `  kctl ask "What files are here?"
  kctl ask --agent support --session order-7 "Where is my parcel?"
  git diff | kctl ask --detach -`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(attach) > 0 {
				return nil
			}
			return cobra.MinimumNArgs(1)(cmd, args)
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
			if p.Text, err = promptText(args); err != nil {
				return err
			}
			for _, path := range attach {
				data, err := os.ReadFile(path)
				if err != nil {
					return cli.Usage(fmt.Errorf("--attach: %w", err))
				}
				p.Attachments = append(p.Attachments, events.Attachment{Name: filepath.Base(path), Data: data})
			}
			ref, err := client.Prompt(ctx, agent, p)
			if err != nil {
				return err
			}
			return a.attend(ctx, client, ref, detach)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&agent, "agent", keel.DefaultAgent, "the agent to ask")
	flags.StringVar(&p.Session, "session", "", "the conversation to go on with (default: a new one)")
	flags.StringVar(&p.ID, "id", "", "the prompt's id; a session runs each id once")
	flags.StringVar(&p.Model, "model", "", "another model that the config names")
	flags.StringArrayVar(&attach, "attach", nil, "send this `file` with the prompt")
	flags.BoolVar(&detach, "detach", false, "print the run's id, and do not wait")
	return cmd
}

// attend shows a run that was just asked for, or only names it.
func (a *app) attend(ctx context.Context, client *keel.Client, ref events.Ref, detach bool) error {
	switch {
	case !detach:
		return a.dialog(client).Attend(ctx, ref.Run)
	case a.json:
		cli.PrintJSON(os.Stdout, ref)
	default:
		fmt.Println(ref.Run)
	}
	return nil
}

func promptText(args []string) (string, error) {
	if len(args) != 1 || args[0] != "-" {
		return strings.Join(args, " "), nil
	}
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return "", err
	}
	decoded, err := text.Decode(data)
	if err != nil {
		return "", fmt.Errorf("standard input %w; send a file with --attach", err)
	}
	return decoded, nil
}
