// Package notes has the built-in tools remember and forget, which an agent gets from
// memory: {notes: true}. Begin with [Tools].
package notes

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// Tools returns remember and forget. A call reaches only the notes of its run's owner.
func Tools(store *kv.Store) []tools.Tool {
	k := keeper{store}
	needsNotes := func(s *events.ToolSpec) { s.Needs = events.NeedsNotes }
	return []tools.Tool{
		tools.Func("remember", "Keeps a short note about this user, which you are shown in later conversations with them. "+
			"Use it for lasting facts and preferences, one to a note.", k.remember, tools.Idempotent(), needsNotes),
		tools.Func("forget", "Removes a note about this user that is wrong, out of date or no longer wanted.", k.forget, tools.Idempotent(), needsNotes),
	}
}

type keeper struct{ store *kv.Store }

type rememberArguments struct {
	Text string `json:"text" jsonschema:"The note, which must make sense by itself"`
}

func (k keeper) remember(ctx context.Context, call tools.Call, in rememberArguments) (string, error) {
	// The id comes from the call, so that a repeat after a kill finds its own note.
	note := events.Note{ID: "n_" + naming.Digest(call.IdempotencyKey())[:10], Owner: call.Owner, Text: strings.TrimSpace(in.Text), Run: call.Run, Time: time.Now().UTC()}
	if note.Text == "" || len(note.Text) > events.MaxNote {
		return "", fmt.Errorf("a note must have 1 to %d bytes, and this has %d", events.MaxNote, len(note.Text))
	}
	var id string
	err := k.store.UpdateNotes(ctx, call.Owner, func(all []events.Note) ([]events.Note, error) {
		if i := slices.IndexFunc(all, func(n events.Note) bool { return n.ID == note.ID || n.Text == note.Text }); i >= 0 {
			id = all[i].ID
			return all, nil
		}
		size := len(note.Text)
		for _, n := range all {
			size += len(n.Text)
		}
		if len(all) >= events.MaxNotes || size > events.MaxNotesSize {
			return nil, fmt.Errorf("a user has at most %d notes, of %d bytes in all; forget some first", events.MaxNotes, events.MaxNotesSize)
		}
		id = note.ID
		return append(all, note), nil
	})
	return "Remembered as " + id + ".", err
}

type forgetArguments struct {
	ID string `json:"id" jsonschema:"The note's id"`
}

func (k keeper) forget(ctx context.Context, call tools.Call, in forgetArguments) (string, error) {
	err := k.store.RemoveNote(ctx, call.Owner, in.ID)
	if errors.Is(err, kv.ErrUnknownNote) { // No error, since this may be a repeat after a kill.
		return "There is no note with that id, or no longer.", nil
	}
	return "Forgotten.", err
}
