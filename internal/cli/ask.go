package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/user"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Ask sends a prompt and shows its run to the end. Ctrl-C cancels the run.
func Ask(ctx context.Context, client *keel.Client, agent string, p keel.Prompt, show Printer) error {
	ref, err := client.Prompt(ctx, agent, p)
	if err != nil {
		return err
	}
	following, stop := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stop(nil)
	defer context.AfterFunc(ctx, func() {
		err := context.Cause(ctx)
		if errors.Is(err, ErrInterrupted) {
			err = client.Cancel(following, ref.Run, events.CancelRequested{By: UserName(), Reason: err.Error()})
		}
		if err != nil && !errors.Is(err, keel.ErrEnded) {
			stop(fmt.Errorf("%w; the run goes on: kctl watch %s", err, ref.Run))
		}
	})()
	return Follow(following, client, ref.Run, show)
}

// Follow shows a run from its start, and fails unless it completes.
func Follow(ctx context.Context, client *keel.Client, run string, show Printer) error {
	for e, err := range client.Follow(ctx, run) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			return err
		}
		show(e)
		if ended, ok := e.Data.(events.RunEnded); ok && ended.Status != events.StatusCompleted {
			return ErrReported
		}
	}
	return nil
}

// UserName says who is at the terminal.
func UserName() string {
	if u, err := user.Current(); err == nil {
		return u.Username
	}
	return ""
}

// Answer prints the model's text to out as it streams, and the rest to progress.
func Answer(out, progress io.Writer) Printer {
	answer := answerText{w: out}
	var started time.Time
	note := func(line string) {
		answer.end()
		fmt.Fprintln(progress, line)
	}
	return func(e events.Event) {
		switch d := e.Data.(type) {
		case events.RunStarted:
			started = e.Time
			note(text.Line("run "+e.Run+" "+d.Model, 200))
		case events.LLMChunk:
			answer.add(d.Text)
		case events.LLMResponse:
			answer.complete(d.Text)
			for _, call := range d.ToolCalls {
				note("→ " + callLine(call, 120))
			}
		case events.ToolResult:
			note("← " + text.Line(fmt.Sprintf("%s %s: %s", d.Name, d.Status, d.Output), 120))
		case events.TimerSet:
			note(waitLine(e, d))
		case events.LLMRetry:
			note(text.Line(fmt.Sprintf("attempt %d with %s, after: %s", d.Attempt, d.Model, d.Error), 160))
		case events.CancelRequested:
			note(cancelLine(d))
		case events.RunEnded:
			note(endLine(e, d, e.Time.Sub(started)))
		}
	}
}
