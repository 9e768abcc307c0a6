package index

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// Runs start, go on, are sealed and erased at random, while the index stops and starts.
func TestTheIndexAndTheStoreGiveTheSameLists(t *testing.T) {
	keeltest.Heavy(t)
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r := newRig(t, seed)
			r.start()
			found := 0
			for round := range 6 {
				if round%3 == 2 {
					r.stop()
				}
				for range 100 {
					r.change()
				}
				if round%2 == 1 {
					r.seal()
				}
				if round == 5 {
					require.NoError(t, removeUnused(r.dir))
				}
				if !r.index.Ready() {
					r.start()
				}
				r.compare(keel.Filter{})
				for range 8 {
					found += r.compare(r.anyFilter())
				}
			}
			assert.Greater(t, found, 50, "the filters match too little to show anything")
			assert.Zero(t, r.indexFailures.Load())
		})
	}
}

func (r *rig) compare(f keel.Filter) (found int) {
	t, about := r.t, fmt.Sprintf("%+v", f)
	want := r.list(r.slow, f)
	require.Equal(t, want, r.list(r.fast, f), about)
	if len(want) > 0 {
		at := r.rand.IntN(len(want))
		f.After = want[at].Cursor
		for _, client := range []*keel.Client{r.fast, r.slow} {
			require.Equal(t, want[at+1:], append([]keel.Run{}, r.list(client, f)...), about)
		}
	}

	slow, err := r.slow.Total(r.ctx, f)
	require.NoError(t, err)
	fast, err := r.fast.Total(r.ctx, f)
	require.NoError(t, err)
	require.Equal(t, slow, fast, about)
	require.Len(t, want, fast.Runs, about)

	calls := keel.ApprovalFilter{Agent: f.Agent, Agents: f.Agents, Tenant: f.Tenant, User: f.User, NoTenant: f.NoTenant, Labels: f.Labels}
	waiting, err := keeltest.Items(r.slow.Approvals(r.ctx, calls))
	require.NoError(t, err)
	indexed, err := keeltest.Items(r.fast.Approvals(r.ctx, calls))
	require.NoError(t, err)
	require.Equal(t, waiting, indexed, about)
	return len(want)
}

func oneOf[T any](r *rig, choices ...T) T { return choices[r.rand.IntN(len(choices))] }

// seldom returns the zero value five times in six.
func seldom[T any](r *rig, choices ...T) (value T) {
	if r.rand.IntN(6) == 0 {
		return oneOf(r, choices...)
	}
	return value
}

func (r *rig) words() string {
	words := []string{"refund", "Crème", "我想退款", "คืนเงิน", `"NEAR(`, "a-1", "<b>", "👍"}
	return oneOf(r, words...) + " " + oneOf(r, words...) + seldom(r, strings.Repeat(" long é", 300))
}

func (r *rig) anyFilter() keel.Filter {
	f := keel.Filter{
		Agent: seldom(r, "a", "b"), Agents: seldom(r, []string{"[ab]"}, []string{}), Session: seldom(r, "s", "t t"),
		Tenant: seldom(r, "acme"), User: seldom(r, "ann"), NoTenant: seldom(r, true), Labels: seldom(r, map[string]string{"plan": "pro"}),
		Search: oneOf(r, "", "", "refund", "CREME 退款", "เงิน", `near "`, "overloaded", "long"), SkipErrors: seldom(r, true),
		Skill: seldom(r, "orders"), Tool: seldom(r, "pay"), Model: seldom(r, "p/m", "spare"),
		Statuses: oneOf(r, nil, nil, []events.Status{"waiting", "running"}, []events.Status{"queued", "error", "completed"}),
		Sort:     oneOf(r, "", keel.SortCost, keel.SortTime), Brief: seldom(r, true),
	}
	f.Unknown = f.Search == "" && seldom(r, true)
	some := oneOf(r, r.list(r.fast, keel.Filter{})...).Time
	f.Since, f.Until = seldom(r, some, time.Date(1, 2, 3, 0, 0, 0, 0, time.UTC)), seldom(r, some, time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC))
	return f
}

