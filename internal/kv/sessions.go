package kv

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/bus"
)

// Head says where a session stands. It stays small however long the session grows.
type Head struct {
	// Run and PromptSeq are the last prompt that the session took.
	Run       string `json:"run"`
	PromptSeq uint64 `json:"prompt_seq"`
	// Active says that the session has not yet passed that prompt.
	Active bool `json:"active"`
	// Turns is how many turns are stored.
	Turns int `json:"turns"`

	revision uint64
}

// Turn is what one run added to its session.
type Turn struct {
	Run      string           `json:"run"`
	Status   events.Status    `json:"status"`
	Messages []events.Message `json:"messages"`
	Usage    events.Usage     `json:"usage"`
	Started  time.Time        `json:"started"`
	Ended    time.Time        `json:"ended"`
	// Sections, State and Plan are the session's, as the run left them.
	Sections map[string]string `json:"sections,omitempty"`
	State    json.RawMessage   `json:"state,omitempty"`
	Plan     []events.PlanItem `json:"plan,omitempty"`
}

func sessionKey(ref events.Ref, part string) key {
	return key{bucket: sessions, name: bus.Escape(ref.Agent) + "." + bus.Escape(ref.Session) + "." + part, owner: ref}
}

func turnKey(ref events.Ref, number int) key { return sessionKey(ref, "turn."+strconv.Itoa(number)) }

// Head returns the head of ref's session. A new session has an empty one.
func (s *Store) Head(ctx context.Context, ref events.Ref) (Head, error) {
	head, revision, err := load[Head](ctx, s, sessionKey(ref, "head"))
	head.revision = revision
	if errors.Is(err, bus.ErrNotFound) {
		err = nil
	}
	return head, err
}

// SaveHead stores a changed head, or returns [bus.ErrConflict] if another change
// came since it was read.
func (s *Store) SaveHead(ctx context.Context, ref events.Ref, head *Head) error {
	revision, err := swap(ctx, s, sessionKey(ref, "head"), head, head.revision)
	if err != nil {
		return fmt.Errorf("save the session: %w", err)
	}
	head.revision = revision
	return nil
}

// Turn returns a turn of ref's session. They count from 1.
func (s *Store) Turn(ctx context.Context, ref events.Ref, number int) (Turn, error) {
	turn, _, err := load[Turn](ctx, s, turnKey(ref, number))
	if err != nil {
		return Turn{}, fmt.Errorf("turn %d of the session: %w", number, err)
	}
	return turn, nil
}

// SaveTurn stores a turn. It is keyed by its number, so saving it again changes nothing.
func (s *Store) SaveTurn(ctx context.Context, ref events.Ref, number int, turn Turn) error {
	return put(ctx, s, turnKey(ref, number), turn)
}
