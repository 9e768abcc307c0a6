package keel

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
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

// SessionInfo is a summary of a session.
type SessionInfo struct {
	Agent string `json:"agent"`
	Name  string `json:"session"`
	events.Owner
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
	// Cut says that Output is an answer that did not reach its end.
	Cut bool `json:"cut,omitempty"`
	// MessageCount is how many of the session's Messages are this turn's. It is 0 if the run failed before any answer.
	MessageCount int `json:"message_count"`
}

// Snapshot is a named point in a session.
type Snapshot struct {
	Name      string    `json:"name"`
	Time      time.Time `json:"time"`
	TurnCount int       `json:"turn_count"`
}

// Sessions yields an agent's sessions, most recently changed first. If agent is empty, it yields those of all agents.
// It yields every owner's, unless the client is [Client.For] a user, or for a tenant and so all its users.
func (c *Client) Sessions(ctx context.Context, agent string) iter.Seq2[SessionInfo, error] {
	return func(yield func(SessionInfo, error) bool) {
		for s, err := range c.store().CurrentSessions(ctx, agent) {
			if err == nil && !c.lists(s.Owner) {
				continue
			}
			if !yield(infoOf(s.Ref, s.Head, s.Updated), err) {
				return
			}
		}
	}
}

// lists reports whether an owner's sessions are among those of the client's caller.
func (c *Client) lists(owner events.Owner) bool {
	if c.caller.User != "" {
		return owner == c.caller.Owner()
	}
	return c.caller.Tenant == "" || owner.Tenant == c.caller.Tenant
}

func infoOf(ref events.Ref, head kv.Head, updated time.Time) SessionInfo {
	info := SessionInfo{Agent: ref.Agent, Name: ref.Session, Owner: ref.Owner, TurnCount: head.Turns, Updated: updated}
	if head.Active {
		info.ActiveRun = head.Run
	}
	return info
}

// Session returns a session with all its turns, or [ErrUnknownSession]. Here and in the
// other methods that name a session, an empty agent means [DefaultAgent], and the name is that of
// one of the operator's sessions unless the client is [Client.For] a caller.
func (c *Client) Session(ctx context.Context, agent, name string) (Session, error) {
	ref, head, err := c.head(ctx, agent, name)
	if err != nil {
		return Session{}, err
	}
	turns, turnErr := c.store().Turns(ctx, ref, head.Last)
	snapshots, snapshotErr := c.store().Snapshots(ctx, ref)
	s := Session{SessionInfo: infoOf(ref, head, time.Time{}), Turns: []Turn{}, Messages: visible(turns)}
	for _, t := range turns {
		cut := len(t.Messages) > 0 && t.Messages[len(t.Messages)-1].Cut
		s.Turns = append(s.Turns, Turn{
			Run: t.Run, Status: t.Status, Input: t.Input, Output: t.Output, Usage: t.Usage, Started: t.Started, Ended: t.Ended, Cut: cut,
			MessageCount: len(visible([]kv.Turn{t})),
		})
		s.Updated, s.State, s.Sections, s.Plan, s.Summary = t.Ended, t.Standing.State, t.Standing.Sections, t.Standing.Plan, t.Standing.Recap.Summary
	}
	for _, snapshot := range snapshots {
		s.Snapshots = append(s.Snapshots, Snapshot{Name: snapshot.Name, Time: snapshot.Time, TurnCount: snapshot.Turns})
	}
	return s, cmp.Or(turnErr, snapshotErr)
}

// SessionInfo returns the summary of a session, without its Updated, or [ErrUnknownSession]. Unlike [Client.Session], it reads no turn.
func (c *Client) SessionInfo(ctx context.Context, agent, name string) (SessionInfo, error) {
	ref, head, err := c.head(ctx, agent, name)
	return infoOf(ref, head, time.Time{}), err
}

func visible(turns []kv.Turn) []events.Message {
	messages := []events.Message{}
	for _, turn := range turns {
		for _, m := range turn.Messages {
			if !m.Internal {
				m.Opaque = nil
				messages = append(messages, m)
			}
		}
	}
	return messages
}

