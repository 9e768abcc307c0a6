package kv

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Usage is totalled from the log, behind the runs, which write nothing for it. A fold adds the
// events after a checkpoint to that checkpoint's own rows, and stores both as one guarded value. So each
// event counts once, whoever folds and whenever they are killed. A reader adds the rest of the log itself.
//
// Once the checkpoint has many rows, they spill into pages, each of which has a share of one day's callers.

const usage bucket = "KEEL_USAGE"

const (
	// usageShards is how many pages a day has at most.
	usageShards = 64
	// spillBytes is about the most that the checkpoint's rows take, and rowBytes what one takes beside its names.
	spillBytes = 64 << 10
	rowBytes   = 110
)

// usageCheckpoint is how far the log has been folded, and the rows that are in no page yet.
type usageCheckpoint struct {
	Cursor UsageCursor `json:"cursor"`
	Rows   []UsageRow  `json:"rows"`
	// Spills counts the spills that have finished.
	Spills uint64 `json:"spills"`
	// Spilling says that Rows is being added to the pages, and must not change until that is done.
	Spilling bool `json:"spilling,omitempty"`

	revision uint64
}

// usagePage is rows that have spilled.
type usagePage struct {
	Rows []UsageRow `json:"rows"`
	// Spill is the number of the last spill that it has, which makes a spill safe to repeat.
	Spill uint64 `json:"spill"`
	// Cursor is that spill's, from which a checkpoint that is lost is made again.
	Cursor UsageCursor `json:"cursor"`
}

const (
	checkpointName = "checkpoint"
	pagePrefix     = "page."
)

func pageOf(k UsageKey) string {
	return fmt.Sprint(pagePrefix, k.Day, ".", crc32.ChecksumIEEE([]byte(k.Tenant+"/"+k.User))%usageShards)
}

// usageSums adds rows up by key.
type usageSums struct {
	rows  map[UsageKey]UsageRow
	bytes int
}

func sumUsage(rows ...UsageRow) *usageSums {
	sums := &usageSums{rows: map[UsageKey]UsageRow{}}
	for _, row := range rows {
		sums.add(row)
	}
	return sums
}

func (u *usageSums) add(row UsageRow) {
	k := row.Key
	sum, known := u.rows[k]
	if !known {
		u.bytes += rowBytes + len(k.Tenant) + len(k.User) + len(k.Agent) + len(k.Model) + len(k.Spec)
	}
	u.rows[k] = row.Plus(sum)
}

func (u *usageSums) full() bool       { return u.bytes >= spillBytes }
func (u *usageSums) list() []UsageRow { return slices.Collect(maps.Values(u.rows)) }

// Usage returns all usage from a day on, written as in [UsageKey], or of all time for "". It
// includes every event that was logged before the call, and writes nothing. The cursor is for [Store.UsageAfter].
func (s *Store) Usage(ctx context.Context, since string) ([]UsageRow, UsageCursor, error) {
	pages := usagePages{since: since, byName: map[string]usagePage{}}
	for {
		checkpoint, err := s.usageCheckpoint(ctx)
		if err != nil {
			return nil, UsageCursor{}, err
		}
		tail, at := sumUsage(), checkpoint.Cursor
		err = s.UsageAfter(ctx, &at, tail.add)
		if errors.Is(err, ErrUsageErased) {
			// Whoever erases folds first. If the checkpoint has not moved, those events are lost to it too.
			var now usageCheckpoint
			now, err = s.usageCheckpoint(ctx)
			if err == nil && now.revision != checkpoint.revision {
				continue
			}
		}
		if err == nil {
			err = s.readPages(ctx, &pages)
		}
		if err != nil {
			return nil, UsageCursor{}, err
		}
		if rows, consistent := pages.with(checkpoint); consistent {
			rows = append(rows, tail.list()...)
			return slices.DeleteFunc(rows, func(row UsageRow) bool { return row.Key.Day < since }), at, nil
		}
	}
}

// usagePages is the pages from a day on, as of a sequence of their bucket.
type usagePages struct {
	since  string
	seq    uint64
	byName map[string]usagePage
}

// readPages reads the pages that have been written since it last did.
func (s *Store) readPages(ctx context.Context, pages *usagePages) error {
	for msg, err := range s.bus.Streams.Scan(ctx, usage.stream(), usage.subject(pagePrefix+">"), pages.seq) {
		if errors.Is(err, bus.ErrNoStreams) {
			return nil
		}
		if err != nil {
			return err
		}
		pages.seq = msg.Seq
		name := strings.TrimPrefix(msg.Subject, usage.subject(""))
		if name < pagePrefix+pages.since {
			continue
		}
		pages.byName[name], err = decode[usagePage](ctx, s, msg)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
	}
	return nil
}

// with returns the rows of the pages and of a checkpoint that was read before them, unless
// they have a spill of rows that it does not know.
func (p usagePages) with(checkpoint usageCheckpoint) (rows []UsageRow, consistent bool) {
	for _, page := range p.byName {
		if page.Spill > checkpoint.Spills+1 || page.Spill > checkpoint.Spills && !checkpoint.Spilling {
			return nil, false
		}
		rows = append(rows, page.Rows...)
	}
	for _, row := range checkpoint.Rows {
		if p.byName[pageOf(row.Key)].Spill <= checkpoint.Spills {
			rows = append(rows, row)
		}
	}
	return rows, true
}

