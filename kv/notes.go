package kv

import (
	"context"
	"errors"
	"slices"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

const notes bucket = "KEEL_NOTES"

// ErrUnknownNote means that an owner has no note with an id.
var ErrUnknownNote = errors.New("no such note")

// notesKey names the one value that has all an owner's notes, so that one guard keeps them within their limit.
func notesKey(owner events.Owner) key {
	return key{bucket: notes, name: naming.Digest(owner.Tenant, owner.User)}
}

// Notes returns an owner's notes, oldest first.
func (s *Store) Notes(ctx context.Context, owner events.Owner) ([]events.Note, error) {
	all, _, err := s.loadNotes(ctx, owner)
	return all, err
}

func (s *Store) loadNotes(ctx context.Context, owner events.Owner) ([]events.Note, uint64, error) {
	all, revision, err := load[[]events.Note](ctx, s, notesKey(owner))
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		err = nil
	}
	return all, revision, err
}

// AllNotes returns the notes of every owner.
func (s *Store) AllNotes(ctx context.Context) ([]events.Note, error) {
	var all []events.Note
	for msg, err := range s.bus.Streams.Scan(ctx, notes.stream(), ">", 0) {
		var owned []events.Note
		if err == nil {
			owned, err = decode[[]events.Note](ctx, s, msg)
		}
		if err != nil && !errors.Is(err, bus.ErrNotFound) && !errors.Is(err, bus.ErrNoStreams) {
			return nil, err
		}
		// An owner's notes come again if they are written meanwhile.
		if len(owned) > 0 {
			all = append(slices.DeleteFunc(all, func(n events.Note) bool { return n.Owner == owned[0].Owner }), owned...)
		}
	}
	return all, nil
}

// UpdateNotes stores what change makes of an owner's notes. It calls change again if another
// write came first, and stores nothing if change fails.
func (s *Store) UpdateNotes(ctx context.Context, owner events.Owner, change func([]events.Note) ([]events.Note, error)) error {
	for {
		before, revision, err := s.loadNotes(ctx, owner)
		if err != nil {
			return err
		}
		after, err := change(before)
		if err == nil && revision == 0 {
			err = s.ensureLateBucket(ctx, notes, "What agents remember of each user")
		}
		if err != nil {
			return err
		}
		if _, err := swap(ctx, s, notesKey(owner), after, revision); !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}

// RemoveNote removes one of an owner's notes, or returns [ErrUnknownNote].
func (s *Store) RemoveNote(ctx context.Context, owner events.Owner, id string) error {
	return s.UpdateNotes(ctx, owner, func(all []events.Note) ([]events.Note, error) {
		i := slices.IndexFunc(all, func(n events.Note) bool { return n.ID == id })
		if i < 0 {
			return nil, ErrUnknownNote
		}
		return slices.Delete(all, i, i+1), nil
	})
}

// EraseNotes removes all of an owner's notes.
func (s *Store) EraseNotes(ctx context.Context, owner events.Owner) error {
	return s.purgeKey(ctx, notesKey(owner))
}
