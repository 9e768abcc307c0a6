package index

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"slices"

	"github.com/keel-agents/keel/internal/listing"
)

// idsPerRun is about how far apart the ids of short runs are.
const idsPerRun = 10

// scan is a query that must read all of many matches, which takes seconds for a million. It reads
// a slice of the ids at a time, and other questions are answered between the slices.
type scan struct {
	// left is the search, narrowed to the ids that are still to be read.
	left search
	// add reads one slice, and finish makes the page once all have been read.
	add    func(ctx context.Context, slice *search) error
	finish func(ctx context.Context) (listing.Page, error)
}

// step reads the next slice. Its answer has the page, or the scan again.
func (sc *scan) step(ctx context.Context) answer {
	ctx = context.WithoutCancel(ctx)
	if sc.left.low > sc.left.high {
		return answerOf(sc.finish(ctx))
	}
	slice := sc.left
	slice.high = min(slice.high, slice.low+int64(slice.db.fewMatches)*idsPerRun)
	sc.left.low = slice.high + 1
	if err := sc.add(ctx, &slice); err != nil {
		return answer{err: err}
	}
	return answer{rest: sc}
}

func (s *search) sumInSlices() *scan {
	var all listing.Totals
	add := func(ctx context.Context, slice *search) error {
		page, err := slice.sum(ctx)
		all.Runs, all.Usage = all.Runs+page.Totals.Runs, all.Usage.Plus(page.Totals.Usage)
		return err
	}
	finish := func(context.Context) (listing.Page, error) { return listing.Page{Totals: all}, nil }
	return &scan{left: *s, add: add, finish: finish}
}

// sortInSlices keeps the positions of the best matches so far, and reads their rows at the end.
func (s *search) sortInSlices(rank, order string, room room) *scan {
	var best []listing.Position
	add := func(ctx context.Context, slice *search) error {
		clauses, _ := slice.inOrderOfID()
		query := "SELECT " + rank + ", id " + clauses + order + " LIMIT ?8"
		_, err := s.db.each(ctx, query, slice.args(s.After.Rank, int64(s.After.Seq), room.items), func(rows *sql.Rows) (bool, error) {
			var p listing.Position
			err := rows.Scan(&p.Rank, &p.Seq)
			best = append(best, p)
			return false, err
		})
		slices.SortFunc(best, func(a, b listing.Position) int {
			return cmp.Or(cmp.Compare(b.Rank, a.Rank), cmp.Compare(b.Seq, a.Seq))
		})
		best = best[:min(len(best), room.items)]
		return err
	}
	finish := func(ctx context.Context) (listing.Page, error) {
		ids := make([]uint64, len(best))
		for i, p := range best {
			ids[i] = p.Seq
		}
		list, _ := json.Marshal(ids) // Numbers always encode.
		page, err := s.page(ctx, "FROM runs NOT INDEXED WHERE id IN (SELECT value FROM json_each(?9))"+order, room, string(list))
		page.More = page.More || len(best) == room.items // One may have been erased meanwhile.
		return page, err
	}
	return &scan{left: *s, add: add, finish: finish}
}
