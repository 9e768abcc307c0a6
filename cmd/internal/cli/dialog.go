package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/events"
)

// Dialog shows runs on a console, and passes the user's prompts, approvals, answers and
// cancellations to Keel. Client and Console are required.
type Dialog struct {
	Client  *keel.Client
	Console *terminal.Console
	// JSON prints each event as a CloudEvent instead of as text.
	JSON bool
	// Server is the --server that kctl needs to reach the client's NATS, if any.
	Server string
	// Private means that no other process can reach that server, so none can approve a call.
	Private bool
	// Workspaces holds, by agent, the folders that this process can read.
	Workspaces map[string]string
	// AddModel, if set, lets prompts choose "provider/id", a model that the config does not name.
	AddModel func(provider, id string) error

	// allowed holds the tools for which the user has answered "always".
	allowed map[agentTool]bool
}

// Ask sends a prompt and shows its run to the end. Ctrl-C cancels the run.
// It returns [ErrReported] if the run ends with any status but completed.
func (d *Dialog) Ask(ctx context.Context, agent string, p keel.Prompt) error {
	ref, err := d.Client.Prompt(ctx, agent, p)
	if err != nil {
		return err
	}
	return d.Follow(ctx, ref.Run)
}

// Follow is [Dialog.Ask] for a run whose prompt has been sent.
func (d *Dialog) Follow(ctx context.Context, run string) error {
	answer := d.answer()
	answer.NameRun = true
	v := d.view(run, answer.Print)
	switch {
	case d.Console.Interactive():
		v.onApproval, v.onRequest = v.ask, v.askAnswer
	case d.Private:
		v.onApproval, v.onRequest = v.deny, v.decline
	default:
		v.onApproval, v.onRequest = v.printCommands, v.printAnswerCommand
	}
	return v.followOwn(ctx)
}

// Watch shows a run from its start, and fails unless it completes. It changes nothing.
func (d *Dialog) Watch(ctx context.Context, run string, full bool) error {
	v := d.view(run, only(run, Transcript(d.Console.Out, full)))
	v.onApproval, v.onRequest = v.printCommands, v.printAnswerCommand
	return v.follow(ctx)
}