// usageCheckpoint returns the checkpoint. In place of one that is missing or corrupt, it returns that of the last spill.
func (s *Store) usageCheckpoint(ctx context.Context) (usageCheckpoint, error) {
	checkpoint, revision, err := load[usageCheckpoint](ctx, s, key{bucket: usage, name: checkpointName})
	checkpoint.revision = revision
	if !errors.Is(err, bus.ErrNotFound) && !errors.Is(err, bus.ErrNoStreams) {
		return checkpoint, err
	}
	pages := usagePages{byName: map[string]usagePage{}}
	err = s.readPages(ctx, &pages)
	for _, page := range pages.byName {
		if page.Spill > checkpoint.Spills || page.Spill == checkpoint.Spills && page.Cursor.Calling != nil {
			checkpoint.Spills, checkpoint.Cursor = page.Spill, page.Cursor
		}
	}
	return checkpoint, err
}

// FoldUsage adds all that has been logged to the stored totals. Call it before erasing a run,
// whose usage is otherwise lost. Any number of processes may fold at once.
func (s *Store) FoldUsage(ctx context.Context) error {
	for {
		done, err := s.foldUsage(ctx)
		if done && err == nil || err != nil && !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}

// foldUsage makes one move: it finishes a spill, or folds as much as the checkpoint has room for.
func (s *Store) foldUsage(ctx context.Context) (done bool, _ error) {
	checkpoint, err := s.usageCheckpoint(ctx)
	if err != nil {
		return false, err
	}
	if checkpoint.Spilling {
		return false, s.spillUsage(ctx, checkpoint)
	}
	sums, from := sumUsage(checkpoint.Rows...), checkpoint.Cursor
	if _, err := s.readUsage(ctx, &checkpoint.Cursor, sums.add, sums.full); err != nil {
		return false, err
	}
	if checkpoint.Cursor.Seq == from.Seq && checkpoint.Cursor.Time.Equal(from.Time) {
		return true, nil
	}
	checkpoint.Rows, checkpoint.Spilling = sums.list(), sums.full()
	return !checkpoint.Spilling, swapUsage(ctx, s, checkpointName, checkpoint, checkpoint.revision)
}

func (s *Store) spillUsage(ctx context.Context, checkpoint usageCheckpoint) error {
	byPage := map[string][]UsageRow{}
	for _, row := range checkpoint.Rows {
		name := pageOf(row.Key)
		byPage[name] = append(byPage[name], row)
	}
	spill, at := checkpoint.Spills+1, checkpoint.Cursor
	for name, rows := range byPage {
		page, revision, err := load[usagePage](ctx, s, key{bucket: usage, name: name})
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
		if page.Spill >= spill {
			continue
		}
		page = usagePage{Rows: sumUsage(append(page.Rows, rows...)...).list(), Spill: spill, Cursor: at}
		if err := swapUsage(ctx, s, name, page, revision); err != nil {
			return err
		}
		at.Calling = nil // It may be long, and one page is enough to have it.
	}
	return swapUsage(ctx, s, checkpointName, usageCheckpoint{Cursor: checkpoint.Cursor, Spills: spill}, checkpoint.revision)
}

// ForgetUsage moves a user's totals into their tenant's, where they have no name. If the owner has
// no user, all the tenant's totals lose both names. Call it once their runs are erased. It is safe to repeat.
func (s *Store) ForgetUsage(ctx context.Context, of events.Owner) error {
	if of == (events.Owner{}) {
		return errors.New("forget usage: no user or tenant is named")
	}
	forget := func(rows []UsageRow) (_ []UsageRow, changed bool) {
		sums := sumUsage()
		for _, row := range rows {
			switch {
			case row.Key.Tenant != of.Tenant:
			case of.User == "":
				row.Key.Tenant, row.Key.User, changed = "", "", true
			case row.Key.User == of.User:
				row.Key.User, changed = "", true
			}
			sums.add(row)
		}
		return sums.list(), changed
	}
	err := bus.ErrConflict
	for errors.Is(err, bus.ErrConflict) {
		err = s.rewriteUsage(ctx, forget)
	}
	if err != nil {
		return err
	}
	replaced, err := s.replacedUsageBlobs(ctx)
	if err == nil {
		err = s.bus.Blobs.Remove(ctx, replaced)
	}
	if err != nil {
		return err
	}
	counts := usage.subject(runCountPrefix(of, of.User == "") + ".>")
	for count, err := range s.bus.Streams.Walk(ctx, usage.stream(), counts, 0) {
		if err == nil {
			err = s.bus.Streams.PurgeKey(ctx, usage.stream(), count)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// rewriteUsage edits the checkpoint's rows and then the pages', so that no spill moves a row past it.
func (s *Store) rewriteUsage(ctx context.Context, edit func([]UsageRow) ([]UsageRow, bool)) error {
	if err := s.FoldUsage(ctx); err != nil {
		return err
	}
	checkpoint, err := s.usageCheckpoint(ctx)
	if err != nil {
		return err
	}
	if checkpoint.Spilling {
		return bus.ErrConflict
	}
	if rows, changed := edit(checkpoint.Rows); changed {
		checkpoint.Rows = rows
		if err := swapUsage(ctx, s, checkpointName, checkpoint, checkpoint.revision); err != nil {
			return err
		}
	}
	for msg, err := range s.bus.Streams.Scan(ctx, usage.stream(), usage.subject(pagePrefix+">"), 0) {
		var page usagePage
		if err == nil {
			page, err = decode[usagePage](ctx, s, msg)
		}
		if rows, changed := edit(page.Rows); changed {
			page.Rows = rows
			err = swapUsage(ctx, s, strings.TrimPrefix(msg.Subject, usage.subject("")), page, msg.Seq)
		}
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
	}
	return nil
}
