//go:build linux

package chaos

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel"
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
	u.awaitAllTrimmed()
	history := u.readHistory()
	u.judgeAudit(history)
	runs, tries := map[string]*storedRun{}, u.world.ledger.byKey()
	stored := u.runsOf(history)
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
		u.judgeAnswers(j, run, tries)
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
	u.judgeScores()
	u.judgeDeliveries(stored)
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
	empty := u.retry(ctx, func(ctx context.Context) error {
		inbox, err := u.js.Stream(ctx, "KEEL_PROMPTS")
		if err != nil {
			return err
		}
		info, err := inbox.Info(ctx, jetstream.WithSubjectFilter(">"))
		if err == nil && info.State.Msgs > 0 {
			left, err = fmt.Sprint(info.State.Subjects), bus.ErrBehind
		}
		if err != nil {
			return err
		}
		long, err := u.js.Stream(ctx, bus.LongRunStream)
		if err == nil && long.CachedInfo().State.Msgs > 0 {
			left, err = "the records of long runs", bus.ErrBehind
		}
		return err
	})
	if !empty {
		u.find(stuck, "prompts are still in the inbox: %.1000s", left)
	}
}

// judgeSession checks that each prompt ran, after the one before it had ended and with its turn.
func (u *users) judgeSession(s session, runs map[string]*storedRun) {
	before, turns := &storedRun{}, 0
	for _, j := range s.jobs {
		run := runs[j.name]
		if run != nil && s.burst > 0 {
			u.judgeBurst(s, j, run)
		}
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
		case len(run.started().History) > 0:
			u.find(outOfOrder, "the session did not know its own turns in the history of %s", run)
		}
		before = run
		if len(keeltest.All[events.StepStart](run.Log)) > 0 {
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
		} else if notIdempotent(result.Name) {
			allowed = append(allowed, events.ToolUnknown)
		}
		if result.Name == string(build) && result.Output == neverBegun {
			allowed = []events.ToolStatus{events.ToolError}
		}
		namesJob := result.Name == "wait_for_event" || result.Name == "agent__helper"
		if !slices.Contains(allowed, result.Status) || namesJob && !strings.HasPrefix(jobName.FindString(result.Output), j.name) {
			u.find(wrongEnd, "the result of %s in %s", result.CallID, run)
		}
	}
}

// notIdempotent reports whether a tool is not idempotent.
func notIdempotent(tool string) bool { return tool == string(pay) || tool == string(refund) }

// judgeCalls holds a run's log against the ledger, and takes its calls out of tries.
func (tr *trial) judgeCalls(j *job, run *storedRun, tries map[string][]entry) {
	claims := map[string]int{}
	for _, e := range run.Log {
		switch key := stepKey(j.name, e.Step); d := e.Data.(type) {
		case events.StepStart, events.LLMRetry:
			claims[key]++
		case events.ContextCompacted:
			summary, _, _ := strings.Cut(d.Summary, " ")
			claims[summary] = claims[key]
			if !gave(tries[summary], d.Summary) {
				tr.find(disagrees, "the model never gave event %d of %s", e.Sequence.Number, run)
			}
		case events.StepEnd:
			if d.Partial != "" && (len(tries[key]) == 0 || !strings.HasPrefix(d.Partial, key+" ")) {
				tr.find(disagrees, "the model never began the answer in event %d of %s", e.Sequence.Number, run)
			}
		case events.LLMResponse:
			if !gave(tries[key], d.Text) {
				tr.find(disagrees, "the model never gave event %d of %s", e.Sequence.Number, run)
			}
		}
	}
	// No claim follows a response, so a call beyond the claims is one too many. Counting
	// needs no clock, by which a thawed worker's one call could come after its successor's.
	for key, claimed := range claims {
		if made := len(tries[key]); made > claimed {
			tr.find(askedAgain, "%s was called %d times for %d claims in %s", key, made, claimed, run)
		}
		delete(tries, key)
	}
	for _, call := range keeltest.All[events.ToolCall](run.Log) {
		if key := run.Log[0].Run + ":" + call.CallID; notIdempotent(call.Name) || call.Name == string(look) {
			tr.judgeTool(call, run, tries[key])
			delete(tries, key)
		}
	}
}

func (tr *trial) judgeTool(call events.ToolCall, run *storedRun, made []entry) {
	if notIdempotent(call.Name) && len(made) > 1 {
		tr.find(paidTwice, "%s, by %s and %s, in %s", call.CallID, made[0].worker, made[1].worker, run)
	}
	for _, result := range keeltest.All[events.ToolResult](run.Log) {
		switch {
		case result.CallID != call.CallID, result.Status == events.ToolUnknown:
		case result.Status == events.ToolOK && !gave(made, result.Output):
			tr.find(disagrees, "the shop never gave the result of %s in %s", call.CallID, run)
		case result.Status != events.ToolOK && notIdempotent(call.Name) && len(made) > 0:
			tr.find(disagrees, "%s had its effect, and is said to have failed in %s", call.CallID, run)
		}
	}
}

// gave reports whether one of the tries was answered with the receipt in a text.
func gave(tries []entry, text string) bool {
	return slices.ContainsFunc(tries, func(e entry) bool { return !e.failed && e.receipt == receiptFormat.FindString(text) })
}

// storedRun is a run as it is stored, and the sequences at which it begins and ends.
type storedRun struct {
	keeltest.Log
	first, last uint64
}

func (r *storedRun) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s in %s, at %d to %d", r.Log[0].Run, r.Log[0].Session, r.first, r.last)
	for _, e := range r.Log {
		raw, _ := events.Encode(e.Data) // It was decoded.
		fmt.Fprintf(&out, "\n    %s %2d %-18s %.200s", e.Time.Local().Format(clock), e.Sequence.Number, e.Type(), raw.JSON)
	}
	return out.String()
}

func (r *storedRun) started() events.RunStarted {
	started, _ := r.Log[0].Data.(events.RunStarted)
	return started
}

// runsOf returns the runs of a history, by their ids.
func (u *users) runsOf(history []bus.Msg) map[string]*storedRun {
	runs := map[string]*storedRun{}
	for _, msg := range history {
		var e events.Event
		if err := e.UnmarshalJSON(msg.Data); err != nil {
			u.find(malformed, "%s, at %d: %v", msg.Subject, msg.Seq, err)
			continue
		}
		if runs[e.Run] == nil {
			runs[e.Run] = &storedRun{first: msg.Seq}
		}
		runs[e.Run].Log, runs[e.Run].last = append(runs[e.Run].Log, e), msg.Seq
	}
	return runs
}

// verify has the loop decide each run again, as kctl replay --verify does.
func (u *users) verify(runs map[string]*storedRun) {
	var verifying sync.WaitGroup
	slots := make(chan struct{}, 16)
	for id, run := range runs {
		if run.Check() != nil {
			continue // That has been found.
		}
		slots <- struct{}{}
		verifying.Go(func() {
			defer func() { <-slots }()
			ctx, cancel := context.WithTimeout(u.ctx, keeltest.Patience)
			defer cancel()
			var recording keel.Recording
			var err error
			read := u.retry(ctx, func(context.Context) error { recording, err = u.client.Record(ctx, id); return err })
			if read {
				err = recording.Verify()
			}
			if err != nil {
				u.find(unverified, "%v: %s", err, run)
			}
		})
	}
	verifying.Wait()
}
