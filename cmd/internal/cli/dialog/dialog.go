// Package dialog shows runs to a person as they happen, and takes that person's
// prompts and answers. It is kctl's ask, watch and chat, and the runtime's
// --prompt and --chat.
package dialog

import (
	"context"
	"errors"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/cli/console"
	"github.com/keel-agents/keel/events"
)

// Dialog joins a console to Keel.
type Dialog struct {
	Client  *keel.Client
	Console *console.Console
	// JSON says to print events in place of text for people.
	JSON bool
	// Server is the --server that kctl needs to reach the client's NATS, if any.
	Server string
	// Private says that no other process can reach it.
	Private bool
	// Workspaces holds, by agent, the folders that this process can read.
	Workspaces map[string]string

	allowed map[permit]bool
}

// Ask sends a prompt, shows its run to the end, and fails unless it completes.
// Ctrl-C cancels the run.
func (d *Dialog) Ask(ctx context.Context, agent string, p keel.Prompt) error {
	ref, err := d.Client.Prompt(ctx, agent, p)
	if err != nil {
		return err
	}
	return d.Attend(ctx, ref.Run)
}

// Attend is [Dialog.Ask] for a run whose prompt has been sent.
func (d *Dialog) Attend(ctx context.Context, run string) error {
	answer := d.answer()
	answer.NameRun = true
	v := d.visit(run, answer.Print)
	switch {
	case d.Console.Interactive():
		v.settle = v.ask
	case d.Private:
		v.settle = v.refuse
	default:
		v.settle = v.instruct
	}
	return v.own(ctx)
}

// Watch shows a run from its start, and fails unless it completes. It changes nothing.
func (d *Dialog) Watch(ctx context.Context, run string, full bool) error {
	v := d.visit(run, only(run, cli.Story(d.Console.Out, full)))
	v.settle = v.instruct
	return v.attend(ctx)
}

func (d *Dialog) visit(run string, forPeople cli.Printer) *visit {
	v := &visit{Dialog: d, run: run, show: forPeople}
	if d.JSON {
		v.show = only(run, cli.JSONLines(d.Console.Out))
	}
	return v
}

func (d *Dialog) answer() *cli.Answer {
	return &cli.Answer{Out: d.Console.Out, Progress: d.Console.Err, Palette: d.palette(), Width: d.Console.Width()}
}

func (d *Dialog) palette() cli.Palette { return cli.Palette(d.Console.Colour()) }

// kctl returns a command line that reaches the same server.
func (d *Dialog) kctl(args string) string {
	if d.Server != "" {
		args += " --server " + shellWord(d.Server)
	}
	return "kctl " + args
}

// only leaves out the events of a run's sub-agents.
func only(run string, show cli.Printer) cli.Printer {
	return func(e events.Event) {
		if e.Run == run {
			show(e)
		}
	}
}

// isOver reports whether a request came too late to matter.
func isOver(err error) bool {
	return errors.Is(err, keel.ErrEnded) || errors.Is(err, keel.ErrNotWaiting)
}
