package index

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"slices"
	"strings"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
	"github.com/keel-agents/keel/internal/text"
)

// batch is some messages of the log, by run. A run that starts and ends within one is written once.
type batch struct {
	byRun map[string][]bus.Msg
	bytes int
}

func (b *batch) add(msg bus.Msg) {
	if b.byRun == nil {
		b.byRun = map[string][]bus.Msg{}
	}
	run, _ := bus.Logged(msg)
	msg.Header = nil
	b.byRun[run], b.bytes = append(b.byRun[run], msg), b.bytes+len(msg.Subject)+len(msg.Data)
}

// termsUpdate is a run's new terms.
type termsUpdate struct {
	id    uint64
	terms string
	// replaces says that it had others.
	replaces bool
}

// write folds a batch into the tables. Doing so twice changes nothing.
func (f *follower) write(ctx context.Context, b batch, at checkpoint) error {
	logs := make([][]bus.Msg, 0, len(b.byRun))
	for _, msgs := range b.byRun {
		logs = append(logs, msgs)
	}
	// In order, new rows are appended and fill their pages.
	slices.SortFunc(logs, func(a, b []bus.Msg) int { return cmp.Compare(a[0].Seq, b[0].Seq) })
	return f.db.transact(ctx, at, func() error {
		var updates []termsUpdate
		for _, msgs := range logs {
			update, err := f.writeRun(ctx, msgs)
			if err != nil {
				return err
			}
			if update.id != 0 {
				updates = append(updates, update)
			}
		}
		return f.db.writeTerms(ctx, updates)
	})
}

// writeRun folds in one run's messages. It returns the run's terms if they have changed.
func (f *follower) writeRun(ctx context.Context, msgs []bus.Msg) (termsUpdate, error) {
	run, _ := bus.Logged(msgs[0])
	id, s, err := f.db.find(ctx, run)
	if err != nil {
		return termsUpdate{}, err
	}
	var before string
	if s != nil {
		before = s.Terms().String()
	}
	if startsAgain(id, msgs) {
		id, before = 0, ""
		s, err = f.reload(ctx, run)
	} else if id == 0 || s != nil {
		s, err = f.fold(ctx, s, msgs)
	}
	if err != nil || s == nil {
		return termsUpdate{}, err
	}
	waiting, err := s.Approvals(ctx, f.bus)
	if err != nil {
		return termsUpdate{}, err
	}
	if err := f.db.put(ctx, s, waiting, id == 0); err != nil {
		return termsUpdate{}, err
	}
	terms := s.Terms().String()
	if terms == before {
		return termsUpdate{}, nil
	}
	return termsUpdate{id: s.Seq, terms: terms, replaces: id != 0}, nil
}

// startsAgain reports whether some messages give a run a second start. id is that of its first, or 0.
func startsAgain(id uint64, msgs []bus.Msg) bool {
	for _, msg := range msgs {
		if _, kind := bus.Logged(msg); kind != events.TypeRunStarted {
			continue
		}
		if id != 0 && id != msg.Seq {
			return true
		}
		id = msg.Seq
	}
	return false
}

// reload asks the store which of a run's two starts counts: the first may have been erased, or
// the second be a repeat that came after the first was sealed.
func (f *follower) reload(ctx context.Context, run string) (*listing.Summary, error) {
	if err := f.db.forget(ctx, run, latest); err != nil {
		return nil, err
	}
	s, err := listing.Load(ctx, f.bus, run)
	if errors.Is(err, bus.ErrUnknownRun) {
		return nil, nil
	}
	return s, err
}

// fold applies a run's messages to its summary, which is nil until it has a start.
func (f *follower) fold(ctx context.Context, s *listing.Summary, msgs []bus.Msg) (*listing.Summary, error) {
	last, err := f.decode(ctx, msgs[len(msgs)-1])
	if err != nil {
		return nil, err
	}
	_, ends := last.Event.Data.(events.RunEnded)
	for i, msg := range msgs {
		rec := last
		if _, kind := bus.Logged(msg); i < len(msgs)-1 {
			if ends && !listing.Outlasts(kind) {
				continue
			}
			rec, err = f.decode(ctx, msg)
		}
		switch {
		case err != nil:
			return nil, err
		case rec.Seq == 0:
		case s != nil:
			s.Apply(rec)
		case rec.Event.Type() == events.TypeRunStarted:
			s = listing.Started(rec, true)
		}
	}
	return s, nil
}

// decode returns the zero Record for a message that is corrupt or foreign, or whose data has been erased.
func (f *follower) decode(ctx context.Context, msg bus.Msg) (bus.Record, error) {
	rec, err := f.bus.Runs.Decode(ctx, msg)
	if errors.Is(err, bus.ErrUnreadable) {
		return bus.Record{}, nil
	}
	return rec, err
}

