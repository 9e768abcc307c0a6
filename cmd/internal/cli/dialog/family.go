package dialog

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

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
