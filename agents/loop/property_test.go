package loop

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
)

// TestMain seeds the property test. Its flags still win: -rapid.seed=0 picks a new seed.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "1500", "rapid.nofailfile": "true"} {
		_ = flag.Set(name, value)
	}
	os.Exit(m.Run())
}

// world is one run, and JetStream and the workers around it, with every choice
// that timing would make left to the test.
type world struct {
	t        *rapid.T
	agent    *PinnedAgent
	past     *events.View
	rewrites bool
	now      time.Time
	log      keeltest.Log
	// messages is the events that consumers deliver, and holders the deliveries under way.
	messages []*message
	holders  []*holder
	timers   map[int]time.Time
	children map[string]bool
	// made counts the model calls by their claim, and the calls of pay by their id.
	made map[string]int
	ids  int
	// caller is the holder whose model call is in flight.
	caller *holder
	// calm ends the faults, after which the run must finish.
	calm, finished bool
}

type message struct {
	event      events.Event
	deliveries uint64
	acked      bool
}

// holder is a worker with one delivery, and a view of the log that may be old.
type holder struct {
	msg  *message
	view State
	in   Input
	call CallInput
	// pending is the effect that it decided on, and has yet to carry out.
	pending Decision
}

func testAgent(t *rapid.T) *PinnedAgent {
	object := []byte(`{"type":"object","properties":{"n":{"type":"integer"}}}`)
	spec := events.AgentSpec{
		MaxSteps: rapid.IntRange(1, 4).Draw(t, "max_steps"), MaxToolOutput: 1000, Denied: []string{"secret"},
		Budget: events.Budget{Tokens: rapid.SampledFrom([]int{0, 0, 25}).Draw(t, "budget")},
		Memory: events.Memory{
			Threshold: 0.8, KeepMessages: 5,
			Strategy:    rapid.SampledFrom([]events.Strategy{events.Summarize, events.Trim, events.Handoff}).Draw(t, "strategy"),
			MaxMessages: rapid.SampledFrom([]int{0, 0, 4}).Draw(t, "max_messages"),
		},
		Models: []events.ModelSpec{
			{Provider: "p", ID: "first", ContextWindow: rapid.SampledFrom([]int{100_000, 800}).Draw(t, "window"), RetryFor: 3 * time.Second, RequestsPerMinute: rapid.SampledFrom([]int{0, 0, 60}).Draw(t, "rate")},
			{Provider: "q", ID: "second", ContextWindow: 100_000, RetryFor: -1},
		},
		Tools: []events.ToolSpec{
			{Name: "look", Parameters: object, Idempotent: true, Guarded: rapid.Bool().Draw(t, "guarded")},
			{Name: "pay", Parameters: object, Approve: []events.Approval{{When: "args.n > 1", Timeout: time.Minute}}},
			sleepSpec(), todoSpec(), SubagentSpec("child", ""),
		},
	}
	if rapid.IntRange(0, 2).Draw(t, "memory.model") == 0 {
		spec.MemoryModel = &events.ModelSpec{Provider: "r", ID: "brief", ContextWindow: 2000, RequestsPerMinute: rapid.SampledFrom([]int{0, 60}).Draw(t, "its rate")}
	}
	if rapid.IntRange(0, 3).Draw(t, "schema") == 0 {
		spec.OutputSchema = object
	}
	hash, err := HashSpec(spec)
	require.NoError(t, err)
	agent, err := Compile(hash, spec)
	require.NoError(t, err)
	return agent
}

func (w *world) fold() State {
	var s State
	for _, e := range w.log {
		s.Apply(e)
	}
	return s
}

// append is the guarded append: it refuses a writer whose view is old.
func (w *world) append(view *State, data events.Data, decided time.Time) {
	if view.Last.Sequence.Number != len(w.log) {
		*view = w.fold()
		return
	}
	raw, err := events.Encode(data)
	require.NoError(w.t, err)
	data, err = raw.Decode()
	require.NoError(w.t, err)
	e := view.Next(data, decided)
	view.Apply(e)
	w.log = append(w.log, e)
	w.t.Logf("%d %s %s", len(w.log), raw.Kind, raw.JSON)

	tool, _ := w.agent.Tool(e.Tool())
	if view.Handoff == len(w.log) || e.Type() == events.TypeToolCall && !tool.InLoop {
		w.messages = append(w.messages, &message{event: e})
	}
}