func (r *rig) change() {
	unfinished := slices.DeleteFunc(slices.Clone(r.runs), func(s *script) bool { return len(s.todo) == 0 })
	switch n := r.rand.IntN(100); {
	case n < 2:
		_, err := r.fast.Prompt(r.ctx, oneOf(r, "a", "c"), keel.Prompt{Text: r.words(), Session: "s", PromptOptions: r.anyOptions()})
		require.NoError(r.t, err)
	case n < 14 || len(unfinished) == 0:
		r.begin(unfinished)
	case n < 16:
		r.eraseOne()
	default:
		r.advance(oneOf(r, unfinished...))
	}
}

// eraseOne may start the run again, as a repeat of its prompt would.
func (r *rig) eraseOne() {
	at := r.rand.IntN(len(r.runs))
	s := r.runs[at]
	if slices.ContainsFunc(r.runs, func(child *script) bool { return child.first.ParentRun == s.first.Run }) {
		return
	}
	require.NoError(r.t, r.bus.Runs.Erase(r.ctx, s.first.Run, oneOf(r, 0, s.last+1)))
	r.runs[at] = &script{first: s.first}
	if oneOf(r, true, false) {
		r.runs[at].todo = []events.Data{events.RunStarted{Input: "again"}, completed}
		r.advance(r.runs[at])
	}
}

func (r *rig) anyOptions() events.PromptOptions {
	return events.PromptOptions{
		Caller: oneOf(r, events.Caller{}, events.Caller{User: "ann"}, events.Caller{Tenant: "acme", User: "ann", Role: events.CallerUser}),
		Labels: oneOf(r, nil, map[string]string{"plan": "pro"}),
	}
}

func (r *rig) begin(unfinished []*script) {
	started := events.RunStarted{
		Input: r.words(), Model: "p/m", PromptOptions: r.anyOptions(), PromptSeq: r.rand.Uint64N(50), Ticket: seldom[uint64](r, 1),
		Origin: seldom(r, &events.Origin{Kind: events.OriginFork, Run: "r_x", Step: 2}),
	}
	s := &script{first: events.Event{Ref: started.Caller.Owner().RefOf(oneOf(r, "a", "b", "c"), oneOf(r, "s", "t t", ""), fmt.Sprint(len(r.runs)))}}
	if len(unfinished) > 0 && seldom(r, true) {
		s.first.ParentRun = oneOf(r, unfinished...).first.Run
	}
	usage := events.Usage{Input: r.rand.IntN(3), Output: 1, Dollars: float64(r.rand.IntN(3)) / 4, Estimated: seldom(r, true)}
	call := events.NewToolCall("c", oneOf(r, "pay", "look"), fmt.Sprintf(`{"why":%q}`, r.words()+seldom(r, strings.Repeat("x", 9000), seldom(r, strings.Repeat("x", bus.MaxInline)))))
	s.todo = slices.Concat(
		[]events.Data{started}, seldom(r, []events.Data{events.SkillMatched{ID: "orders"}}),
		[]events.Data{events.StepStart{Model: oneOf(r, "p/m", "q/spare")}, events.LLMResponse{ToolCalls: []events.ToolCall{call}, Usage: usage}},
		oneOf(r,
			[]events.Data{events.ApprovalRequested{CallID: "c", Name: call.Name, Arguments: call.Arguments}, events.ApprovalResolved{CallID: "c"}},
			[]events.Data{events.TimerSet{}, events.TimerFired{}, events.RunResumed{}},
		),
		[]events.Data{call, events.ToolResult{CallID: "c", Name: call.Name, Status: oneOf(r, events.ToolOK, events.ToolUnknown)}},
	)
	end := events.RunEnded{Output: r.words(), Usage: usage, UnknownCalls: r.rand.IntN(2)}
	end.Error = seldom(r, &events.Error{Source: events.SourceProvider, Message: "overloaded " + r.words()})
	end.Status = cmp.Or(map[bool]events.Status{true: events.StatusError}[end.Error != nil], events.StatusCompleted)
	s.todo = append(s.todo, end)
	r.runs = append(r.runs, s)
	r.advance(s)
}
