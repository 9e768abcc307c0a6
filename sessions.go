package keel

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

var (
	// ErrUnknownSession means that an agent has no session of a name.
	ErrUnknownSession = errors.New("no such session")
	// ErrSessionExists means that a session is in use, so a fork or an import cannot have its name.
	ErrSessionExists = errors.New("the session exists already")
	// ErrBusy means that a session has a run under way.
	ErrBusy = errors.New("the session has a run under way")
	// ErrUnknownSnapshot means that a session has no snapshot of a name.
	ErrUnknownSnapshot = errors.New("no such snapshot")
)

// BeforeRestore is the snapshot that [Client.Restore] takes, so that it can be undone.
const BeforeRestore = "before-restore"

// SessionInfo is where a session stands.
type SessionInfo struct {
	Agent string `json:"agent"`
	Name  string `json:"session"`
	// ActiveRun is the run that is under way, if any.
	ActiveRun string    `json:"active_run,omitempty"`
	TurnCount int       `json:"turn_count"`
	Updated   time.Time `json:"updated,omitzero"`
}

// Session is a conversation, whole: compaction hides nothing here.
type Session struct {
	SessionInfo
	Turns []Turn `json:"turns"`
	// Messages is the visible history, which has none of Keel's own messages to the model.
	Messages []events.Message `json:"messages"`
	// State is what tools and middleware see, and the model does not.
	State    json.RawMessage   `json:"state,omitempty"`
	Sections map[string]string `json:"sections,omitempty"`
	Plan     []events.PlanItem `json:"plan,omitempty"`
	// Summary is from the latest compaction.
	Summary   string     `json:"summary,omitempty"`
	Snapshots []Snapshot `json:"snapshots,omitempty"`
}

// Turn is what one run added to its session.
type Turn struct {
	Run     string        `json:"run"`
	Status  events.Status `json:"status"`
	Input   string        `json:"input"`
	Output  string        `json:"output"`
	Usage   events.Usage  `json:"usage"`
	Started time.Time     `json:"started"`
	Ended   time.Time     `json:"ended"`
}

// Snapshot is a named point in a session.
type Snapshot struct {
	Name      string    `json:"name"`
	Time      time.Time `json:"time"`
	TurnCount int       `json:"turn_count"`
}

// Sessions yields an agent's sessions, or for "" those of all agents, the last to change first.
func (c *Client) Sessions(ctx context.Context, agent string) iter.Seq2[SessionInfo, error] {
	return func(yield func(SessionInfo, error) bool) {
		for s, err := range c.store().Sessions(ctx, agent) {
			if !yield(infoOf(s.Ref, s.Head, s.Updated), err) {
				return
			}
		}
	}
}

func infoOf(ref events.Ref, head kv.Head, updated time.Time) SessionInfo {
	info := SessionInfo{Agent: ref.Agent, Name: ref.Session, TurnCount: head.Turns, Updated: updated}
	if head.Active {
		info.ActiveRun = head.Run
	}
	return info
}

// Session returns a session with all its turns, or [ErrUnknownSession].
func (c *Client) Session(ctx context.Context, agent, name string) (Session, error) {
	ref, head, err := c.head(ctx, agent, name)
	if err != nil {
		return Session{}, err
	}
	turns, turnErr := c.store().Turns(ctx, ref, head.Last)
	snapshots, snapshotErr := c.store().Snapshots(ctx, ref)
	s := Session{SessionInfo: infoOf(ref, head, time.Time{}), Turns: []Turn{}, Messages: visible(turns)}
	for _, t := range turns {
		s.Turns = append(s.Turns, Turn{Run: t.Run, Status: t.Status, Input: t.Input, Output: t.Output, Usage: t.Usage, Started: t.Started, Ended: t.Ended})
		s.Updated, s.State, s.Sections, s.Plan, s.Summary = t.Ended, t.Standing.State, t.Standing.Sections, t.Standing.Plan, t.Standing.Recap.Summary
	}
	for _, snapshot := range snapshots {
		s.Snapshots = append(s.Snapshots, Snapshot{Name: snapshot.Name, Time: snapshot.Time, TurnCount: snapshot.Turns})
	}
	return s, cmp.Or(turnErr, snapshotErr)
}

