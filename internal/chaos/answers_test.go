//go:build linux

package chaos

import (
	"context"
	"net/http"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// This file has the calls that wait for an answer: a question, a client tool and a long job.

const (
	inquire action = "inquire" // A question for the user.
	locate  action = "locate"  // A tool that the user runs.
	build   action = "build"   // A long job, which must not be started twice.
)

// builds is the long jobs that the shop has begun, by their Idempotency-Key.
type builds struct{ begun sync.Map }

type begunBuild struct{ subject, receipt string }

func (b *builds) note(header http.Header, receipt string) {
	if subject := header.Get("Keel-Result-Subject"); subject != "" {
		b.begun.LoadOrStore(header.Get("Idempotency-Key"), begunBuild{subject, receipt})
	}
}

// reactToWait answers each call that waits, with the name of its job. In a late job it first waits for the log to be trimmed.
func (u *users) reactToWait(ctx context.Context, e events.Event, j *job) {
	request, waits := e.Data.(events.AnswerRequested)
	if !waits || j == nil {
		return
	}
	u.working.Go(func() {
		if j.late {
			u.awaitTrimmed(ctx, bus.RunStream, logFilter(e.Run))
		}
		u.retry(ctx, func(ctx context.Context) error {
			reply := keel.Reply{CallID: request.CallID, Output: j.name}
			begun, isBegun := u.world.builds.begun.Load(e.Run + ":" + request.CallID)
			switch {
			case isBegun:
				_, err := u.js.Publish(ctx, begun.(begunBuild).subject, []byte(begun.(begunBuild).receipt))
				return err
			case request.Kind == events.KindJob: // Its worker died before it was sent, and an operator says so.
				reply = keel.Reply{CallID: request.CallID, Error: neverBegun}
			}
			return except(u.client.Answer(ctx, e.Run, reply), keel.ErrNotWaiting)
		})
	})
}

const neverBegun = "the shop never began it"

// judgeAnswers checks that each call which waited has the answer that it was given, and that no job was started twice.
func (tr *trial) judgeAnswers(j *job, run *storedRun, tries map[string][]entry) {
	for _, call := range keeltest.All[events.ToolCall](run.Log) {
		key := run.Log[0].Run + ":" + call.CallID
		made := tries[key]
		if call.Name == string(build) {
			delete(tries, key)
		}
		if call.Name == string(build) && len(made) > 1 {
			tr.find(paidTwice, "%s, by %s and %s, in %s", call.CallID, made[0].worker, made[1].worker, run)
		}
		for _, given := range keeltest.All[events.AnswerGiven](run.Log) {
			isRight := given.Output == j.name || given.Kind == events.KindJob && (gave(made, given.Output) || given.Error == neverBegun)
			if given.CallID == call.CallID && !isRight {
				tr.find(disagrees, "nobody gave the answer of %s in %s", call.CallID, run)
			}
		}
	}
}

func TestACrashAtEveryWriteOfACallThatWaitsForAnAnswer(t *testing.T) {
	t.Parallel()
	waiting := func() plan {
		return plan{{name: "waiting", agent: "limited", entrance: byClient, jobs: []*job{{name: "job-1", steps: [][]action{{inquire, build}, {locate}}}}}}
	}
	points, missed := sweep(t, runtimeBinary, scenario{plan: waiting, stride: chosenStride()}, func(u *users, _ crashPoint) bool {
		u.mustBeClean()
		return true
	})
	t.Logf("crashed at %d points; not reached: %q", points-len(missed), missed)
	assert.LessOrEqual(t, len(missed), 4+points/10) // Which answer comes first changes how often the run takes a slot.
}
