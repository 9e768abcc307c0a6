package agents

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
)

// heldQuestions asks the questions of a tool that keeps running while it waits, one at a time.
// Only an MCP server of an older version does that, since its protocol keeps the request open.
type heldQuestions struct {
	w     *Worker
	job   *toolJob
	call  loop.CallTool
	clock *callClock

	mu sync.Mutex
	// after is the number of the log's last event when the previous question ended.
	after int
}

// ask implements [tools.Call.Ask]. It gives up when the worker stops, which would otherwise wait for a person.
func (h *heldQuestions) ask(ctx context.Context, question events.Question) (events.AnswerGiven, error) {
	if err := h.job.checkQuestion(question, ""); err != nil {
		return events.AnswerGiven{}, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	defer h.clock.pause()()
	r := h.w.run(h.job.first.Run)
	moved, unsubscribe, err := h.w.watchLog(r.id)
	if err != nil {
		return events.AnswerGiven{}, err
	}
	defer unsubscribe()

	in := loop.HeldInput{Request: h.call.Question(question, ""), After: h.after, NeedsSlot: h.job.agent.MaxRunning > 0}
	for {
		r.invalidate()
		next, s, err := h.w.advanceWithRetry(ctx, r, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideHeld(s, in) })
		if err != nil {
			return events.AnswerGiven{}, err
		}
		h.after = s.Last.Sequence.Number
		switch next := next.(type) {
		case loop.Resume:
			return next.Answer, nil
		case loop.Ack:
			return events.AnswerGiven{}, errors.New("the call has ended")
		}
		select {
		case <-moved:
		case <-time.After(5 * time.Second): // A subscription can lose an event.
		case <-ctx.Done():
			return events.AnswerGiven{}, context.Cause(ctx)
		case <-h.w.accepting.Done():
			return events.AnswerGiven{}, errCutOff
		}
	}
}

// callClock times a tool's call, less the time that the tool waits for a person.
type callClock struct {
	mu    sync.Mutex
	began time.Time
	// limit and timer are set if the call has a timeout that can be paused.
	limit time.Duration
	timer *time.Timer
}

// withTimeout returns a context that ends when the call has taken limit, unless that is 0. One that
// can be paused has no deadline for the tool to read.
func (c *callClock) withTimeout(parent context.Context, limit time.Duration, pausable bool) (context.Context, context.CancelFunc) {
	if limit == 0 {
		return parent, func() {}
	}
	timedOut := fmt.Errorf("%w after %s", errTimedOut, limit)
	if !pausable {
		return context.WithTimeoutCause(parent, limit, timedOut)
	}
	ctx, cancel := context.WithCancelCause(parent)
	c.limit, c.timer = limit, time.AfterFunc(limit, func() { cancel(timedOut) })
	return ctx, func() {
		c.timer.Stop()
		cancel(nil)
	}
}

func (c *callClock) took() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Since(c.began)
}

// pause stops the clock until resume is called.
func (c *callClock) pause() (resume func()) {
	took := c.took()
	wasRunning := c.timer != nil && c.timer.Stop()
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.began = time.Now().Add(-took)
		if wasRunning {
			c.timer.Reset(c.limit - took)
		}
	}
}
