package index

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/listing"
)

func TestALongQueryTakesTurnsAndGivesTheSamePage(t *testing.T) {
	file, err := claimFile(t.TempDir())
	require.NoError(t, err)
	defer file.release()
	db, err := openDatabase(t.Context(), file)
	require.NoError(t, err)
	defer db.close()
	var seq uint64
	all := batch{}
	for i := range 100 {
		for _, msg := range messagesOfRun(t, i) {
			seq++
			msg.Seq = seq
			all.add(msg)
		}
	}
	f := &follower{bus: &bus.Bus{Runs: &bus.Runs{}}, db: db}
	require.NoError(t, f.write(t.Context(), all, checkpoint{}))

	for _, kind := range []listing.Kind{listing.KindTotal, listing.KindRuns} {
		request := listing.Request{Kind: kind, Query: listing.Query{Filter: listing.Filter{Search: "cheap"}, Sort: listing.SortCost}}
		request.Top, request.After.Rank, request.Limit = seq, math.MaxInt64, 5
		db.fewMatches = fewMatches
		whole := db.query(t.Context(), request, 1<<20)
		require.NoError(t, whole.err)

		db.fewMatches = 4
		turns, sliced := 1, db.query(t.Context(), request, 1<<20)
		for ; sliced.rest != nil; turns++ {
			sliced = sliced.rest.step(t.Context())
		}
		assert.Greater(t, turns, 5, kind)
		assert.InDelta(t, whole.page.Totals.Usage.Dollars, sliced.page.Totals.Usage.Dollars, 1e-9)
		sliced.page.Totals.Usage.Dollars = whole.page.Totals.Usage.Dollars
		assert.Equal(t, whole, sliced, kind)
	}
}
