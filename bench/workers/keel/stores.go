package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bench/internal/work"
	"github.com/keel-agents/keel/events"
)

// page is how many runs a listing takes.
const page = 50

// numbered is a task that calls a function with 0, 1, 2 and so on. Runs that fill
// a store have their number as their prompt's id, so that a later process can name them.
func numbered(call func(ctx context.Context, o work.Order, n int) error) func(context.Context, work.Order) (work.Figures, error) {
	return func(ctx context.Context, o work.Order) (work.Figures, error) {
		var next atomic.Int64
		return work.Repeat(ctx, o, func(ctx context.Context) error { return call(ctx, o, int(next.Add(1)-1)) })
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
	s.Tasks[work.ListApprovals] = numbered(w.listApprovals)
	s.Tasks[work.List] = numbered(w.list(keel.Filter{}))
	s.Tasks[work.ListHTTP] = numbered(w.listOverHTTP)
	s.Tasks[work.ListWaiting] = numbered(w.list(keel.Filter{Status: events.StatusWaiting}))
}

func (w *worker) fill(ctx context.Context, _ work.Order, n int) error {
	return work.Check(w.ask(ctx, strconv.Itoa(n)))
}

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

// replay reads each run once, and spreads over the store's older half, so that few share a cached block.
func (w *worker) replay(ctx context.Context, o work.Order, n int) error {
	old := events.RefOf(reference, "", strconv.Itoa(n*o.Stored/2/o.Count))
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

func (w *worker) list(filter keel.Filter) func(context.Context, work.Order, int) error {
	return func(ctx context.Context, o work.Order, _ int) error {
		listed := 0
		for _, err := range w.client.Runs(ctx, filter) {
			if err != nil {
				return err
			}
			listed++
			if listed == page {
				break
			}
		}
		return counted(listed, min(page, o.Stored))
	}
}

func (w *worker) listApprovals(ctx context.Context, o work.Order, _ int) error {
	listed := 0
	for _, err := range w.client.Approvals(ctx, keel.ApprovalFilter{}) {
		if err != nil {
			return err
		}
		listed++
	}
	return counted(listed, o.Stored)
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

func counted(got, want int) error {
	if got != want {
		return fmt.Errorf("listed %d, and not %d", got, want)
	}
	return nil
}
