package kv

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// This file handles values that are corrupt or lost. None of it changes what happens on a
// healthy store.

// unreadable is the error for a corrupt value. It is [bus.ErrNotFound] too, so most readers
// treat the value as missing, and the next write replaces it.
type unreadable struct{ error }

func (unreadable) Is(target error) bool {
	return target == bus.ErrUnreadable || target == bus.ErrNotFound
}

// reportCorrupt reports a value that cannot be decoded, and returns the error for its reader.
func (s *Store) reportCorrupt(ctx context.Context, msg bus.Msg, why error) error {
	name, _, _ := strings.Cut(strings.TrimPrefix(msg.Subject, "$KV."), ".")
	s.bus.Damage.Report(ctx, bucket(name).stream(), msg, why)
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
	for msg, err := range s.bus.Sessions.List(ctx, sessionKey(ref, "turn.*").subject()) {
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

// placeholderTurn returns an empty turn for one that is lost, so that its session goes on from
// the turn before.
func (s *Store) placeholderTurn(ctx context.Context, ref events.Ref, id string, lost error) (Turn, error) {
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
	s.bus.Damage.Report(ctx, sessions.stream(), bus.Msg{Subject: turnKey(ref, id).subject()}, errors.New("the turn is lost; its session goes on without it"))
	return Turn{ID: id, After: before.ID, InView: before.InView, Standing: before.Standing, lost: true}, nil
}

func checkedKey(epoch string) key {
	return key{bucket: agreed, name: "checked." + naming.Digest(epoch)}
}

// SaveChecked records, for a day, that every unended run was checked for lost writes in a [bus.Damage.Epoch].
func (s *Store) SaveChecked(ctx context.Context, epoch string) error {
	return put(ctx, s, checkedKey(epoch), true)
}

// Checked reports whether [Store.SaveChecked] was called for an epoch.
func (s *Store) Checked(ctx context.Context, epoch string) (bool, error) {
	checked, _, err := load[bool](ctx, s, checkedKey(epoch))
	if errors.Is(err, bus.ErrNotFound) {
		return false, nil
	}
	return checked, err
}

// ReportLosses makes a [bus.DamageReport] of each loss that shows at a start: a stream that the
// server found cut short, and an inbox or a session that is older than the newest run says.
func (s *Store) ReportLosses(ctx context.Context) error {
	if err := s.bus.Damage.ReportLostMessages(ctx); err != nil {
		return err
	}
	for newest, err := range s.bus.Runs.Starts(ctx, "", "", time.Time{}) {
		if err != nil {
			return err
		}
		return s.reportLossesBefore(ctx, newest)
	}
	return nil
}

// reportLossesBefore checks that the writes which led to a run.started are still there.
func (s *Store) reportLossesBefore(ctx context.Context, start bus.Record) error {
	started, _ := start.Event.Data.(events.RunStarted)
	ref := start.Event.Ref
	lastPrompt, promptErr := s.bus.Inbox.LastSequence(ctx)
	handled, queueErr := s.bus.Queues.Watermark(ctx, bus.Handoffs())
	head, headErr := s.Head(ctx, ref)
	if err := errors.Join(promptErr, queueErr, headErr); err != nil {
		return err
	}
	if lastPrompt < started.PromptSeq {
		s.bus.Damage.Report(ctx, bus.PromptStream, bus.Msg{Seq: started.PromptSeq},
			fmt.Errorf("the inbox has lost its prompts after number %d; any that had not started will not run", lastPrompt))
	}
	if handled >= start.Seq && started.Cancelled == nil && head.Exists() && head.PromptSeq < started.PromptSeq {
		s.bus.Damage.Report(ctx, sessions.stream(), bus.Msg{Subject: sessionKey(ref, "head").subject(), Seq: head.revision},
			errors.New("the sessions have lost their latest writes, so a conversation may lack a turn"))
	}
	return nil
}