func (c *Client) sessionRef(agent, name string) (events.Ref, error) {
	ref := events.Ref{Agent: cmp.Or(agent, DefaultAgent), Session: name, Owner: c.caller.Owner()}
	if name == "" {
		return ref, errors.New("the session's name is empty")
	}
	return ref, cmp.Or(bus.CheckAgent(ref.Agent), c.caller.Check(), ref.CheckSession(name))
}

// head returns a session's head. A run's turn is written just after its end, so
// whoever has seen that end must wait for it here.
func (c *Client) head(ctx context.Context, agent, name string) (events.Ref, kv.Head, error) {
	ref, err := c.sessionRef(agent, name)
	if err != nil {
		return ref, kv.Head{}, err
	}
	for pause := time.Millisecond; ; pause *= 2 {
		head, err := c.store().CurrentHead(ctx, ref)
		if err != nil {
			return ref, kv.Head{}, err
		}
		if !head.Exists() && !head.Active {
			return ref, head, c.unknownUnlessQueued(ctx, ref)
		}
		if !head.Active || pause > time.Second || !c.hasEnded(ctx, head.Run) {
			return ref, head, nil
		}
		if err := bus.Pause(ctx, pause); err != nil {
			return ref, kv.Head{}, err
		}
	}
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

// Snapshot gives a name to a session's state after its last finished turn, replacing any snapshot
// of that name. The name must have 1 to 128 bytes. It returns [ErrUnknownSession] if there is no such session.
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

// Restore takes a session's history, state and plan back, or forward, to a snapshot. It first
// takes the snapshot [BeforeRestore]. It undoes nothing that tools did, and the runs stay as they are.
//
// It returns [ErrUnknownSession], [ErrUnknownSnapshot], or [ErrBusy] if a run is under way.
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
	err = c.store().SaveHead(ctx, ref, &head)
	if errors.Is(err, bus.ErrConflict) {
		return fmt.Errorf("%w; a prompt came just now", ErrBusy)
	}
	return err
}

const (
	exportFormat  = "keel.session"
	exportVersion = 1
)

// export is a session in a file. Only Turns is imported: the rest is for readers.
type export struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	// Definition is the agent as the latest turn pinned it.
	Definition *events.AgentSpec `json:"definition,omitempty"`
	Messages   []events.Message  `json:"messages"`
	State      json.RawMessage   `json:"state,omitempty"`
	Turns      json.RawMessage   `json:"turns"`
	Checksum   string            `json:"checksum"`
}

// ExportSession writes a session to w as versioned JSON, for [Client.ImportSession]. It has none of
// the config's secrets, and control characters are escaped. It returns [ErrUnknownSession] if there is no such session.
func (c *Client) ExportSession(ctx context.Context, w io.Writer, agent, name string) error {
	ref, head, err := c.head(ctx, agent, name)
	if err != nil {
		return err
	}
	turns, err := c.store().Turns(ctx, ref, head.Last)
	if err != nil {
		return err
	}
	file := export{Format: exportFormat, Version: exportVersion, Agent: ref.Agent, Session: name, Messages: visible(turns)}
	if len(turns) > 0 {
		last := turns[len(turns)-1]
		spec, err := c.store().Spec(ctx, last.Spec)
		file.State = last.Standing.State
		if err == nil {
			file.Definition = &spec
		} else if !errors.Is(err, bus.ErrNotFound) {
			return err
		}
	}
	file.Turns, err = text.JSON(append([]kv.Turn{}, turns...))
	if err != nil {
		return err
	}
	file.Checksum = file.checksum()
	var encoded strings.Builder
	enc := json.NewEncoder(&encoded)
	enc.SetEscapeHTML(false)
	enc.SetIndent("", "  ")
	if err := enc.Encode(file); err != nil {
		return err
	}
	_, err = io.WriteString(w, text.EscapeControls(encoded.String()))
	return err
}

// checksum is of the conversation's values, however a program has laid them out since.
func (e export) checksum() string {
	e.Checksum, e.Agent, e.Session, e.Definition = "", "", "", nil
	encoded, _ := json.Marshal(e) // It was JSON a moment ago.
	return fmt.Sprintf("sha256:%x", sha256.Sum256(text.CanonicalJSON(encoded)))
}