func (w *world) request(decide func(*State) Decision) {
	s := w.fold()
	if d, ok := decide(&s).(Append); ok {
		w.append(&s, d.Data, w.now)
	}
}

func (w *world) deliver(msg *message, count uint64) {
	w.ids++
	msg.deliveries = count
	h := &holder{msg: msg}
	claim := events.Claim{Delivery: count, Holder: fmt.Sprint(w.ids)}
	seen := len(w.log)
	if call, ok := msg.event.Data.(events.ToolCall); ok {
		h.call = CallInput{CallID: call.CallID, Idempotent: call.Name == "look", Claim: claim}
	} else {
		h.in = Input{Handoff: msg.event.Sequence.Number, Claim: claim, HasRewriter: w.rewrites}
		if !w.calm {
			seen = rapid.IntRange(h.in.Handoff, seen).Draw(w.t, "cached")
		}
	}
	for _, e := range w.log[:seen] {
		h.view.Apply(e)
	}
	w.holders = append(w.holders, h)
}

// move has a holder make one decision or carry one out, so that anything can come between.
func (w *world) move(h *holder) {
	if h.pending != nil {
		w.carryOut(h)
		return
	}
	h.in.Now = w.now
	if h.call.CallID != "" {
		h.pending = DecideCall(&h.view, h.call)
	} else {
		h.pending = Decide(&h.view, h.in)
	}
}

func (w *world) carryOut(h *holder) {
	d := h.pending
	h.pending = nil
	switch d := d.(type) {
	case Append:
		before := len(w.log)
		w.append(&h.view, d.Data, h.in.Now)
		if len(w.log) > before {
			w.noteClaim(h, d.Data)
		}
	case LoadAgent:
		h.in.Agent = w.agent
	case PlanSkills:
		h.in.SkillPlan = &SkillPlan{Indexed: &events.SkillIndexed{}, Matched: &events.SkillMatched{ID: "a"}, Loaded: []events.SkillLoaded{{ID: "a"}}}
	case LoadHistory:
		h.in.History = w.past
	case LoadPartial:
		h.in.Partial = &Partial{For: d, Text: rapid.SampledFrom([]string{"", "half an"}).Draw(w.t, "partial")}
	case ReadInstructions:
		h.in.Instructions = new("Be brief.")
	case RewriteArguments:
		h.in.Rewritten = &events.ToolRewritten{CallID: d.Call.CallID, Name: d.Call.Name, Arguments: []byte(`{"n":1}`)}
	case FindApprovalWarnings:
		h.in.ApprovalWarnings = &ApprovalWarnings{CallID: d.CallID}
		if d.Name == "pay" || rapid.Bool().Draw(w.t, "warned") {
			h.in.ApprovalWarnings.Texts = []string{"beware"}
		}
	case ReserveRate:
		wait := time.Duration(rapid.IntRange(0, 1).Draw(w.t, "turn")) * time.Minute
		h.in.Reservation = &Reservation{For: d, At: w.now.Add(wait)}
	case CallModel:
		require.NoError(w.t, keeltest.CheckHistory(d.Request.Messages))
		w.once(fmt.Sprint("the model call after event ", h.view.Last.Sequence))
		h.in.Outcome = w.answer()
		h.in.Outcome.Call = d
	case CallTool:
		if !h.call.Idempotent {
			w.once("the payment " + d.call.CallID)
			if h.view.Started.Lineage != nil {
				require.NotEmpty(w.t, d.ApprovedWarnings(), "a fork paid unasked")
			}
		}
		h.call.Result = new(d.call.newResult(events.ToolOK, "done"))
	case Park:
		for _, t := range d.Timers {
			w.timers[t.Number] = t.At
		}
		for _, first := range d.Children {
			w.children[first.Data.(events.RunStarted).Parent.CallID] = true
		}
		w.leave(h, true)
	case Finish:
		w.finished = true
		w.leave(h, true)
	case Ack:
		if s := w.fold(); h.call.CallID != "" && s.Cancel == nil && s.step.call(h.call.CallID) != nil {
			require.NotNil(w.t, s.step.call(h.call.CallID).result, "a call was acknowledged before its result")
		}
		w.leave(h, true)
	case Yield:
		w.leave(h, false)
	default:
		w.t.Fatalf("unexpected %T", d)
	}
}

