package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel"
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
	v := d.visit(run, only(run, Story(d.Console.Out, full)))
	v.settle = v.instruct
	return v.attend(ctx)
}

func (d *Dialog) visit(run string, forPeople Printer) *visit {
	v := &visit{Dialog: d, run: run, show: forPeople}
	if d.JSON {
		v.show = only(run, JSONLines(d.Console.Out))
	}
	return v
}

func (d *Dialog) answer() *Answer {
	return &Answer{Out: d.Console.Out, Progress: d.Console.Err, Palette: d.palette(), Width: d.Console.Width()}
}

func (d *Dialog) palette() Palette { return Palette(d.Console.Colour()) }

// kctl returns a command line that reaches the same server.
func (d *Dialog) kctl(args string) string {
	if d.Server != "" {
		args += " --server " + shellWord(d.Server)
	}
	return "kctl " + args
}

// only leaves out the events of a run's sub-agents.
func only(run string, show Printer) Printer {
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

// visit is a person's stay with one run.
type visit struct {
	*Dialog
	run  string
	show Printer
	// settle deals with a call that waits for approval.
	settle func(context.Context, keel.Approval) error

	updates    <-chan update
	open       []keel.Approval // Those that settle has yet to see, oldest first.
	cancelling bool
	ended      *events.RunEnded
}

// own attends a run that this person started, and so may cancel with SIGINT too.
func (v *visit) own(ctx context.Context) error {
	attending, stop := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stop(nil)
	defer context.AfterFunc(ctx, func() {
		err := context.Cause(ctx)
		if errors.Is(err, ErrInterrupted) {
			err = v.cancel(attending)
		}
		if err != nil {
			stop(err)
		}
	})()
	err := v.attend(attending)
	if err == nil || v.ended != nil {
		return err
	}
	v.Console.EndLine()
	if v.Private {
		return fmt.Errorf("%w; the run %s goes on when a runtime next starts on this store", err, v.run)
	}
	return fmt.Errorf("%w; the run goes on: %s", err, v.kctl("watch "+v.run))
}

// attend shows the run to its end, and fails unless it completes.
func (v *visit) attend(ctx context.Context) error {
	f := &family{client: v.Client, updates: make(chan update)}
	_, stop := f.start(ctx, v.run, false)
	defer f.followers.Wait()
	defer stop()
	v.updates = f.updates

	for v.ended == nil {
		err := v.step(ctx)
		if errors.Is(err, console.ErrInterrupt) && !v.cancelling {
			v.cancelling, v.open = true, nil
			err = v.cancel(ctx)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			return err
		}
	}
	if v.ended.Status != events.StatusCompleted {
		return ErrReported
	}
	return nil
}

// step settles the oldest open approval, or else shows events until there is one.
func (v *visit) step(ctx context.Context) error {
	if len(v.open) == 0 {
		return v.showUntil(ctx, func() bool { return len(v.open) > 0 })
	}
	approval := v.open[0]
	err := v.settle(ctx, approval)
	v.forget(approval.Run, approval.CallID)
	return err
}

func (v *visit) showUntil(ctx context.Context, over func() bool) error {
	return v.during(ctx, v.Console.AwaitInterrupt, v.show, over)
}

// during reads the console while it takes events. If the run ends or over
// holds, it calls the read off, which is no error.
func (v *visit) during(ctx context.Context, read func(context.Context) error, show Printer, over func() bool) error {
	reading, stop := context.WithCancel(ctx)
	var taker sync.WaitGroup
	var lost error
	taker.Go(func() {
		defer stop()
		for v.ended == nil && !over() {
			select {
			case <-reading.Done():
				return
			case u := <-v.updates:
				if lost = u.err; lost != nil {
					return
				}
				v.note(u)
				show(u.Event)
			}
		}
	})
	err := read(reading)
	stop()
	taker.Wait()
	if lost != nil || errors.Is(err, context.Canceled) {
		return lost
	}
	return err
}

func (v *visit) note(u update) {
	if approval, _ := keel.ApprovalOf(u.Event); u.waits && !v.cancelling {
		v.open = append(v.open, approval)
	}
	v.forget(u.Run, settledCall(u.Event))
	if ended, ok := u.Data.(events.RunEnded); ok && u.Run == v.run {
		v.ended = &ended
	}
}

func (v *visit) isOpen(a keel.Approval) bool {
	return slices.ContainsFunc(v.open, func(open keel.Approval) bool { return open.Run == a.Run && open.CallID == a.CallID })
}

func (v *visit) forget(run, callID string) {
	v.open = slices.DeleteFunc(v.open, func(a keel.Approval) bool { return a.Run == run && a.CallID == callID })
}

func (v *visit) cancel(ctx context.Context) error {
	err := v.Client.Cancel(ctx, v.run, events.CancelRequested{By: UserName(), Reason: ErrInterrupted.Error()})
	if isOver(err) {
		return nil
	}
	return err
}

// lastWords is how long a call's result waits for its sub-agent's last events.
const lastWords = 2 * time.Second

// update is an event of a run or of a sub-agent under it, or why there are no more.
type update struct {
	events.Event
	// waits marks a request for approval that is not known to have its answer.
	waits bool
	err   error
}

// family follows a run and its sub-agents, at any depth.
type family struct {
	client    *keel.Client
	updates   chan update
	followers sync.WaitGroup
}

// start follows a run in the background. The context that it returns ends with that.
func (f *family) start(ctx context.Context, run string, isChild bool) (following context.Context, stop func()) {
	following, stop = context.WithCancel(ctx)
	f.followers.Go(func() {
		defer stop()
		err := f.follow(following, run)
		// A sub-agent's run begins after the call that names it, and a crash may come between.
		for isChild && errors.Is(err, keel.ErrUnknownRun) {
			err = f.follow(following, run)
		}
		if err != nil && following.Err() == nil {
			f.send(following, update{err: err})
		}
	})
	return following, stop
}

func (f *family) follow(ctx context.Context, run string) error {
	awaitChild := map[string]func(){}
	var answered map[string]bool
	for e, err := range f.client.Follow(ctx, run) {
		if err != nil {
			return err
		}
		u := update{Event: e}
		switch d := e.Data.(type) {
		case events.ApprovalRequested:
			if answered == nil {
				if answered, err = f.answered(ctx, run); err != nil {
					return err
				}
			}
			u.waits = !answered[d.CallID]
		case events.ToolResult:
			if await := awaitChild[d.CallID]; await != nil {
				await()
			}
		}
		f.send(ctx, u)
		if call, _ := e.Data.(events.ToolCall); call.ChildRun != "" {
			following, stop := f.start(ctx, call.ChildRun, true)
			awaitChild[call.CallID] = func() {
				defer time.AfterFunc(lastWords, stop).Stop()
				<-following.Done()
			}
		}
	}
	return nil
}

// answered reads ahead in a run, since one that is followed from its start may
// hold requests that were settled long ago. It returns their calls.
func (f *family) answered(ctx context.Context, run string) (map[string]bool, error) {
	calls := map[string]bool{}
	for e, err := range f.client.Replay(ctx, run) {
		if err != nil {
			return nil, err
		}
		if call := settledCall(e); call != "" {
			calls[call] = true
		}
	}
	return calls, nil
}

// settledCall returns the call that needs no approval after an event, if there is one.
func settledCall(e events.Event) string {
	switch d := e.Data.(type) {
	case events.ApprovalResolved:
		return d.CallID
	case events.ToolResult:
		return d.CallID
	}
	return ""
}

func (f *family) send(ctx context.Context, u update) {
	select {
	case f.updates <- u:
	case <-ctx.Done():
	}
}
