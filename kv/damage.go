package kv

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// unreadable is a value that is damaged. To most readers it is as good as missing, and the next write replaces it.
type unreadable struct{ error }

func (unreadable) Is(target error) bool {
	return target == bus.ErrUnreadable || target == bus.ErrNotFound
}

func (s *Store) setAside(ctx context.Context, msg bus.Msg, why error) error {
	name, _, _ := strings.Cut(strings.TrimPrefix(msg.Subject, "$KV."), ".")
	s.bus.Store.SetAside(ctx, bucket(name).stream(), msg, why)
	return unreadable{fmt.Errorf("%s is unreadable: %w", msg.Subject, why)}
}

// needed makes a missing value an unreadable one, since something stored refers to it.
func needed(err error) error {
	if errors.Is(err, bus.ErrNotFound) {
		return unreadable{err}
	}
	return err
}

// turnBefore returns the newest stored turn that comes before any which follows id, or an empty one.
func (s *Store) turnBefore(ctx context.Context, ref events.Ref, id string) (before Turn, err error) {
	for msg, err := range s.bus.Walk(ctx, sessions.stream(), sessions.subject(sessionKey(ref, "turn.*").name), 0) {
		var turn Turn
		if err == nil {
			turn, err = decode[Turn](ctx, s, msg)
		}
		switch {
		case errors.Is(err, bus.ErrUnreadable), errors.Is(err, bus.ErrNotFound):
		case err != nil, id != "" && turn.After == id:
			return before, err
		default:
			before = turn
		}
	}
	return before, nil
}

// standIn is an empty turn in the place of one that is lost, so that its session goes on from the one before.
func (s *Store) standIn(ctx context.Context, ref events.Ref, id string, lost error) (Turn, error) {
	head, err := s.Head(ctx, ref)
	if err != nil {
		return Turn{}, err
	}
	if !head.Exists() {
		return Turn{}, needed(lost) // The session was erased.
	}
	before, err := s.turnBefore(ctx, ref, id)
	if err != nil {
		return Turn{}, err
	}
	s.bus.Store.SetAside(ctx, sessions.stream(), bus.Msg{Subject: sessions.subject(turnKey(ref, id).name)}, errors.New("the turn is lost; its session goes on without it"))
	return Turn{ID: id, After: before.ID, InView: before.InView, Standing: before.Standing}, nil
}

// HasWait reports whether a wait is stored.
func (s *Store) HasWait(ctx context.Context, run, callID string) (bool, error) {
	_, _, err := load[Wait](ctx, s, waitKey(run, callID))
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return false, nil
	}
	return err == nil, err
}

// ReportLosses sets aside a report for each stream that the server found cut short,
// and if the newest run names a prompt or a head that is newer than what is stored.
func (s *Store) ReportLosses(ctx context.Context) error {
	if err := s.bus.Store.ReportCuts(ctx); err != nil {
		return err
	}
	first, err := s.bus.Runs.LastStart(ctx)
	started, _ := first.Event.Data.(events.RunStarted)
	if errors.Is(err, bus.ErrNotFound) {
		return nil
	}
	ref := first.Event.Ref
	lastPrompt, promptErr := s.bus.Inbox.LastSequence(ctx)
	handled, queueErr := s.bus.Queues.Done(ctx, bus.Handoffs())
	head, headErr := s.Head(ctx, ref)
	if err := errors.Join(err, promptErr, queueErr, headErr); err != nil {
		return err
	}
	if lastPrompt < started.PromptSeq {
		s.bus.Store.SetAside(ctx, bus.PromptStream, bus.Msg{Seq: started.PromptSeq},
			fmt.Errorf("the inbox has lost its prompts after number %d; any that had not started will not run", lastPrompt))
	}
	if handled >= first.Seq && started.Cancelled == nil && head.Exists() && head.PromptSeq < started.PromptSeq {
		s.bus.Store.SetAside(ctx, sessions.stream(), bus.Msg{Subject: sessions.subject(sessionKey(ref, "head").name), Seq: head.revision},
			errors.New("the sessions have lost their latest writes, so a conversation may lack a turn"))
	}
	return nil
}