// noteClaim checks that a call in flight is taken over only by a later delivery of the same message.
func (w *world) noteClaim(h *holder, data events.Data) {
	switch data.Type() {
	case events.TypeStepStart, events.TypeLLMRetry:
		if holder := w.caller; holder != nil && holder != h {
			require.Same(w.t, holder.msg, h.msg, "another hand-off took the call")
			require.GreaterOrEqual(w.t, h.in.Claim.Delivery, holder.in.Claim.Delivery, "an earlier delivery took the call back")
		}
		w.caller = h
	case events.TypeLLMResponse, events.TypeTimerSet, events.TypeStepEnd:
		w.caller = nil
	}
}

func (w *world) once(what string) {
	w.made[what]++
	require.Equal(w.t, 1, w.made[what], what)
}

func (w *world) leave(h *holder, ack bool) {
	h.msg.acked = h.msg.acked || ack
	w.holders = slices.DeleteFunc(w.holders, func(other *holder) bool { return other == h })
}

var anyCall = rapid.Custom(func(t *rapid.T) events.ToolCall {
	call := rapid.SampledFrom([][2]string{
		{"look", "{}"}, {"pay", `{"n":1}`}, {"pay", `{"n":2}`}, {"pay", "{}"}, {"sleep", `{"ms":5000}`}, {"todo", "{}"}, {"agent__child", `{"task":"x"}`},
		{"look", `{"n":"x"}`}, {"look", `{"n":`}, {"secret", "{}"}, {"", "{}"},
	}).Draw(t, "call")
	return events.NewToolCall(rapid.SampledFrom([]string{"", "a", "call_1", "call_2", "\n"}).Draw(t, "id"), call[0], call[1])
})

func (w *world) answer() *ModelOutcome {
	switch rapid.IntRange(0, 12).Draw(w.t, "outcome") {
	case 12:
		return &ModelOutcome{Err: &providers.Error{Fault: providers.Incomplete, Message: "empty"}}
	case 11:
		return &ModelOutcome{Err: &providers.Error{Fault: providers.Rejected, Message: "no", Repairable: true}}
	case 10:
		return &ModelOutcome{Err: &providers.Error{Fault: providers.Overflow, Message: "too long"}}
	case 8:
		return &ModelOutcome{Err: &providers.Error{Fault: providers.Unavailable, Message: "down"}}
	case 9:
		return &ModelOutcome{Err: errors.New("refused")}
	}
	return &ModelOutcome{Response: events.LLMResponse{
		Text:      rapid.SampledFrom([]string{"", "words", `{"n":1}`}).Draw(w.t, "text"),
		ToolCalls: rapid.SliceOfN(anyCall, 0, 4).Draw(w.t, "calls"),
		Finish:    rapid.SampledFrom([]events.Finish{"stop", "tool_calls", "", "stop", "length", "filtered"}).Draw(w.t, "finish"),
		Usage:     events.Usage{Input: 10},
	}}
}

func (w *world) fire(number int) {
	if at := w.timers[number]; at.After(w.now) {
		w.now = at
	}
	w.request(func(s *State) Decision { return DecideTimer(s, number) })
}

func (w *world) report(callID string) {
	w.request(func(s *State) Decision {
		return DecideResult(s, events.ToolResult{CallID: callID, Status: events.ToolOK, Usage: events.Usage{Output: 1}}, 100)
	})
}

func pick[T any](t *rapid.T, from []T, use func(T)) {
	if len(from) > 0 {
		use(from[len(from)-1-rapid.IntRange(0, len(from)-1).Draw(t, "which")])
	}
}

// disturb does one thing that a worker, the server or a person might do next.
func (w *world) disturb() {
	fresh := slices.DeleteFunc(slices.Clone(w.messages), func(m *message) bool { return m.deliveries > 0 })
	switch n := rapid.Uint32().Draw(w.t, "action") * 2654435761 >> 16 % 200; {
	case n < 140:
		pick(w.t, w.holders, w.move)
	case n < 165:
		pick(w.t, fresh, func(m *message) { w.deliver(m, 1) })
	case n < 175: // A late or duplicate delivery, while its holder may still be at work.
		pick(w.t, w.messages, func(m *message) { w.deliver(m, m.deliveries+1) })
	case n < 178: // A server that crashed has forgotten a delivery.
		pick(w.t, w.messages, func(m *message) { w.deliver(m, max(m.deliveries, 1)) })
	case n < 182:
		pick(w.t, w.holders, func(h *holder) { w.leave(h, false) })
	case n < 188:
		pick(w.t, slices.Sorted(maps.Keys(w.timers)), w.fire)
	case n < 192:
		pick(w.t, slices.Sorted(maps.Keys(w.children)), w.report)
	case n < 199:
		answer := events.ApprovalResolved{Approved: n%2 == 0, Request: fmt.Sprint(rapid.IntRange(0, 5).Draw(w.t, "request"))}
		pick(w.t, w.fold().step.calls, func(c call) { answer.CallID = c.CallID })
		w.request(func(s *State) Decision { return DecideApproval(s, answer, w.now) })
	default:
		w.request(func(s *State) Decision { return DecideCancel(s, events.CancelRequested{}) })
	}
	w.now = w.now.Add(time.Millisecond)
}

