package bus

import (
	"context"
	"errors"
	"slices"
)

// erase removes all of an owner's messages before a sequence, or all if before is 0, from the
// archive and from their stream. If it is cut short, it can be repeated.
//
// The oldest go first, since what is left must never look like a run that has yet to go on.
// A sealer may copy the rest meanwhile, so the archive is cleared once more at the end.
func (a *Archive) erase(ctx context.Context, sel selection, before uint64) error {
	if err := a.deleteRecords(ctx, sel.owner, before); err != nil {
		return err
	}
	// A purge holds up the stream's writes while its consumers count their backlogs again.
	stored, err := a.streams.has(ctx, sel.stream, sel.filter)
	if stored && before != 1 { // Nothing comes before 1, and older servers take it for no bound at all.
		err = a.streams.Purge(ctx, sel.stream, sel.filter, before)
	}
	if err != nil && !errors.Is(err, ErrNoStreams) {
		return err
	}
	for {
		if err := a.unlist(ctx, sel.owner, before); !errors.Is(err, ErrConflict) {
			return err
		}
	}
}

// unlist deletes an owner's records before a sequence, and its entry if none is left. It writes
// the page in any case: a sealer that read the owner's messages before they were erased then
// fails to list its record, and looks again.
func (a *Archive) unlist(ctx context.Context, owner string, before uint64) error {
	p, err := a.pageOf(ctx, pages{}, owner)
	if err != nil {
		return err
	}
	if at := p.find(owner); at != 0 {
		if err := a.deleteRecords(ctx, owner, before); err != nil {
			return err
		}
		_, err := a.fetch(ctx, owner, at)
		if errors.Is(err, ErrNotFound) {
			p.set(owner, 0)
		} else if err != nil {
			return err
		}
	}
	_, err = a.streams.PublishGuarded(ctx, p.encode(), pageSubject(p.number), p.revision)
	if code := errorCode(err); code == errAccountFull || code == errServerFull {
		return a.deleteUnlisted(ctx, owner, before) // Erasing is the way out of a full store. Any entry is left, with no record.
	}
	if err != nil && !errors.Is(err, ErrConflict) && p.revision == 0 {
		if _, missing := a.streams.Last(ctx, DirectoryStream, checkpointSubject); errors.Is(missing, ErrNoStreams) {
			return nil // The store has format 1, and so no sealer.
		}
	}
	return err
}

// deleteUnlisted is [Archive.deleteRecords] for those that a sealer has stored and has yet to list.
// It would list them later, unless their page were written.
func (a *Archive) deleteUnlisted(ctx context.Context, owner string, before uint64) error {
	done, err := a.checkpoint(ctx)
	if err != nil {
		return err
	}
	for rec, err := range a.scan(ctx, ">", done.End, positionOf(done.End.volume()+1, 0)) {
		if err == nil && rec.Owner == owner && (before == 0 || rec.Last < before) {
			err = a.deleteRecord(ctx, rec.at)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// deleteRecords deletes those of an owner's records that end before a sequence, or all if that is 0, oldest first.
func (a *Archive) deleteRecords(ctx context.Context, owner string, before uint64) error {
	var newestFirst []Position
	for rec, err := range a.recordsOf(ctx, owner) {
		if err != nil {
			return err
		}
		if before == 0 || rec.Last < before {
			newestFirst = append(newestFirst, rec.at)
		}
	}
	for _, at := range slices.Backward(newestFirst) {
		if err := a.deleteRecord(ctx, at); err != nil {
			return err
		}
	}
	return nil
}

func (a *Archive) deleteRecord(ctx context.Context, at Position) error {
	err := a.streams.delete(ctx, volumeName(at.volume()), at.seq())
	if errors.Is(err, ErrNoStreams) {
		return nil
	}
	return err
}

// HasRemains reports whether [Runs.Erase] would find anything of a run's log, if only its entry in the directory.
func (r *Runs) HasRemains(ctx context.Context, run string) (bool, error) {
	sel := logOf(safeToken(run))
	stored, err := r.streams.has(ctx, sel.stream, sel.filter)
	if stored || err != nil {
		return stored, err
	}
	newest, err := r.archive.lookUp(ctx, sel.owner)
	return newest.at != 0, err
}
