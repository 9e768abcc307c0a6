package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) unanswered() *cobra.Command {
	var flags callFlags
	cmd := &cobra.Command{
		Use:     "unanswered",
		Short:   "List the questions, client tools and long jobs that wait for an answer",
		Example: "  kctl unanswered\n  kctl unanswered --agent support --json",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			if err := flags.filter.Kind.Check(); err != nil {
				return cli.Usage(fmt.Errorf("--kind %w", err))
			}
			waiting, more, err := firstCalls(client.Unanswered(ctx, flags.filter), flags.limit)
			if err != nil {
				return err
			}
			if more && !a.json {
				defer fmt.Fprintln(os.Stderr, "There are more; --limit 0 lists all.")
			}
			return list[keel.Unanswered]{
				columns: []string{"RUN", "CALL", "AGENT", "TOOL", "KIND", "AGE", "EXPIRES", "QUESTION OR ARGUMENTS"},
				row: func(w keel.Unanswered) []string {
					return []string{
						w.Run, w.CallID, text.Line(w.Agent, 64), text.Line(w.Name, 64), text.Line(string(w.Kind), 20),
						roughly(time.Since(w.Since)), expiry(w.Expires), briefRequest(w),
					}
				},
				none: "No call waits for an answer.",
			}.print(waiting, a.json)
		}),
	}
	flags.register(a, cmd)
	cmd.Flags().StringVar((*string)(&flags.filter.Kind), "kind", "", "only one `kind` of call: question, client or job")
	return cmd
}

func briefRequest(w keel.Unanswered) string {
	request := w.Text + string(w.Arguments)
	if len(w.Options) > 0 {
		request += " (" + strings.Join(w.Options, ", ") + ")"
	}
	return text.Line(request, argumentsWidth)
}

func (a *app) answer() *cobra.Command {
	var reply keel.Reply
	var failed bool
	cmd := &cobra.Command{
		Use:   "answer RUN [CALL] TEXT",
		Short: "Answer a question, or give the result of a client tool or a long job",
		Long: "Answer a question, or give the result of a client tool or a long job. CALL may be left out if only one call of the run waits. " +
			"A TEXT of - is read from standard input. A call takes one answer: a second fails.",
		Example: "  kctl answer r_c3tmqeuzrkmy5s6bbbhvwfxo \"The blue one\"\n  kctl answer r_c3tmqeuzrkmy5s6bbbhvwfxo call_2 - < report.txt\n" +
			"  kctl answer --error r_c3tmqeuzrkmy5s6bbbhvwfxo \"The job was lost\"",
		Args: cobra.RangeArgs(2, 3),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) (err error) {
			run := args[0]
			reply.Output, err = answerText(args[len(args)-1])
			if err != nil {
				return err
			}
			if len(args) == 3 {
				reply.CallID = args[1]
			} else {
				reply.CallID, err = onlyUnansweredCall(ctx, client, run, args[1])
			}
			if err != nil {
				return err
			}
			if failed && strings.TrimSpace(reply.Output) == "" {
				return cli.Usage(errors.New("with --error, TEXT must say what went wrong"))
			}
			if failed {
				reply.Output, reply.Error = "", reply.Output
			}
			if err := client.Answer(ctx, run, reply); err != nil {
				return err
			}
			a.confirm("answered", receipt{Run: run, CallID: reply.CallID})
			return nil
		}),
	}
	cmd.Flags().BoolVar(&failed, "error", false, "TEXT says why there is no answer")
	cmd.Flags().StringVar(&reply.By, "by", cli.UserName(), "who answers")
	return cmd
}

func answerText(argument string) (string, error) {
	if argument != "-" {
		return argument, nil
	}
	input, err := io.ReadAll(io.LimitReader(os.Stdin, 4*events.MaxAnswer)) // UTF-16 may shrink to within the limit.
	if err != nil {
		return "", err
	}
	decoded, err := text.Decode(input)
	if err != nil {
		return "", fmt.Errorf("the answer %w", err)
	}
	return strings.TrimRight(decoded, "\r\n"), nil
}

// onlyUnansweredCall names the call, so that the answer cannot reach one that comes after it.
func onlyUnansweredCall(ctx context.Context, client *keel.Client, run, answer string) (string, error) {
	waiting, _, err := firstCalls(client.Unanswered(ctx, keel.ApprovalFilter{Run: run}), 0)
	if err != nil {
		return "", err
	}
	var choices strings.Builder
	for _, w := range waiting {
		if w.CallID == answer {
			return "", cli.Usage(fmt.Errorf("%s is the call; give the answer after it", w.CallID))
		}
		fmt.Fprintf(&choices, "\n  %s %s  %s %s", w.Run, w.CallID, text.Line(w.Name, 64), briefRequest(w))
	}
	if len(waiting) == 1 && waiting[0].Run == run {
		return waiting[0].CallID, nil
	}
	if len(waiting) > 0 {
		return "", fmt.Errorf("name the run and the call to answer:%s", &choices)
	}
	if _, err := client.Locate(ctx, run); err != nil {
		return "", err
	}
	return "", fmt.Errorf("the run %s is %w; kctl unanswered lists the calls that are", run, bus.ErrNoAnswerWanted)
}
