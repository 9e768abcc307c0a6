package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

const turnCacheBytes = 32 << 20

// Turn is what one run added to its session. It never changes, and names the one
// before it. So a restore or a retry leaves each earlier run's view as it was.
type Turn struct {
	ID    string `json:"id"`
	After string `json:"after,omitempty"`
	// Replaces is an earlier turn that is left out from this one on.
	Replaces string `json:"replaces,omitempty"`
	// Displaces is the turn that was its session's last, if this one began a branch.
	Displaces string `json:"displaces,omitempty"`

	Run     string        `json:"run"`
	Status  events.Status `json:"status"`
	Input   string        `json:"input"`
	Output  string        `json:"output"`
	Usage   events.Usage  `json:"usage"`
	Started time.Time     `json:"started"`
	Ended   time.Time     `json:"ended"`
	// Spec is the hash of the agent that the run pinned.
	Spec string `json:"spec"`

	Messages []events.Message `json:"messages"`
	// Carried is how many of the messages come before the run's prompt, from its history.
	Carried int `json:"carried,omitempty"`
	// Sent is that of the run's [events.RunStarted].
	Sent []string `json:"sent,omitempty"`
	// InView is how many of the session's latest messages no compaction has hidden.
	InView int `json:"in_view"`
	// Standing is the session as the run left it.
	Standing events.Standing `json:"standing"`

	// lost says that it stands in for a turn that the store has lost.
	lost bool
}

// tip returns the point in its session just after the turn.
func (t Turn) tip() Tip { return Tip{Last: t.ID, Turns: t.Standing.Turns} }

func turnKey(ref events.Ref, id string) key { return sessionKey(ref, "turn."+naming.Escape(id)) }

// SaveTurn stores a turn without moving the session's head. It is safe to repeat.
func (s *Store) SaveTurn(ctx context.Context, ref events.Ref, turn Turn) error {
	return put(ctx, s, turnKey(ref, turn.ID), turn)
}

// Turn returns a turn of ref's session, or an empty one for the id "". Turns are cached, so the
// caller must not change its slices and maps. A turn that is lost is reported, and reads as
// an empty one. If the whole session is gone, the error is [bus.ErrUnreadable].
func (s *Store) Turn(ctx context.Context, ref events.Ref, id string) (Turn, error) {
	if id == "" {
		return Turn{}, nil
	}
	k := turnKey(ref, id)
	if turn, ok := s.turns.Get(k.name); ok {
		return turn, nil
	}
	turn, _, err := load[Turn](ctx, s, k)
	if errors.Is(err, bus.ErrNotFound) {
		return s.placeholderTurn(ctx, ref, id, fmt.Errorf("the session's turn %s: %w", id, err))
	}
	if err != nil {
		return Turn{}, fmt.Errorf("the session's turn %s: %w", id, err)
	}
	s.turns.Add(k.name, turn)
	return turn, nil
}

// ClearCache drops the cached turns, as a process must when another has erased a session.
func (s *Store) ClearCache() { s.turns.Purge() }

// Turns returns a session's turns up to the one with the id last, oldest first. It leaves out
// those that a retry has replaced, and sets each After to the turn before it in the result.
func (s *Store) Turns(ctx context.Context, ref events.Ref, last string) ([]Turn, error) {
	var turns []Turn
	err := s.walkBack(ctx, ref, last, func(turn Turn) bool {
		turns = append(turns, turn)
		return true
	})
	slices.Reverse(turns)
	for i := range turns {
		turns[i].After = ""
		if i > 0 {
			turns[i].After = turns[i-1].ID
		}
	}
	return turns, err
}

// View returns the session as the run with this run.started sees it, with the history that its prompt carried.
// It reads only the turns that no compaction has hidden, so its cost does not grow with the session.
func (s *Store) View(ctx context.Context, ref events.Ref, started events.RunStarted) (*events.View, error) {
	last, err := s.Turn(ctx, ref, started.After)
	if err != nil {
		return nil, err
	}
	view, due := &events.View{Standing: last.Standing}, last.InView
	var parts [][]events.Message
	err = s.walkBack(ctx, ref, started.After, func(turn Turn) bool {
		due -= len(turn.Messages)
		view.Damaged = view.Damaged || turn.lost
		if turn.ID != started.Replaces {
			parts, view.Hidden = append(parts, turn.Messages), max(-due, 0)
		}
		return due > 0
	})
	slices.Reverse(parts)
	view.Messages = slices.Concat(append(parts, started.History)...)
	if len(started.History) > 0 {
		view.Tokens = 0 // No provider has counted those.
	}
	return view, err
}

// walkBack calls visit with a turn and those before it, until it returns false. It skips any
// that a later one replaces.
func (s *Store) walkBack(ctx context.Context, ref events.Ref, id string, visit func(Turn) bool) error {
	for replaced := map[string]bool{}; id != ""; {
		turn, err := s.Turn(ctx, ref, id)
		if err != nil {
			return err
		}
		if !replaced[id] {
			more := visit(turn)
			if !more {
				return nil
			}
		}
		id, replaced[turn.Replaces] = turn.After, true
	}
	return nil
}
