package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bench/internal/work"
	"github.com/keel-agents/keel/events"
)

// numbered is a task that calls a function with each number from [work.Order.First] on. Runs that fill
// a store have their number as their prompt's id, so that a later process can name them.
func numbered(call func(ctx context.Context, o work.Order, n int) error) work.Handler {
	return func(ctx context.Context, o work.Order) (work.Figures, error) {
		var next atomic.Int64
		return work.Repeat(ctx, o, func(ctx context.Context) error { return call(ctx, o, o.First+int(next.Add(1)-1)) })
	}
}

func (w *worker) addScaleTasks(s work.System) {
	s.Tasks[work.Stream] = w.stream
	s.Tasks[work.Rest] = func(_ context.Context, o work.Order) (work.Figures, error) {
		time.Sleep(o.For)
		return work.Figures{}, nil
	}
	s.Tasks[work.Fill] = numbered(w.fill)
	s.Tasks[work.Park] = numbered(w.park)
	s.Tasks[work.Replay] = numbered(w.replay)
	s.Tasks[work.Approve] = numbered(w.approve)
	s.Tasks[work.List] = w.pages(w.listByClient)
	s.Tasks[work.ListHTTP] = w.pages(w.listOverHTTP)
	s.Tasks[work.ListApprovals] = w.listApprovals
	s.Tasks[work.ReadBacklog] = w.backlog
}

func (w *worker) fill(ctx context.Context, _ work.Order, n int) error {
	return work.Check(w.askFor(ctx, keel.Prompt{ID: strconv.Itoa(n), Text: w.tagged(wordOf(n))}))
}

// wordOf is a word that only one run's prompt has. Its fixed width keeps it from being the prefix of another.
func wordOf(n int) string { return fmt.Sprintf("n%08d", n) }

// endedRef names the run that fill made for a number.
func endedRef(n int) events.Ref { return events.RefOf(reference, "", strconv.Itoa(n)) }

// oldNumber picks a run at random from the older half of a store, so that few reads share a cached block.
// It leaves out the oldest tenth, so that a page of runs comes before it.
func oldNumber(stored int) int { return stored/10 + rand.IntN(stored*4/10+1) }

// park starts a run, and leaves it once it waits for approval.
func (w *worker) park(ctx context.Context, _ work.Order, n int) error {
	ref, err := w.client.Prompt(ctx, careful, keel.Prompt{ID: strconv.Itoa(n), Text: w.shape.Input})
	if err != nil {
		return err
	}
	for e, err := range w.client.Follow(ctx, ref.Run) {
		if err != nil || e.Type() == events.TypeApprovalRequested {
			return err
		}
	}
	return errors.New("a run ended without asking for approval")
}

func (w *worker) replay(ctx context.Context, o work.Order, _ int) error {
	old := endedRef(oldNumber(o.Stored))
	return work.Check(outputOf(w.client.Replay(ctx, old.Run)))
}

// approve sees one of the oldest waiting runs to its end.
func (w *worker) approve(ctx context.Context, _ work.Order, n int) error {
	run := events.RefOf(careful, "", strconv.Itoa(n)).Run
	if err := w.client.Approve(ctx, run, keel.Verdict{By: "bench"}); err != nil {
		return err
	}
	return work.Check(outputOf(w.client.Follow(ctx, run)))
}

func outputOf(run iter.Seq2[events.Event, error]) (string, error) {
	var ended events.RunEnded
	for e, err := range run {
		if err != nil {
			return "", err
		}
		ended, _ = e.Data.(events.RunEnded)
	}
	return output(ended)
}
