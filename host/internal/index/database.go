package index

import (
	"context"
	"database/sql"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"net/url"
	"slices"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
	"github.com/keel-agents/keel/internal/text"
)

//go:embed schema.sql
var schema string

const settings = `
	PRAGMA locking_mode = EXCLUSIVE; -- It then maps no shared file, whose truncation would kill the process.
	PRAGMA journal_mode = WAL;
	PRAGMA synchronous = NORMAL; -- A power cut loses the latest commits, and corrupts nothing.
	PRAGMA wal_autocheckpoint = 4000;
	PRAGMA journal_size_limit = 16777216;
	PRAGMA cache_size = -8000;
	PRAGMA secure_delete = ON; -- A deleted row is overwritten.
	PRAGMA temp_store = MEMORY; -- No text goes to a file elsewhere.
`

// database is the one connection to an index's file. Its statements ignore the end of their
// context: each is short, and watching for that costs a goroutine.
type database struct {
	pool *sql.DB
	conn *sql.Conn
	// prepared holds the statements that write, by their text.
	prepared   map[string]*sql.Stmt
	fewMatches int
}

func openDatabase(ctx context.Context, f *file) (*database, error) {
	pool, err := sql.Open("sqlite", "file:"+url.PathEscape(f.path)) // Or a ? in the path would begin its options.
	if err != nil {
		return nil, err
	}
	conn, err := pool.Conn(ctx)
	if err != nil {
		return nil, errors.Join(err, pool.Close())
	}
	db := &database{pool: pool, conn: conn, prepared: map[string]*sql.Stmt{}}
	if err := db.setUp(context.WithoutCancel(ctx)); err != nil {
		db.close()
		return nil, err
	}
	return db, nil
}

// setUp creates the tables in an empty file, and returns [errStale] for one with another schema.
func (db *database) setUp(ctx context.Context) error {
	if _, err := db.conn.ExecContext(ctx, settings); err != nil {
		return err
	}
	var found int32
	if err := db.conn.QueryRowContext(ctx, "PRAGMA user_version").Scan(&found); err != nil {
		return err
	}
	switch version := int32(crc32.ChecksumIEEE([]byte(schema))>>1 | 1); found {
	case version:
		return nil
	case 0:
		_, err := db.conn.ExecContext(ctx, fmt.Sprintf("BEGIN; %s PRAGMA user_version = %d; COMMIT", schema, version))
		return err
	default:
		return fmt.Errorf("%w: another version of Keel wrote it", errStale)
	}
}

func (db *database) close() {
	for _, stmt := range db.prepared {
		_ = stmt.Close()
	}
	_ = db.conn.Close()
	_ = db.pool.Close() // What it fails to write is read from the store again.
}

func (db *database) statement(ctx context.Context, query string) (*sql.Stmt, error) {
	if stmt := db.prepared[query]; stmt != nil {
		return stmt, nil
	}
	stmt, err := db.conn.PrepareContext(ctx, query)
	if err == nil {
		db.prepared[query] = stmt
	}
	return stmt, err
}

func (db *database) exec(ctx context.Context, query string, args ...any) error {
	ctx = context.WithoutCancel(ctx)
	stmt, err := db.statement(ctx, query)
	if err == nil {
		_, err = stmt.ExecContext(ctx, args...)
	}
	return err
}

// get reads one row, or returns [sql.ErrNoRows].
func (db *database) get(ctx context.Context, query string, args []any, into ...any) error {
	ctx = context.WithoutCancel(ctx)
	stmt, err := db.statement(ctx, query)
	if err != nil {
		return err
	}
	return stmt.QueryRowContext(ctx, args...).Scan(into...)
}

func fromSQLite(err error) bool {
	_, ok := errors.AsType[*sqlite.Error](err)
	return ok
}

// isCorrupt reports whether a query failed because of the file, and not of what was asked.
func isCorrupt(err error) bool {
	failed, ok := errors.AsType[*sqlite.Error](err)
	const primaryCode = 0xff
	damage := []int{sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR}
	return errors.Is(err, errStale) || ok && slices.Contains(damage, failed.Code()&primaryCode)
}

// decode reads JSON that the index stored.
func decode[T any](stored []byte, into *T) error {
	if err := json.Unmarshal(stored, into); err != nil {
		return fmt.Errorf("%w: a row is corrupt: %w", errStale, err)
	}
	return nil
}

// row is a run as the table has it.
type row struct {
	listing.Run
	time, ended int64
	rare        []byte
}

// rareFields is the column "rare".
type rareFields struct {
	Caller  events.Caller     `json:"c,omitzero"`
	Labels  map[string]string `json:"l,omitempty"`
	Origin  *listing.Origin   `json:"o,omitempty"`
	Error   *events.Error     `json:"e,omitempty"`
	Joined  string            `json:"j,omitempty"`
	Trigger string            `json:"t,omitempty"`
}

// runColumns is in the order of [row.fields].
const runColumns = `id, time, ended, input_tokens, output_tokens, cached, cache_write, dollars, estimated, estimated_input,
	parent, run, agent, session, status, steps, unknown_calls, shortened, rare, input`

// fields serves both to write a row and to read one.
func (r *row) fields() []any {
	u := &r.Usage
	return []any{
		&r.Seq, &r.time, &r.ended, &u.Input, &u.Output, &u.Cached, &u.CacheWrite, &u.Dollars, &u.Estimated, &u.EstimatedInput,
		&r.ParentRun, &r.ID, &r.Agent, &r.Session, &r.Status, &r.Steps, &r.UnknownCalls, &r.Shortened, &r.rare, &r.Input,
	}
}

func rowOf(run listing.Run) *row {
	r := &row{Run: run.Brief(), time: nanoseconds(run.Time)}
	if !run.Ended.IsZero() {
		r.ended = nanoseconds(run.Ended)
	}
	r.rare, _ = text.JSON(rareFields{r.Caller, r.Labels, r.Origin, r.Error, r.Joined, r.Trigger}) // Strings and numbers always encode.
	return r
}

func (r *row) run() (listing.Run, error) {
	var rare rareFields
	err := decode(r.rare, &rare)
	run := r.Run
	run.Time, run.Caller, run.Labels, run.Origin, run.Error = time.Unix(0, r.time).UTC(), rare.Caller, rare.Labels, rare.Origin, rare.Error
	run.Joined, run.Trigger = rare.Joined, rare.Trigger
	if r.ended != 0 {
		run.Ended = time.Unix(0, r.ended).UTC()
	}
	return run, err
}

// nanoseconds is t.UnixNano, but the nearest that fits for a time that would overflow it.
func nanoseconds(t time.Time) int64 { return int64(t.Sub(time.Unix(0, 0))) }

// latest stands for no upper bound.
const latest = math.MaxInt64
