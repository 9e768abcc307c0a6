package doors

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/text"
)

// Answer is a client's answer to a [Wait].
type Answer struct {
	// ID is the wait's.
	ID string
	// Verdict says that it answers an approval, with Approved and Reason. One call may wait
	// for approval and then for its result, and a repeat of the first answer must not pass for the second.
	Verdict  bool
	Approved bool
	Reason   string
	// Output, or else Error, answers a question or a client tool.
	Output, Error string
}

// ErrNoWait means that none of the answers given to [Settle] names a call that has ever waited for one.
var ErrNoWait = Invalid("no call with that id has waited for such an answer; send the id as it was given")

// Settle gives waiting calls their answers, and returns the run to [Follow] and where. That is the run
// of the last answer, or the one that called it if it is a sub-agent's. An answer to a call that is settled
// already, by anyone, is skipped, so a repeat does no harm and returns the same.
//
// It returns [ErrNoWait], [keel.ErrUnknownRun], or [auth.ErrForbidden] if the caller may not give an answer.
func Settle(ctx context.Context, c *auth.Client, answers []Answer) (run string, from From, err error) {
	logs, sent := map[string]*waitLog{}, map[*waitRecord]bool{}
	var last *waitRecord
	for _, answer := range answers {
		in, ours := RunOf(answer.ID)
		if !ours {
			continue
		}
		if logs[in] == nil {
			logs[in], err = readWaits(ctx, c, in)
			if err != nil {
				return "", From{}, err
			}
		}
		record := logs[in].find(answer)
		if record == nil {
			continue
		}
		run, last = in, record
		if record.settled == 0 && !sent[record] {
			sent[record] = true
			if err := send(ctx, c, record, answer); err != nil {
				return "", From{}, err
			}
		}
	}
	if last == nil {
		return "", From{}, ErrNoWait
	}
	log, err := readWaits(ctx, c, run)
	if err != nil {
		return "", From{}, err
	}
	from, err = log.resumeAfter(answers)
	for err == nil && log.parent != "" {
		child := run
		run = log.parent
		log, err = readWaits(ctx, c, run)
		if err == nil {
			from = log.children[child]
		}
	}
	return run, from, err
}

// send ignores that the call no longer waits: a repeat of the request, or another person, was sooner.
func send(ctx context.Context, c *auth.Client, record *waitRecord, a Answer) (err error) {
	verdict := keel.Verdict{CallID: record.logID, Reason: a.Reason}
	switch {
	case !a.Verdict:
		err = c.Answer(ctx, record.Run, keel.Reply{CallID: record.logID, Output: a.Output, Error: a.Error})
	case a.Approved:
		err = c.Approve(ctx, record.Run, verdict)
	default:
		err = c.Deny(ctx, record.Run, verdict)
	}
	if errors.Is(err, keel.ErrNotWaiting) || errors.Is(err, keel.ErrEnded) {
		return nil
	}
	return err
}

// waitLog is all that a run has waited for.
type waitLog struct {
	records []*waitRecord
	// parent is the run that called it, if it is a sub-agent's.
	parent string
	// children has, for each sub-agent's run, where a client goes on once it has answered that one.
	children map[string]From
}

// waitRecord is a wait, with the numbers of the events about it.
type waitRecord struct {
	Wait
	logID string
	step  int
	// shown is the last pause that had it, or else its request. settled ended it, and is 0 while it lasts.
	shown, settled int
}

func readWaits(ctx context.Context, c *auth.Client, run string) (*waitLog, error) {
	log, t := &waitLog{children: map[string]From{}}, &tracker{}
	open := map[*trackedCall]*waitRecord{}
	for e, err := range c.Replay(ctx, run) {
		if err != nil {
			return nil, err
		}
		t.apply(e)
		if e.Data == nil || t.changed != t.number || e.Type() == events.TypeLLMChunk {
			continue
		}
		log.parent = e.ParentRun
		paused := t.waits() != nil
		for _, call := range t.calls {
			record, waits := open[call], call.state == waiting && !t.stopping
			switch {
			case record == nil && waits:
				open[call] = &waitRecord{Wait: call.wait, logID: call.logID, step: e.Step, shown: t.number}
				log.records = append(log.records, open[call])
			case record != nil && !waits:
				record.settled = t.number
				delete(open, call)
			case record != nil && paused:
				record.shown = t.number
			}
		}
		for _, call := range t.children() {
			log.children[call.child] = From{After: t.number, Settled: t.number}
		}
	}
	return log, nil
}

func (l *waitLog) find(a Answer) *waitRecord {
	i := slices.IndexFunc(l.records, func(r *waitRecord) bool { return r.ID == a.ID && (r.Kind == Approval) == a.Verdict })
	if i < 0 {
		return nil
	}
	return l.records[i]
}

// resumeAfter returns where a client goes on that has sent some answers. Those from
// before the latest step that they answer do not count, since some clients send all again.
func (l *waitLog) resumeAfter(answers []Answer) (from From, err error) {
	step := 0
	for _, answer := range answers {
		record := l.find(answer)
		switch {
		case record == nil || record.step < step:
		case record.settled == 0:
			return From{}, httpapi.Refuse(http.StatusServiceUnavailable, "the answer to the call of %s was not stored; send it again", text.Line(record.Name, 80))
		case record.step > step:
			step, from = record.step, From{After: record.shown, Settled: record.settled}
		default:
			from = From{After: min(from.After, record.shown), Settled: max(from.Settled, record.settled)}
		}
	}
	return from, nil
}
