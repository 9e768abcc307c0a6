package keel

import (
	"context"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// ErrUnknownNote means that a caller has no note with an id.
var ErrUnknownNote = kv.ErrUnknownNote

// Notes returns what agents have remembered, oldest first. It returns every owner's, unless the
// client is [Client.For] a user, or for a tenant and so all its users.
func (c *Client) Notes(ctx context.Context) ([]events.Note, error) {
	if c.caller.User != "" {
		return c.store().Notes(ctx, c.caller.Owner())
	}
	all, err := c.store().AllNotes(ctx)
	all = slices.DeleteFunc(all, func(n events.Note) bool { return !c.lists(n.Owner) })
	slices.SortStableFunc(all, func(a, b events.Note) int { return a.Time.Compare(b.Time) })
	return all, err
}

// RemoveNote removes one of the notes that [Client.Notes] returns, or returns [ErrUnknownNote].
// The logs of the runs that made it or were shown it keep its text.
func (c *Client) RemoveNote(ctx context.Context, id string) error {
	all, err := c.Notes(ctx)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(all, func(n events.Note) bool { return n.ID == id })
	if i < 0 {
		return ErrUnknownNote
	}
	return c.store().RemoveNote(ctx, all[i].Owner, id)
}
