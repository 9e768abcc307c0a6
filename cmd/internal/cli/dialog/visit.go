package dialog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/cli/console"
	"github.com/keel-agents/keel/events"
)

// visit is a person's stay with one run.
type visit struct {
	*Dialog
	run  string
	show cli.Printer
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
		if errors.Is(err, cli.ErrInterrupted) {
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
		return cli.ErrReported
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
func (v *visit) during(ctx context.Context, read func(context.Context) error, show cli.Printer, over func() bool) error {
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
	err := v.Client.Cancel(ctx, v.run, events.CancelRequested{By: cli.UserName(), Reason: cli.ErrInterrupted.Error()})
	if isOver(err) {
		return nil
	}
	return err
}