// ImportSession stores a session that [Client.ExportSession] wrote, whole or not at all. An empty
// agent or name is taken from the file.
//
// It returns [ErrSessionExists] if the session already has turns, and an error that says what is
// wrong if the file is damaged or was written by a newer version.
func (c *Client) ImportSession(ctx context.Context, r io.Reader, agent, name string) (SessionInfo, error) {
	data, err := io.ReadAll(r)
	if err != nil {
		return SessionInfo{}, err
	}
	file, turns, err := readExport(data)
	if err != nil {
		return SessionInfo{}, fmt.Errorf("nothing was imported: %w", err)
	}
	ref, err := c.sessionRef(cmp.Or(agent, file.Agent), cmp.Or(name, file.Session))
	if err != nil {
		return SessionInfo{}, err
	}
	if file.Definition != nil && len(turns) > 0 {
		last := &turns[len(turns)-1]
		last.Spec, err = loop.HashSpec(*file.Definition)
		if err == nil {
			err = c.store().SaveSpec(ctx, last.Spec, *file.Definition)
		}
	}
	if err == nil {
		err = c.store().CreateSession(ctx, ref, turns)
	}
	if errors.Is(err, bus.ErrConflict) {
		err = fmt.Errorf("%w: %q; import it under another name, or delete that one", ErrSessionExists, text.Line(ref.Session, 80))
	}
	return SessionInfo{Agent: ref.Agent, Name: ref.Session, Owner: ref.Owner, TurnCount: len(turns)}, err
}

func readExport(data []byte) (file export, turns []kv.Turn, err error) {
	decoded, err := text.Decode(data)
	if err != nil {
		return file, nil, fmt.Errorf("the file %w", err)
	}
	compact, err := text.JSON(json.RawMessage(decoded))
	if err == nil {
		err = json.Unmarshal(compact, &file)
	}
	switch {
	case file.Format == exportFormat && file.Version > exportVersion:
		return file, nil, fmt.Errorf("the file has version %d, which was %w", file.Version, bus.ErrNewerFormat)
	case err != nil:
		return file, nil, fmt.Errorf("the file is damaged, or is no session export: %w", cmp.Or(errors.Unwrap(err), err))
	case file.Format != exportFormat || file.Version < 1:
		return file, nil, errors.New("the file is no session export; kctl session export writes one")
	case file.Checksum != "" && file.Checksum != file.checksum():
		return file, nil, errors.New(`the file is damaged: it does not match its checksum; if you edited its turns, remove "checksum"`)
	}
	if err := json.Unmarshal(file.Turns, &turns); err != nil {
		return file, nil, fmt.Errorf("the file's turns are damaged: %w", err)
	}
	return file, turns, relink(turns)
}

// relink checks that a provider would take each turn, and numbers them. Each gets
// an id from what it holds, so an edited one is not taken for the one that it was.
func relink(turns []kv.Turn) error {
	after := ""
	for i := range turns {
		turn := &turns[i]
		if err := checkTurn(*turn); err != nil {
			return fmt.Errorf("turn %d of the file is damaged: %w", i+1, err)
		}
		turn.After, turn.Replaces, turn.Standing.Turns = after, "", i+1
		encoded, _ := json.Marshal(turn) // It was JSON a moment ago.
		turn.ID = naming.Digest(string(encoded))
		after = turn.ID
	}
	if len(turns) == 0 {
		return nil
	}
	var all []events.Message
	for _, turn := range turns {
		all = append(all, turn.Messages...)
	}
	if from := len(all) - turns[len(turns)-1].InView; from >= 0 && from < len(all) && all[from].Role == events.RoleTool {
		return errors.New("the last turn's in_view parts a call from its result")
	}
	return nil
}

func checkTurn(turn kv.Turn) error {
	if state := turn.Standing.State; turn.InView < 0 || len(state) > 0 && state[0] != '{' {
		return errors.New("its state is no object, or its in_view is below 0")
	} else if text.TooDeep(state) {
		return fmt.Errorf("its state nests more than %d deep, which is the limit", text.MaxDepth)
	}
	if turn.Carried < 0 || turn.Carried > len(turn.Messages) {
		return errors.New("its carried is not a number of its messages")
	}
	for i, m := range turn.Messages[turn.Carried:] {
		if (i == 0) != m.IsPrompt() {
			return errors.New("its first message, and no other, must be the user's prompt")
		}
	}
	return events.CheckMessages(turn.Messages)
}