func (d *Dialog) view(run string, human Printer) *runView {
	v := &runView{Dialog: d, run: run, show: human}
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

// isTooLate reports whether a request came too late to matter.
func isTooLate(err error) bool {
	return errors.Is(err, keel.ErrEnded) || errors.Is(err, keel.ErrNotWaiting)
}

// runView shows one run and its sub-agents until it ends, and handles their calls that wait for a person.
type runView struct {
	*Dialog
	run  string
	show Printer
	// onApproval handles a call that waits for approval: it is ask, deny or printCommands.
	// onRequest handles one that waits for an answer: it is askAnswer, decline or printAnswerCommand.
	onApproval, onRequest func(context.Context, waitingCall) error

	updates    <-chan update
	pending    []waitingCall // Those that have yet to be handled, oldest first.
	cancelling bool
	ended      *events.RunEnded
}

// waitingCall is a call that waits for a person. It has either an approval or an unanswered call.
type waitingCall struct {
	run, callID string
	approval    *keel.Approval
	unanswered  *keel.Unanswered
}

// waitingIn returns the call that an event leaves to a person, if any. A long job answers by itself.
func waitingIn(e events.Event) (w waitingCall, ok bool) {
	w = waitingCall{run: e.Run}
	if approval, ok := keel.ApprovalOf(e); ok {
		w.callID, w.approval = approval.CallID, &approval
	}
	if call, ok := keel.UnansweredOf(e); ok && call.Kind != events.KindJob {
		w.callID, w.unanswered = call.CallID, &call
	}
	return w, w.callID != ""
}

// followOwn is follow for a run that this user started, so SIGINT cancels the run too.
func (v *runView) followOwn(ctx context.Context) error {
	following, stop := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stop(nil)
	defer context.AfterFunc(ctx, func() {
		err := context.Cause(ctx)
		if errors.Is(err, ErrInterrupted) {
			err = v.cancel(following)
		}
		if err != nil {
			stop(err)
		}
	})()
	err := v.follow(following)
	if err == nil || v.ended != nil {
		return err
	}
	v.Console.EndLine()
	if v.Private {
		return fmt.Errorf("%w; the run %s goes on when a runtime next starts on this store", err, v.run)
	}
	return fmt.Errorf("%w; the run goes on: %s", err, v.kctl("watch "+v.run))
}

// follow shows the run to its end, and fails unless it completes.
func (v *runView) follow(ctx context.Context) error {
	f := &treeFollower{client: v.Client, updates: make(chan update)}
	_, stop := f.start(ctx, v.run, false)
	defer f.followers.Wait()
	defer stop()
	v.updates = f.updates

	for v.ended == nil {
		err := v.step(ctx)
		if errors.Is(err, terminal.ErrInterrupt) && !v.cancelling {
			v.cancelling, v.pending = true, nil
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

// step handles the oldest pending call, or else shows events until there is one.
func (v *runView) step(ctx context.Context) error {
	if len(v.pending) == 0 {
		return v.showUntil(ctx, func() bool { return len(v.pending) > 0 })
	}
	call, handle := v.pending[0], v.onApproval
	if call.approval == nil {
		handle = v.onRequest
	}
	err := handle(ctx, call)
	v.pending = slices.DeleteFunc(v.pending, func(w waitingCall) bool { return w == call })
	return err
}

func (v *runView) showUntil(ctx context.Context, done func() bool) error {
	return v.readConsole(ctx, v.Console.AwaitInterrupt, v.show, done)
}

// readConsole calls read while it passes the run's events to show. It cancels the read,
// without an error, once the run ends or done returns true.
func (v *runView) readConsole(ctx context.Context, read func(context.Context) error, show Printer, done func() bool) error {
	reading, stop := context.WithCancel(ctx)
	var receiver sync.WaitGroup
	var followErr error
	receiver.Go(func() {
		defer stop()
		for v.ended == nil && !done() {
			select {
			case <-reading.Done():
				return
			case u := <-v.updates:
				if u.err != nil {
					followErr = u.err
					return
				}
				v.track(u)
				show(u.Event)
			}
		}
	})
	err := read(reading)
	stop()
	receiver.Wait()
	if followErr != nil || errors.Is(err, context.Canceled) {
		return followErr
	}
	return err
}

func (v *runView) track(u update) {
	resolved := resolvedCall(u.Event)
	v.pending = slices.DeleteFunc(v.pending, func(w waitingCall) bool { return w.run == u.Run && w.callID == resolved })
	if call, ok := waitingIn(u.Event); ok && u.waits && !v.cancelling {
		v.pending = append(v.pending, call)
	}
	if ended, ok := u.Data.(events.RunEnded); ok && (u.Run == v.run || ended.Joined != "") {
		v.ended = &ended
	}
}

func (v *runView) isPending(w waitingCall) bool { return slices.Contains(v.pending, w) }

func (v *runView) cancel(ctx context.Context) error {
	err := v.Client.Cancel(ctx, v.run, events.CancelRequested{By: UserName(), Reason: ErrInterrupted.Error()})
	if isTooLate(err) {
		return nil
	}
	return err
}

// childDrainTimeout bounds how long a call's result is held back for its sub-agent's last events.
const childDrainTimeout = 2 * time.Second

// update is an event of a run or of a sub-agent under it, or why there are no more.
type update struct {
	events.Event
	// waits marks a request that is not known to have its answer.
	waits bool
	err   error
}

// treeFollower follows a run and its sub-agents, at any depth.
type treeFollower struct {
	client    *keel.Client
	updates   chan update
	followers sync.WaitGroup
}

// start follows a run in the background. The context that it returns ends with that.
func (f *treeFollower) start(ctx context.Context, run string, isChild bool) (following context.Context, stop func()) {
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

func (f *treeFollower) follow(ctx context.Context, run string) error {
	awaitChild := map[string]func(){}
	var answered map[string]int
	for e, err := range f.client.Follow(ctx, run) {
		if err != nil {
			return err
		}
		u := update{Event: e}
		if call, ok := waitingIn(e); ok {
			if answered == nil {
				answered, err = f.answered(ctx, e.Run)
				if err != nil {
					return err
				}
			}
			u.waits = answered[call.callID] <= e.Sequence.Number
		}
		if result, ok := e.Data.(events.ToolResult); ok && awaitChild[result.CallID] != nil {
			awaitChild[result.CallID]()
		}
		f.send(ctx, u)
		if call, _ := e.Data.(events.ToolCall); call.ChildRun != "" {
			following, stop := f.start(ctx, call.ChildRun, true)
			awaitChild[call.CallID] = func() {
				defer time.AfterFunc(childDrainTimeout, stop).Stop()
				<-following.Done()
			}
		}
	}
	return nil
}

// answered reads ahead in a run, since one that is followed from its start may
// hold requests that were answered long ago. It returns, by call, the number of the last event that ended a wait.
func (f *treeFollower) answered(ctx context.Context, run string) (map[string]int, error) {
	calls := map[string]int{}
	for e, err := range f.client.Replay(ctx, run) {
		if err != nil {
			return nil, err
		}
		if call := resolvedCall(e); call != "" {
			calls[call] = e.Sequence.Number
		}
	}
	return calls, nil
}

// resolvedCall returns the call whose earlier requests need no reply after an event, if there is one.
func resolvedCall(e events.Event) string {
	switch d := e.Data.(type) {
	case events.ApprovalResolved:
		return d.CallID
	case events.AnswerRequested:
		return d.CallID
	case events.AnswerGiven:
		return d.CallID
	case events.ToolResult:
		return d.CallID
	}
	return ""
}

func (f *treeFollower) send(ctx context.Context, u update) {
	select {
	case f.updates <- u:
	case <-ctx.Done():
	}
}
