package index

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
)

// BenchmarkIndex measures the file alone, with no server: writing 100,000 runs, and then each kind of query.
func BenchmarkIndex(b *testing.B) {
	const runs = 100_000
	file, err := claimFile(b.TempDir())
	require.NoError(b, err)
	defer file.release()
	db, err := openDatabase(b.Context(), file)
	require.NoError(b, err)
	defer db.close()
	db.fewMatches = fewMatches
	f := &follower{bus: &bus.Bus{Runs: &bus.Runs{}}, db: db}

	var writing time.Duration
	var seq uint64
	pending := batch{}
	for i := range runs {
		for _, msg := range messagesOfRun(b, i) {
			seq++
			msg.Seq = seq
			pending.add(msg)
		}
		if pending.bytes >= batchBytes || i == runs-1 {
			began := time.Now()
			require.NoError(b, f.write(b.Context(), pending, checkpoint{}))
			writing, pending = writing+time.Since(began), batch{}
		}
	}
	b.Run("write", func(b *testing.B) {
		b.ReportMetric(float64(writing/runs), "ns/op")
		b.ReportMetric(float64(file.size()/runs), "B/run")
	})

	runsOf := func(filter listing.Filter, sort listing.Sort) listing.Request {
		return listing.Request{Kind: listing.KindRuns, Query: listing.Query{Filter: filter, Sort: sort}}
	}
	for name, request := range map[string]listing.Request{
		"page":            runsOf(listing.Filter{}, listing.SortNewest),
		"common words":    runsOf(listing.Filter{Search: "where is my order"}, listing.SortNewest),
		"rare word":       runsOf(listing.Filter{Search: "order 77"}, listing.SortNewest),
		"no match":        runsOf(listing.Filter{Agent: "a", Statuses: []events.Status{events.StatusError}}, listing.SortNewest),
		"by cost":         runsOf(listing.Filter{}, listing.SortCost),
		"by cost, common": runsOf(listing.Filter{Search: "order"}, listing.SortCost),
		"by time, a 10th": runsOf(listing.Filter{Search: "shop3"}, listing.SortTime),
		"by cost, cheap":  runsOf(listing.Filter{Search: "cheap"}, listing.SortCost),
		"total":           {Kind: listing.KindTotal},
		"total, common":   {Kind: listing.KindTotal, Query: listing.Query{Filter: listing.Filter{Agent: "a"}}},
	} {
		request.Top, request.After.Rank, request.Limit = seq, math.MaxInt64, 64
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				a := db.query(b.Context(), request, 1<<20)
				for a.rest != nil {
					a = a.rest.step(b.Context())
				}
				require.NoError(b, a.err)
			}
		})
	}
}

// messagesOfRun returns the log of a run that calls two tools and then answers.
func messagesOfRun(b testing.TB, i int) (msgs []bus.Msg) {
	usage := events.Usage{Input: 500 + rand.IntN(500), Output: 20, Dollars: rand.Float64() / 100}
	shop := fmt.Sprint("shop", i%10)
	if usage.Dollars < 0.003 {
		shop += ", cheap"
	}
	call := events.NewToolCall("call_1", "look_up", fmt.Sprintf(`{"order":%d}`, i))
	step := []events.Data{
		events.StepStart{Model: "main/m"}, events.LLMResponse{ToolCalls: []events.ToolCall{call}, Usage: usage},
		call, events.ToolStart{}, events.ToolResult{Output: "shipped"}, events.StepEnd{Usage: usage},
	}
	const answer = "Your parcel left our warehouse this morning, and should be with you in two days."
	log := append([]events.Data{events.RunStarted{Input: fmt.Sprintf("Where is my order %d from %s?", i, shop), Model: "main/m"}}, step...)
	log = append(append(log, step...), step[0], events.LLMResponse{Text: answer}, step[5], events.RunEnded{Status: events.StatusCompleted, Output: answer, Usage: usage})
	e := events.Event{Ref: events.RefOf("a", "", fmt.Sprint(i))}
	for n, data := range log {
		e.Data, e.Sequence.Number, e.Time = data, n+1, time.Now()
		body, err := e.MarshalJSON()
		require.NoError(b, err)
		msgs = append(msgs, bus.Msg{Subject: fmt.Sprintf("keel.log.%s.a.%s.%s", e.Run, e.Session, e.Type()), Data: body})
	}
	return msgs
}
