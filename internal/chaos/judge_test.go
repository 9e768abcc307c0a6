//go:build linux

package chaos

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func (w *world) jobOf(log keeltest.Log) *job {
	started, _ := log[0].Data.(events.RunStarted)
	return w.jobs[jobName.FindString(started.Input)]
}

// judge checks every promise, once the faults are over. It returns the runs by their job.
func (u *users) judge(p plan) map[string]*storedRun {
	u.awaitEmptyInbox()
	runs, tries := map[string]*storedRun{}, u.world.ledger.byKey()
	stored := u.readLog()
	for id, run := range stored {
		j := u.world.jobOf(run.Log)
		if j == nil || runs[j.name] != nil {
			u.find(notOnce, "a run that nobody asked for: %s", run)
			continue
		}
		runs[j.name] = run
		if seen := u.seen[id]; !slices.EqualFunc(seen, run.Log, sameEvent) {
			u.find(misread, "Watch gave %v of %s", seen.Types(), run)
		}
		u.judgeCalls(j, run, tries)
		if len(keeltest.All[events.RunEnded](run.Log)) == 0 {
			u.find(stuck, "%s", run)
		} else if err := run.Check(); err != nil {
			u.find(malformed, "%v: %s", err, run)
		} else {
			u.judgeEnding(j, run)
		}
	}
	for key, left := range tries {
		if !strings.HasPrefix(key, summaryKey) { // A cancel can leave a summary unstored.
			u.find(disagrees, "no run has the call %s, which %s made", key, left[0].worker)
		}
	}
	for _, s := range p {
		u.judgeSession(s, runs)
	}
	u.verify(stored)
	return runs
}

func sameEvent(a, b events.Event) bool {
	return a.Sequence == b.Sequence && a.Type() == b.Type() && a.Time.Equal(b.Time)
}

// awaitEmptyInbox waits for each session to pass its last prompt, and so be free for another.
func (u *users) awaitEmptyInbox() {
	ctx, cancel := context.WithTimeout(u.ctx, max(keeltest.Patience-u.silence(), time.Second))
	defer cancel()
	var left string
	if !u.insist(ctx, func(ctx context.Context) error {
		inbox, err := u.js.Stream(ctx, "KEEL_PROMPTS")
		if err != nil {
			return err
		}
		info, err := inbox.Info(ctx, jetstream.WithSubjectFilter(">"))
		if err == nil && info.State.Msgs > 0 {
			left, err = fmt.Sprint(info.State.Subjects), bus.ErrBehind
		}
		return err
	}) {
		u.find(stuck, "prompts are still in the inbox: %.1000s", left)
	}
}

// judgeSession checks that each prompt ran, after the one before it had ended and with its turn.
func (u *users) judgeSession(s session, runs map[string]*storedRun) {
	before, turns := &storedRun{}, 0
	for _, j := range s.jobs {
		run := runs[j.name]
		switch {
		case run == nil && u.acknowledged[j.name]:
			u.find(notOnce, "%s in %s was acknowledged, and has no run", j.name, s.name)
			return
		case run == nil:
			u.find(stuck, "%s was never acknowledged", j.name)
			return
		case run.started().Cancelled != nil:
			continue // It was cancelled in the queue, and ends out of turn.
		case run.first < before.last || run.started().Turns != turns:
			u.find(outOfOrder, "after %d turns, which end at %d, comes %s", turns, before.last, run)
		}
		if before = run; len(keeltest.All[events.StepStart](run.Log)) > 0 {
			turns++
		}
	}
}

// judgeEnding checks that the faults changed nothing but what they may.
func (u *users) judgeEnding(j *job, run *storedRun) {
	ended := run.Ended()
	parent := u.world.jobs[strings.TrimSuffix(j.name, "-sub")]
	if ended.Status == events.StatusCancelled && parent.cancelAt != "" {
		return
	}
	if ended.Status != events.StatusCompleted || !strings.HasPrefix(ended.Output, stepKey(j.name, len(j.steps)+1)+" ") {
		u.find(wrongEnd, "%s", run)
	}
	for _, result := range keeltest.All[events.ToolResult](run.Log) {
		allowed := []events.ToolStatus{events.ToolOK}
		if result.Name == string(refund) && j.deny {
			allowed = []events.ToolStatus{events.ToolDenied}
		} else if once(result.Name) {
			allowed = append(allowed, events.ToolUnknown)
		}
		handsOn := result.Name == "wait_for_event" || result.Name == "agent__helper"
		if !slices.Contains(allowed, result.Status) || handsOn && !strings.HasPrefix(jobName.FindString(result.Output), j.name) {
			u.find(wrongEnd, "the result of %s in %s", result.CallID, run)
		}
	}
}