func visible(turns []kv.Turn) []events.Message {
	messages := []events.Message{}
	for _, turn := range turns {
		for _, m := range turn.Messages {
			if m.Opaque = nil; !m.Internal {
				messages = append(messages, m)
			}
		}
	}
	return messages
}

func sessionRef(agent, name string) (events.Ref, error) {
	ref := events.Ref{Agent: cmp.Or(agent, DefaultAgent), Session: name}
	if name == "" {
		return ref, errors.New("the session's name is empty")
	}
	return ref, cmp.Or(bus.CheckAgent(ref.Agent), naming.Check("session's name", name))
}

// head returns a session's head. A run's turn is written just after its end, so
// whoever has seen that end must wait for it here.
func (c *Client) head(ctx context.Context, agent, name string) (events.Ref, kv.Head, error) {
	ref, err := sessionRef(agent, name)
	for pause := time.Millisecond; err == nil; pause *= 2 {
		var head kv.Head
		if head, err = c.store().Head(ctx, ref); err != nil {
			break
		}
		if !head.Exists() {
			return ref, head, c.unknownUnlessQueued(ctx, ref)
		}
		if !head.Active || pause > time.Second || !c.hasEnded(ctx, head.Run) {
			return ref, head, nil
		}
		err = bus.Pause(ctx, pause)
	}
	return ref, kv.Head{}, err
}

func (c *Client) unknownUnlessQueued(ctx context.Context, ref events.Ref) error {
	for _, err := range c.bus.Inbox.OfSession(ctx, ref, 0) {
		return err
	}
	return unknownSession(ref)
}

func unknownSession(ref events.Ref) error {
	return fmt.Errorf("%w: the agent %s has none named %q", ErrUnknownSession, ref.Agent, text.Line(ref.Session, 80))
}

func (c *Client) hasEnded(ctx context.Context, run string) bool {
	last, err := c.bus.Runs.LastEvent(ctx, run)
	return err == nil && last.Event.Type() == events.TypeRunEnded
}

// Snapshot names a session as it stands after its last finished turn, in place
// of any snapshot of that name.
func (c *Client) Snapshot(ctx context.Context, agent, session, name string) error {
	const longest = 128
	if name == "" || len(name) > longest {
		return fmt.Errorf("a snapshot's name must have 1 to %d bytes", longest)
	}
	ref, head, err := c.head(ctx, agent, session)
	if err != nil {
		return err
	}
	return c.store().SaveSnapshot(ctx, ref, kv.Snapshot{Name: name, Time: time.Now().UTC(), Tip: head.Tip})
}

// Restore takes a session's history, state and plan back, or forward, to a
// snapshot. It undoes nothing that tools did, and the runs stay as they are.
func (c *Client) Restore(ctx context.Context, agent, session, name string) error {
	ref, head, err := c.head(ctx, agent, session)
	if err != nil {
		return err
	}
	snapshots, err := c.store().Snapshots(ctx, ref)
	var names []string
	for _, snapshot := range snapshots {
		names = append(names, snapshot.Name)
	}
	i := slices.Index(names, name)
	switch {
	case err != nil:
		return err
	case i < 0:
		return fmt.Errorf("%w: %q; %s", ErrUnknownSnapshot, text.Line(name, 80), text.Hint(name, names))
	case head.Active:
		return fmt.Errorf("%w; wait for %s, or cancel it", ErrBusy, head.Run)
	case head.Tip == snapshots[i].Tip:
		return nil
	}
	if err := c.store().SaveSnapshot(ctx, ref, kv.Snapshot{Name: BeforeRestore, Time: time.Now().UTC(), Tip: head.Tip}); err != nil {
		return err
	}
	head.Tip = snapshots[i].Tip
	if err := c.store().SaveHead(ctx, ref, &head); !errors.Is(err, bus.ErrConflict) {
		return err
	}
	return fmt.Errorf("%w; a prompt came just now", ErrBusy)
}

func (c *Client) store() *kv.Store { return kv.New(c.bus) }