// settle lets the run go on with only what is durable: messages that nobody
// acknowledged, timers that were scheduled, and sub-agents that were started.
func (w *world) settle() {
	w.calm = true
	for range 10_000 {
		unacked := slices.IndexFunc(w.messages, func(m *message) bool { return !m.acked })
		switch {
		case len(w.holders) > 0:
			w.move(w.holders[0])
		case unacked >= 0:
			w.deliver(w.messages[unacked], w.messages[unacked].deliveries+1)
		case len(w.timers) > 0:
			number := slices.Min(slices.Collect(maps.Keys(w.timers)))
			w.fire(number)
			delete(w.timers, number)
		case len(w.children) > 0:
			id := slices.Min(slices.Collect(maps.Keys(w.children)))
			w.report(id)
			delete(w.children, id)
		default:
			// A request with only warnings has no timer, so it takes a person.
			s := w.fold()
			i := slices.IndexFunc(s.step.calls, func(c call) bool { return c.awaitsApproval() && c.approval.Expires.IsZero() })
			if i < 0 {
				return
			}
			answer := events.ApprovalResolved{CallID: s.step.calls[i].CallID, Approved: true, Request: fmt.Sprint("late ", len(w.log))}
			w.request(func(s *State) Decision { return DecideApproval(s, answer, w.now) })
		}
	}
	w.t.Fatal("the run goes on for ever")
}

func (w *world) recording() []events.Event {
	all := slices.Clone(w.log)
	for i, e := range all {
		switch d := e.Data.(type) {
		case events.RunStarted:
			d.View = w.past
			all[i].Data = d
		case events.StepStart:
			d.Agent = &w.agent.AgentSpec
			all[i].Data = d
		}
	}
	return all
}

func TestAnyOrderOfInputsLeavesAWellFormedLog(t *testing.T) {
	reached := map[string]bool{}
	rapid.Check(t, func(t *rapid.T) {
		w := &world{
			t: t, agent: testAgent(t), now: time.Unix(0, 0).UTC(),
			timers: map[int]time.Time{}, children: map[string]bool{}, made: map[string]int{},
		}
		w.past, w.rewrites = &events.View{}, rapid.IntRange(0, 4).Draw(t, "middleware") == 0
		for range rapid.IntRange(0, 2).Draw(t, "turns") {
			w.past.Messages = append(w.past.Messages, events.Message{Role: events.RoleUser, Text: "earlier"},
				events.Message{Role: events.RoleAssistant, Text: strings.Repeat("talk ", 100)})
		}
		lineage := rapid.SampledFrom([]*events.Lineage{nil, nil, {ForkOf: "r_original"}}).Draw(t, "lineage")
		w.append(&State{}, events.RunStarted{Input: "go", Lineage: lineage}, w.now)
		for range 400 {
			w.disturb()
		}
		w.settle()

		require.NoError(t, w.log.Check())
		require.NoError(t, Verify(w.recording()))
		require.True(t, w.finished, "nobody moved the session on")
		s := w.fold()
		require.NoError(t, keeltest.CheckHistory(append(NewTurn(&s, w.past).Messages, events.Message{Role: events.RoleUser})))
		require.LessOrEqual(t, s.step.number, w.agent.MaxSteps)

		for _, kind := range w.log.Types() {
			reached[kind] = true
		}
		for _, result := range keeltest.All[events.ToolResult](w.log) {
			reached["tool "+string(result.Status)] = true
		}
		reached["run "+string(s.Ended.Status)] = true
	})
	require.Subset(t, slices.Collect(maps.Keys(reached)), []string{
		"context.compacted", "tool.rewritten", "llm.retry", "timer.fired", "approval.resolved", "tool.start", "tool ok", "tool error", "tool denied", "tool unknown",
		"run completed", "run cancelled", "run max_steps", "run over_budget", "run error",
	}, "the test reaches what it is meant to")
}
