package index

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/listing"
)

// query answers a request with a page that fits in a message of maxPayload bytes. If that would
// take long, it returns a [scan] instead.
func (db *database) query(ctx context.Context, r listing.Request, maxPayload int) answer {
	ctx = context.WithoutCancel(ctx)
	conditions, err := db.conditions(ctx, r.Filter)
	if err != nil {
		return answer{err: err}
	}
	room := room{items: min(max(r.Limit, 1), listing.MaxPage), bytes: min(maxPayload, 4<<20) / 2}
	if r.Kind == listing.KindApprovals || strings.HasPrefix(string(r.Kind), string(listing.KindAnswers)) {
		return answerOf(db.approvals(ctx, r.Kind, conditions, r.AfterApproval, room))
	}
	s, err := db.newSearch(ctx, r.Query, conditions)
	switch {
	case err != nil:
		return answer{err: err}
	case r.Kind == listing.KindRuns:
		return s.runs(ctx, room)
	case r.Kind == listing.KindTotal:
		return s.total(ctx)
	default:
		return answer{err: fmt.Errorf("%w: an index has no list of that kind", bus.ErrBadControl)}
	}
}

func (db *database) conditions(ctx context.Context, f listing.Filter) (listing.Conditions, error) {
	if f.Agents == nil {
		return f.Conditions(nil), nil
	}
	var stored []byte
	if err := db.get(ctx, "SELECT json_group_array(name) FROM agents", nil, &stored); err != nil {
		return nil, err
	}
	var agents []string
	err := decode(stored, &agents)
	return f.Conditions(agents), err
}

// room is what a page can still take.
type room struct{ items, bytes int }

// take makes room for an item, and reports whether the page is then full.
func (r *room) take(bytes int) (full bool) {
	r.items, r.bytes = r.items-1, r.bytes-bytes
	return r.items <= 0 || r.bytes <= 0
}

// each calls next for each row of a query, until it reports that the page is full.
func (db *database) each(ctx context.Context, query string, args []any, next func(*sql.Rows) (full bool, err error)) (full bool, _ error) {
	rows, err := db.conn.QueryContext(ctx, query, args...)
	if err != nil {
		return false, err
	}
	defer rows.Close()
	for rows.Next() {
		full, err := next(rows)
		if full || err != nil {
			return full, err
		}
	}
	return false, rows.Err()
}

func (db *database) approvals(ctx context.Context, list listing.Kind, conditions listing.Conditions, after string, room room) (page listing.Page, err error) {
	where, args := []string{"list = ?", "cursor > ?"}, []any{string(list), after}
	if list == listing.KindAnswers {
		where[0], args[0] = "list != ?", string(listing.KindApprovals)
	}
	for _, oneOf := range conditions {
		where = append(where, "(0"+strings.Repeat(" OR instr(facets, ?)", len(oneOf))+")")
		for _, term := range oneOf {
			args = append(args, " "+term+" ")
		}
	}
	query := "SELECT approval FROM approvals WHERE " + strings.Join(where, " AND ") + " ORDER BY cursor"
	page.More, err = db.each(ctx, query, args, func(rows *sql.Rows) (bool, error) {
		var stored []byte
		var a listing.Approval
		if err := rows.Scan(&stored); err != nil {
			return false, fmt.Errorf("%w: %w", errStale, err)
		}
		err := decode(stored, &a)
		page.Approvals = append(page.Approvals, a)
		return room.take(len(stored)), err
	})
	return page, err
}

// search is a query for runs. Its SQL is made only of the constants here: every value is a parameter.
type search struct {
	db *database
	listing.Query
	// match is the conditions as an FTS5 expression, or "" for none.
	match string
	// The ids from low to high include every run that is within the filter's times.
	low, high    int64
	since, until int64
}

func (db *database) newSearch(ctx context.Context, q listing.Query, conditions listing.Conditions) (*search, error) {
	var all []string
	for _, oneOf := range conditions {
		all = append(all, `("`+strings.Join(oneOf, `" OR "`)+`")`)
	}
	s := &search{db: db, Query: q, match: strings.Join(all, " AND "), since: nanoseconds(q.Filter.Since), until: latest}
	if !q.Filter.Until.IsZero() {
		s.until = nanoseconds(q.Filter.Until)
	}
	var first, last int64
	const spans = "SELECT coalesce(min(span), 0), coalesce(max(span), -1) FROM spans WHERE latest >= ? AND earliest <= ?"
	err := db.get(ctx, spans, []any{s.since, s.until}, &first, &last)
	s.low, s.high = first<<spanBits, min((last+1)<<spanBits-1, int64(q.Top))
	return s, err
}

// The numbers of the parameters that [search.args] gives.
const (
	inTime  = "time BETWEEN ?4 AND ?5"
	byTerms = "FROM terms CROSS JOIN runs ON id = terms.rowid WHERE terms MATCH ?1 AND terms.rowid BETWEEN ?2 AND ?3 AND " + inTime
	byID    = "FROM runs NOT INDEXED WHERE id BETWEEN ?2 AND ?3 AND " + inTime
)

func (s *search) args(more ...any) []any {
	return append([]any{s.match, s.low, s.high, s.since, s.until}, more...)
}

// inOrderOfID returns the clauses that find every match, and the column by which they come in order.
func (s *search) inOrderOfID() (clauses, id string) {
	if s.match == "" {
		return byID, "id"
	}
	return byTerms, "terms.rowid"
}

// hasTerms returns the condition that the run with an id matches. It costs a search of its own.
func (s *search) hasTerms(id string) string {
	if s.match == "" {
		return "1"
	}
	return "EXISTS (SELECT 1 FROM terms AS own WHERE own.terms MATCH ?1 AND own.rowid = " + id + ")"
}

