package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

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
		labels []string
	)
	cmd := &cobra.Command{
		Use:   "ask [TEXT]",
		Short: "Send a prompt and stream the answer",
		Long: `Sends a prompt and streams the answer. A TEXT of - is read from standard input, and with --attach it may be
left out. Ctrl-C cancels the run.

On a terminal it asks about each call that needs approval. Elsewhere it prints the commands that answer, and waits.`,
		Example: `  kctl ask "What files are here?"
  kctl ask --agent support --session order-7 "Where is my parcel?"
  kctl ask --tenant acme --user ann --label plan=pro "What did I order?"
  git diff | kctl ask --detach -`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(attach) > 0 {
				return nil
			}
			return cobra.MinimumNArgs(1)(cmd, args)
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
			p.Text, err = promptText(args)
			if err != nil {
				return err
			}
			p.Labels, err = parseLabels(labels)
			if err != nil {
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
			return a.followOrDetach(ctx, client, ref, detach)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&agent, "agent", keel.DefaultAgent, "the agent to ask")
	flags.StringVar(&p.Session, "session", "", "the conversation to go on with (default: a new one)")
	flags.StringVar(&p.ID, "id", "", "the prompt's id; a session runs each id once")
	flags.StringVar(&p.Model, "model", "", "another model that the config names")
	callerFlags(flags, &p.Caller, "ask as")
	flags.StringArrayVar(&labels, "label", nil, "give the run this label, as `name=value`")
	flags.StringArrayVar(&attach, "attach", nil, "send this `file` with the prompt")
	flags.BoolVar(&detach, "detach", false, "print the run's id, and do not wait")
	return cmd
}

// followOrDetach shows a run that was just submitted, or with detach only prints its id.
func (a *app) followOrDetach(ctx context.Context, client *keel.Client, ref events.Ref, detach bool) error {
	switch {
	case !detach:
		return a.dialog(client).Follow(ctx, ref.Run)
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

func (a *app) chat() *cobra.Command {
	var with cli.Conversation
	cmd := &cobra.Command{
		Use:   "chat",
		Short: "Hold a conversation in the terminal, approvals included",
		Long: `Holds a conversation in one session, and asks about each call that needs approval.
Ctrl-C cancels the run, Ctrl-D leaves, and /help lists the commands. Coming back to a session takes up a run that still waits.

If standard input is not a terminal, each line is a prompt, or the answer that an approval waits for.`,
		Example: `  kctl chat
  kctl chat --agent support --session order-7
  printf 'Add a README.\ny\n' | kctl chat`,
		Args: cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			d := a.dialog(client)
			if with.Model != "" {
				if err := d.CheckModel(ctx, with.Agent, with.Model); err != nil {
					return cli.Usage(fmt.Errorf("--model: %w", err))
				}
			}
			return d.Chat(ctx, with)
		}),
	}
	cmd.Flags().StringVar(&with.Agent, "agent", keel.DefaultAgent, "the agent to talk to")
	cmd.Flags().StringVar(&with.Model, "model", "", "another model that the config names")
	cmd.Flags().StringVar(&with.Session, "session", "", "the conversation to go on with (default: a new one)")
	return cmd
}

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
			call.Text, err = promptText(args)
			if err != nil {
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
				return errors.New(response.StopDetails.Explain("the answer is not whole: the model stopped for " + string(response.Finish)))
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