// find returns a run's id, or 0 if it has no row, and its summary if it has not ended.
func (db *database) find(ctx context.Context, run string) (id uint64, s *listing.Summary, err error) {
	var stored []byte
	err = db.get(ctx, "SELECT id, summary FROM runs LEFT JOIN unended USING (id) WHERE run = ?", []any{run}, &id, &stored)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, nil, nil
	}
	if err == nil && stored != nil {
		err = decode(stored, &s)
	}
	return id, s, err
}

// spanBits sets how many sequences of the log make a span.
const spanBits = 13

var putRun = "INSERT OR REPLACE INTO runs (" + runColumns + ", cost, took) VALUES (" + strings.Repeat("?, ", len(new(row).fields())) + "?, ?)"

// put writes all of a run but its terms.
func (db *database) put(ctx context.Context, s *listing.Summary, waiting []listing.Approval, isNew bool) error {
	r := rowOf(s.Run)
	err := db.exec(ctx, putRun, append(r.fields(), listing.SortCost.Position(s.Run).Rank, listing.SortTime.Position(s.Run).Rank)...)
	if err != nil {
		return err
	}
	if isNew {
		err = db.noteStart(ctx, r)
	} else {
		err = db.deleteFrom(ctx, s.Seq, "unended", "approvals")
	}
	if err != nil || !s.Ended.IsZero() {
		return err
	}
	return db.putUnended(ctx, s, waiting)
}

func (db *database) noteStart(ctx context.Context, r *row) error {
	const widenSpan = `INSERT INTO spans VALUES (?1, ?2, ?2)
		ON CONFLICT DO UPDATE SET earliest = min(earliest, ?2), latest = max(latest, ?2)`
	if err := db.exec(ctx, widenSpan, r.Seq>>spanBits, r.time); err != nil {
		return err
	}
	return db.exec(ctx, "INSERT OR IGNORE INTO agents VALUES (?)", r.Agent)
}

func (db *database) putUnended(ctx context.Context, s *listing.Summary, waiting []listing.Approval) error {
	s.Run = s.Brief()
	summary, err := text.JSON(s)
	if err != nil {
		return err
	}
	if err := db.exec(ctx, "INSERT INTO unended VALUES (?, ?)", s.Seq, []byte(summary)); err != nil {
		return err
	}
	for _, a := range waiting {
		approval, err := text.JSON(a)
		if err != nil {
			return err
		}
		err = db.exec(ctx, "INSERT INTO approvals VALUES (?, ?, ?, ?, ?)", string(a.List()), a.Cursor, s.Seq, " "+s.Facets().String()+" ", []byte(approval))
		if err != nil {
			return err
		}
	}
	return nil
}

// writeTerms comes after a transaction's other writes, and goes in order of id. FTS5 would
// otherwise write a segment for each run, and spend its time merging them.
func (db *database) writeTerms(ctx context.Context, updates []termsUpdate) error {
	slices.SortFunc(updates, func(a, b termsUpdate) int { return cmp.Compare(a.id, b.id) })
	for _, u := range updates {
		if !u.replaces {
			continue
		}
		if err := db.deleteTerms(ctx, u.id); err != nil {
			return err
		}
	}
	for _, u := range updates {
		if err := db.exec(ctx, "INSERT INTO terms (rowid, list) VALUES (?, ?)", u.id, u.terms); err != nil {
			return err
		}
	}
	return nil
}

func (db *database) deleteTerms(ctx context.Context, id uint64) error {
	return db.exec(ctx, "DELETE FROM terms WHERE rowid = ?", id)
}

func (db *database) deleteFrom(ctx context.Context, id uint64, tables ...string) error {
	for _, table := range tables {
		if err := db.exec(ctx, "DELETE FROM "+table+" WHERE id = ?", id); err != nil {
			return err
		}
	}
	return nil
}

// forget removes a run, if it started before a sequence.
func (db *database) forget(ctx context.Context, run string, before uint64) error {
	var id uint64
	err := db.get(ctx, "SELECT id FROM runs WHERE run = ?", []any{run}, &id)
	if errors.Is(err, sql.ErrNoRows) || err == nil && id >= before {
		return nil
	}
	if err != nil {
		return err
	}
	if err := db.deleteFrom(ctx, id, "runs", "unended", "approvals"); err != nil {
		return err
	}
	return db.deleteTerms(ctx, id)
}

// scrub leaves no byte of a forgotten run in the files. A deleted row is overwritten at once, but FTS5
// keeps its terms until their segment is merged, and the write-ahead log has old copies of pages.
func (db *database) scrub(ctx context.Context) error {
	if err := db.exec(ctx, "INSERT INTO terms (terms) VALUES ('optimize')"); err != nil {
		return err
	}
	return db.exec(ctx, "PRAGMA wal_checkpoint(TRUNCATE)")
}