// rowOverhead is about what a run takes as JSON, beside its text.
const rowOverhead = 400

func (s *search) runs(ctx context.Context, room room) answer {
	clauses, id := s.inOrderOfID()
	rank := map[listing.Sort]string{listing.SortCost: "cost", listing.SortTime: "took"}[s.Sort]
	if rank == "" {
		if s.After.Rank == 0 {
			s.high = min(s.high, int64(s.After.Seq)-1)
		}
		return answerOf(s.page(ctx, clauses+" ORDER BY "+id+" DESC", room))
	}
	order := " AND (" + rank + ", id) < (?6, ?7) ORDER BY " + rank + " DESC, id DESC"
	many, err := s.hasMany(ctx)
	if err != nil {
		return answer{err: err}
	}
	if !many {
		return answerOf(s.page(ctx, clauses+order, room))
	}
	page, err := s.walk(ctx, rank, order, room)
	if err != nil || len(page.Runs) >= min(room.items, s.db.fewMatches/walkShare/walkYield+1) {
		return answerOf(page, err)
	}
	return answer{rest: s.sortInSlices(rank, order, room)}
}

const (
	// fewMatches is the most matches that it is quicker to sort than to look for in a sorted index.
	fewMatches = 20_000
	// A walk tests at most fewMatches/walkShare runs, and is given up if under 1 in walkYield match.
	walkShare = 20
	walkYield = 50
)

// walk looks for matches among the next runs of a sorted index. It is bounded, since the matches
// may all be at the far end, as are those of an agent that is always cheap.
func (s *search) walk(ctx context.Context, rank, order string, room room) (listing.Page, error) {
	inRange := "FROM runs INDEXED BY by_" + rank + " WHERE +id BETWEEN ?2 AND ?3"
	floor := listing.Position{Rank: math.MinInt64}
	query := "SELECT " + rank + ", id " + inRange + order + " LIMIT 1 OFFSET ?8"
	err := s.db.get(ctx, query, s.args(s.After.Rank, int64(s.After.Seq), s.db.fewMatches/walkShare), &floor.Rank, &floor.Seq)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return listing.Page{}, err
	}
	clauses := inRange + " AND (" + rank + ", id) >= (?9, ?10) AND " + inTime + " AND " + s.hasTerms("id") + order
	page, err := s.page(ctx, clauses, room, floor.Rank, floor.Seq)
	page.More = page.More || floor.Seq > 0
	return page, err
}

// page reads the runs that some clauses give. Their parameters from ?9 on are in more.
func (s *search) page(ctx context.Context, clauses string, room room, more ...any) (page listing.Page, err error) {
	args := append(s.args(s.After.Rank, int64(s.After.Seq), room.items), more...)
	query := "SELECT " + runColumns + " " + clauses + " LIMIT ?8"
	page.More, err = s.db.each(ctx, query, args, func(rows *sql.Rows) (bool, error) {
		var r row
		if err := rows.Scan(r.fields()...); err != nil {
			return false, fmt.Errorf("%w: %w", errStale, err)
		}
		run, err := r.run()
		page.Runs = append(page.Runs, run)
		const longestEscape = len(`\u0000`)
		return room.take(rowOverhead + len(r.rare) + longestEscape/2*(len(r.Input)+len(r.Session))), err
	})
	return page, err
}

func (s *search) hasMany(ctx context.Context) (bool, error) {
	query := "SELECT 1 FROM runs NOT INDEXED WHERE id BETWEEN ?2 AND ?3 LIMIT 1 OFFSET ?4"
	if s.match != "" {
		query = "SELECT 1 FROM terms WHERE terms MATCH ?1 AND rowid BETWEEN ?2 AND ?3 LIMIT 1 OFFSET ?4"
	}
	var many bool
	err := s.db.get(ctx, query, []any{s.match, s.low, s.high, s.db.fewMatches}, &many)
	if errors.Is(err, sql.ErrNoRows) {
		return false, nil
	}
	return many, err
}

func (s *search) total(ctx context.Context) answer {
	many, err := s.hasMany(ctx)
	if err != nil {
		return answer{err: err}
	}
	if many {
		return answer{rest: s.sumInSlices()}
	}
	return answerOf(s.sum(ctx))
}

func (s *search) sum(ctx context.Context) (page listing.Page, err error) {
	// An ended sub-agent's usage is in its parent's, so it counts only if the parent does not match.
	parentMatches := "SELECT 1 FROM runs AS p WHERE p.run = runs.parent AND p.time BETWEEN ?4 AND ?5 AND " + s.hasTerms("p.id")
	clauses, _ := s.inOrderOfID()
	query := `SELECT count(*), coalesce(sum(own * input_tokens), 0), coalesce(sum(own * output_tokens), 0),
		coalesce(sum(own * cached), 0), coalesce(sum(own * cache_write), 0), total(own * dollars),
		coalesce(max(own * estimated), 0), coalesce(sum(own * estimated_input), 0)
		FROM (SELECT input_tokens, output_tokens, cached, cache_write, dollars, estimated, estimated_input,
			CASE WHEN parent = '' OR ended = 0 THEN 1 ELSE NOT EXISTS (` + parentMatches + `) END AS own ` + clauses + `
			LIMIT -1 OFFSET 0)` // The offset keeps SQLite from working own out again for each sum.
	u := &page.Totals.Usage
	err = s.db.get(ctx, query, s.args(), &page.Totals.Runs, &u.Input, &u.Output, &u.Cached, &u.CacheWrite, &u.Dollars, &u.Estimated, &u.EstimatedInput)
	return page, err
}
