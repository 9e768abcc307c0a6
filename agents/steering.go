package agents

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// This is the I/O of when_busy: steer, which loop/steering.go describes. A steering prompt stays in
// the inbox until its session comes to it, so a crash at any point loses neither it nor its reply.

const (
	// maxSteering bounds the prompts that join one run. Later ones queue.
	maxSteering = 1000
	// steeringPerStep bounds those that join before one step, as [events.MaxPromptText] does their size.
	steeringPerStep = 100
)

// readSteering returns the prompts behind a run that can join it. It stops at the first that
// must have a run to itself, so that none overtakes that one.
func (w *Worker) readSteering(ctx context.Context, r *run, s *loop.State, agent *loop.PinnedAgent, read loop.ReadSteering) (*loop.Steering, error) {
	steering := &loop.Steering{For: read}
	// A prompt past max_backlog is refused by another handler, and must not be taken as well.
	room := min(steeringPerStep, min(maxSteering, w.maxBacklog(s.First.Agent)-1)-read.Taken)
	size, seen := 0, map[string]bool{}
	for q, err := range w.bus.Inbox.OfSession(w.lifetime, s.First.Ref, read.After) {
		if err != nil {
			return nil, err
		}
		if seen[q.Ref.Run] || loop.HasTaken(s, q.Ref.Run) {
			continue // It is a repeat, which gets the same answer in its turn.
		}
		seen[q.Ref.Run] = true
		size += sizeOf(q.Prompt)
		if taken := len(steering.Prompts); taken >= room || taken > 0 && size > events.MaxPromptText {
			break
		}
		prompt, err := w.admitSteering(ctx, r, s, agent, q)
		if errors.Is(err, errRunsAlone) {
			break
		}
		if err != nil {
			return nil, err
		}
		if prompt != nil {
			steering.Prompts = append(steering.Prompts, *prompt)
		}
	}
	return steering, nil
}

func sizeOf(p events.Prompt) int {
	size := len(p.Text)
	for _, a := range p.Attachments {
		size += len(a.Data)
	}
	return size
}

var errRunsAlone = errors.New("the prompt cannot join the run")

// admitSteering takes a prompt through the hooks and quotas, as the start of its own run would. It
// returns nil for one that needs no model, and errRunsAlone for one that must wait its turn.
func (w *Worker) admitSteering(ctx context.Context, r *run, s *loop.State, agent *loop.PinnedAgent, q bus.Queued) (*events.RunSteered, error) {
	_, err := w.bus.Runs.LastEvent(w.lifetime, q.Ref.Run)
	if !errors.Is(err, bus.ErrNotFound) {
		return nil, err // It repeats an earlier prompt, or was cancelled or refused.
	}
	if loop.IsForkOrRetry(q.Prompt) {
		return nil, errRunsAlone
	}
	started, err := w.newRunStarted(q)
	if err != nil {
		return nil, err
	}
	if started.Refused == "" {
		if err := w.checkCanJoin(ctx, r, s, agent, firstEvent(q, started)); err != nil {
			return nil, err
		}
	}
	if err := w.applyQuotas(q.Ref, &started); err != nil {
		return nil, err
	}
	if started.Refused != "" {
		err := w.run(q.Ref.Run).start(w.lifetime, firstEvent(q, started))
		if errors.Is(err, bus.ErrConflict) {
			err = nil
		}
		return nil, err
	}
	return &events.RunSteered{
		Run: q.Ref.Run, Input: started.Input, Attachments: started.Attachments, PromptID: started.PromptID, PromptSeq: started.PromptSeq,
		PromptTime: started.PromptTime, Labels: started.Labels, Trigger: started.Trigger, Reply: started.Reply, TraceParent: q.Prompt.TraceParent,
	}, nil
}

// checkCanJoin returns errRunsAlone if a prompt's settings are not the run's, it branches the session, or a hook
// would answer it. Such a hook may be what keeps that prompt from the model.
func (w *Worker) checkCanJoin(ctx context.Context, r *run, s *loop.State, agent *loop.PinnedAgent, first events.Event) error {
	history, err := w.sessionSummary(r, s)
	if err != nil {
		return err
	}
	own := loop.Fold([]events.Event{first})
	if !loop.CanSteer(s, agent, history, own.Started) {
		return errRunsAlone
	}
	if own.Started.History != nil {
		continues, err := w.comesAfter(s, own.Started.History)
		if err != nil || !continues {
			return cmp.Or(err, errRunsAlone)
		}
	}
	hooked, err := w.answerPrompt(ctx, own)
	if err == nil && (hooked.Text != "" || hooked.Refused != "") {
		return errRunsAlone
	}
	return err
}

// startJoined starts the runs of the prompts that have just joined a run, unless they have started.
// It must succeed before the run's model call, and before its session moves on, or they would run again.
func (w *Worker) startJoined(s *loop.State) error {
	for _, first := range loop.JoinedStarts(s) {
		started, _ := first.Data.(events.RunStarted)
		link := linkOf(started.Trigger)
		first.TriggerDepth, first.TriggerChain = link.Depth, link.ID
		joined := w.run(first.Run)
		err := joined.start(w.lifetime, first)
		if errors.Is(err, bus.ErrConflict) {
			err = w.passOnCancel(joined, s.First.Run)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// passOnCancel cancels a run if a prompt was cancelled at the moment that it joined, as a cancel a
// moment later would have. Otherwise the model would act on a prompt whose run says cancelled.
func (w *Worker) passOnCancel(joined *run, run string) error {
	s, err := joined.read(w.lifetime)
	if err != nil || s.Started.Cancelled == nil {
		return err
	}
	_, taker, err := w.run(run).advance(w.lifetime, func(taker *loop.State, _ time.Time) loop.Decision {
		return loop.DecideCancel(taker, *s.Started.Cancelled)
	})
	if err == nil && taker.Ended == nil {
		return loop.ErrCancelled
	}
	return err
}

// resumeJoined has the run of a prompt that joined another end, now that its session has come to it.
func (w *Worker) resumeJoined(r *run) error {
	_, _, err := r.advance(w.lifetime, func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideJoinedTurn(s) })
	return err
}

// readJoinedEnd returns how a run ended, for a prompt that joined it.
func (w *Worker) readJoinedEnd(run string) (*events.RunEnded, error) {
	last, err := w.bus.Runs.LastEvent(w.lifetime, run)
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return nil, err
	}
	if ended, ok := last.Event.Data.(events.RunEnded); ok {
		return &ended, nil
	}
	lost := fmt.Sprintf("the prompt joined the run %s, whose end is deleted or damaged", run)
	return &events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceEngine, Message: lost}}, nil
}
