package loop_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
)

// epoch is when every scenario begins. Times are printed as the time since.
var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// simulator plays the server and the workers for a scenario. It carries out the loop's decisions
// until each delivery has ended, or waits for a model or a tool, which the scenario plays.
type simulator struct {
	t   *testing.T
	out strings.Builder
	now time.Time

	agent        *loop.PinnedAgent
	skills       *skills.Index
	instructions string
	// hooks is the kinds that the workers have, and held the model's text that waits for them.
	hooks []string
	held  string
	// warnings is by tool, and nextFree the next free time under each provider's rate limit.
	warnings map[string]string
	nextFree map[string]time.Time

	// inbox is the prompts that may steer, and stale the event that matches each call's void_on.
	inbox []events.RunSteered
	stale map[string]string

	// history is the session before the run, and runs how many it has had.
	history    *events.View
	runs       int
	log        keeltest.Log
	state      loop.State
	deliveries []*delivery
	timers     map[int]time.Time
	// streamed is the text of the chunks that follow each event.
	streamed map[int]string
}

// delivery is a hand-off or a tool.call in the hands of a worker.
type delivery struct {
	event events.Event
	count uint64
	in    loop.Input
	// call has no id for a hand-off.
	call loop.CallInput
	// pending is the model or tool call that it waits for.
	pending loop.Decision
}

func (sim *simulator) prompt(started events.RunStarted) {
	if sim.runs > 0 {
		require.NotNil(sim.t, sim.state.Ended, "the session's last run has not ended")
	}
	if loop.TurnID(&sim.state) != "" {
		turn := loop.NewTurn(&sim.state, sim.history)
		messages := slices.Concat(sim.history.Messages, turn.Messages)
		sim.history = &events.View{Messages: messages, Hidden: len(messages) - turn.InView, Standing: turn.Standing}
	}
	sim.runs++
	sim.log, sim.deliveries, sim.timers, sim.streamed = nil, nil, map[int]time.Time{}, map[int]string{}
	sim.state = loop.State{Last: events.Event{Ref: started.Caller.Owner().RefOf("main", "chat", fmt.Sprint(sim.runs))}}
	sim.append(started)
}

// append stores an event as the log would give it back, and delivers it if a consumer would.
func (sim *simulator) append(data events.Data) {
	raw, err := events.Encode(data)
	require.NoError(sim.t, err)
	data, err = raw.Decode()
	require.NoError(sim.t, err)
	e := sim.state.Next(data, sim.now)
	sim.state.Apply(e)
	sim.log = append(sim.log, e)
	sim.printEvent(e)

	tool := loop.ToolOf(&sim.state, sim.agent, e.Tool())
	if sim.state.Handoff == e.Sequence.Number || e.Type() == events.TypeToolCall && !tool.InLoop && !tool.Client {
		sim.deliver(e, 1)
	}
}

func (sim *simulator) deliver(e events.Event, count uint64) {
	claim := events.Claim{Delivery: count, Holder: fmt.Sprint(e.Sequence.Number, "-", count)}
	d := &delivery{event: e, count: count, in: loop.Input{Handoff: e.Sequence.Number, Claim: claim}}
	d.in.HasAnswerHook, d.in.HasCheckHook = slices.Contains(sim.hooks, "answer"), slices.Contains(sim.hooks, "check")
	if call, ok := e.Data.(events.ToolCall); ok {
		tool, _ := sim.agent.Tool(call.Name)
		d.call = loop.CallInput{CallID: call.CallID, Event: e.Sequence.Number, Idempotent: tool.Idempotent, Claim: claim}
		if tool.Async {
			d.call.Job = &loop.Job{TokenHash: loop.HashToken(claim.Holder), Timeout: tool.Timeout}
		}
	}
	sim.deliveries = append(sim.deliveries, d)
}

func (sim *simulator) redeliver(killed bool) {
	held := sim.deliveries
	if killed {
		sim.deliveries = nil
	}
	for i, d := range held {
		if !slices.ContainsFunc(held[i+1:], func(later *delivery) bool { return later.event.Sequence == d.event.Sequence }) {
			sim.deliver(d.event, d.count+1)
		}
	}
}

// runUntilBlocked moves the deliveries, oldest first, until all that are left wait for the scenario.
func (sim *simulator) runUntilBlocked() {
	for range 1000 {
		i := slices.IndexFunc(sim.deliveries, func(d *delivery) bool { return d.pending == nil })
		if i < 0 {
			return
		}
		if ended := sim.move(sim.deliveries[i]); ended {
			sim.deliveries = slices.Delete(sim.deliveries, i, i+1)
		}
	}
	sim.t.Fatal("the run goes on for ever")
}

// move makes and carries out one decision, and reports whether that ends the delivery.
func (sim *simulator) move(d *delivery) (ended bool) {
	s, in := &sim.state, &d.in
	in.Now, d.call.Now = sim.now, sim.now
	var next loop.Decision
	if d.call.CallID != "" {
		next = loop.DecideCall(s, loop.LimitState(s, d.call, sim.history))
	} else {
		next = loop.Decide(s, *in)
	}
	sim.printDecision(next)

	switch next := next.(type) {
	case loop.Append:
		sim.append(next.Data)
	case loop.LoadAgent:
		in.Agent = sim.agent
	case loop.LoadHistory:
		in.History = sim.history
	case loop.LoadPartial:
		in.Partial = &loop.Partial{For: next, Text: sim.streamed[next.Follows]}
		if in.Partial.Text != "" {
			in.Partial.Usage = loop.CancelledUsage(s, sim.agent, sim.history, in.Partial.Text)
		}
	case loop.ReadInstructions:
		in.Instructions = &sim.instructions
	case loop.PlanSkills:
		plan := loop.NewSkillPlan(s, sim.skills, sim.agent, func(string) bool { return true })
		if plan.Matched != nil {
			plan.Loaded, plan.Err = plan.Enabled.Instructions(plan.Matched.ID, sim.agent.MaxLoadBytes)
		}
		in.SkillPlan = plan
	case loop.UseSkillTool:
		require.Equal(sim.t, skills.LoadToolName, next.Call.Name, "scenarios have no other skill tool")
		result := &loop.SkillResult{CallID: next.Call.CallID}
		enabled := sim.skills.Filter(func(id string) bool { return slices.Contains(next.Enabled, id) })
		result.Skill, result.Output, result.Err = enabled.CallLoadTool(next.Call.Arguments, next.Access, next.MaxBytes)
		in.SkillResult = result
	case loop.FindApprovalWarnings:
		in.ApprovalWarnings = &loop.ApprovalWarnings{CallID: next.CallID, Texts: []string{sim.warnings[next.Name]}}
	case loop.ReadSteering:
		in.Steering = &loop.Steering{For: next, Prompts: sim.inbox[next.After:]}
	case loop.CheckWatches:
		if sim.stale[next.CallID] != "" {
			sim.withdraw(next.CallID)
		}
		in.WatchCheck = loop.WatchCheck{CallID: next.CallID, At: sim.now}
		d.call.WatchCheck = in.WatchCheck
	case loop.ReserveRate:
		at := slices.MaxFunc([]time.Time{sim.now, sim.nextFree[next.Model.Provider]}, time.Time.Compare)
		sim.nextFree[next.Model.Provider] = at.Add(loop.RateInterval(next.Model.RequestsPerMinute))
		in.Reservation = &loop.Reservation{For: next, At: at}
	case loop.CallModel:
		require.NoError(sim.t, keeltest.CheckHistory(next.Request.Messages))
		d.pending = next
	case loop.CallTool, loop.AnswerPrompt, loop.CheckAnswer:
		d.pending = next
	case loop.Park:
		for _, timer := range next.Timers {
			sim.timers[timer.Number] = timer.At
		}
		return true
	case loop.Finish:
		sim.checkLog()
		return true
	case loop.Ack, loop.Yield, loop.TakeTicket:
		return true
	default:
		sim.t.Fatalf("the simulator cannot carry out %T", next)
	}
	return false
}

// signal carries out a decision that is made outside any hand-off.
func (sim *simulator) signal(decide func(*loop.State) loop.Decision) {
	next := decide(&sim.state)
	sim.printDecision(next)
	if next, ok := next.(loop.Append); ok {
		sim.append(next.Data)
	}
}

func (sim *simulator) withdraw(callID string) {
	result := loop.Withdrawal(callID, sim.stale[callID])
	sim.signal(func(s *loop.State) loop.Decision {
		return loop.DecideWithdrawal(s, sim.agent, result, sim.agent.MaxToolOutput)
	})
}

// find returns the latest delivery that waits for a tool call, or for the model if callID is "".
// A count that is not 0 asks for that delivery of its message.
func (sim *simulator) find(callID string, count int) *delivery {
	for _, d := range slices.Backward(sim.deliveries) {
		if d.call.CallID == callID && (count == 0 || d.count == uint64(count)) {
			return d
		}
	}
	return nil
}

// modelCall is find for a model call that must be in flight.
func (sim *simulator) modelCall(count int) *delivery {
	d := sim.find("", count)
	require.NotNil(sim.t, d, "no such call is in flight")
	return d
}

func (sim *simulator) endModelCall(count int, response events.LLMResponse, err error) {
	d := sim.modelCall(count)
	sim.held = response.Text
	d.in.Outcome, d.pending = &loop.ModelOutcome{Call: d.pending.(loop.CallModel), Response: response, Err: err}, nil
}

func (sim *simulator) endHooks(input string, refuse bool) {
	d, out := sim.modelCall(0), &loop.HookOutcome{Text: input}
	if refuse {
		out = &loop.HookOutcome{Refused: input}
	}
	if check, ok := d.pending.(loop.CheckAnswer); ok {
		out.For, out.Original = check, sim.held
	}
	d.in.HookOutcome, d.pending = out, nil
}

// endCall gives a result to a running tool, or else to a sub-agent's call or a wait.
func (sim *simulator) endCall(count int, result events.ToolResult) {
	require.NotEmpty(sim.t, result.CallID, "name the call")
	if d := sim.find(result.CallID, count); d != nil {
		d.call.Result, d.pending = new(d.pending.(loop.CallTool).Result(result.Status, result.Output)), nil
		return
	}
	sim.signal(func(s *loop.State) loop.Decision { return loop.DecideResult(s, result, sim.agent.MaxToolOutput) })
}

// pauseCall has a running tool acknowledge its job, or ask a question.
func (sim *simulator) pauseCall(callID, question string) {
	d := sim.find(callID, 0)
	running := d.pending.(loop.CallTool)
	d.call.Request, d.pending = new(running.Question(events.Question{Text: question}, "state")), nil
	if d.call.Job != nil {
		d.call.Request = new(running.JobBegun(d.call.Job.Timeout))
	}
}

// pass moves the clock, and stops it at each timer on the way.
func (sim *simulator) pass(d time.Duration) {
	until := sim.now.Add(d)
	for len(sim.timers) > 0 {
		number := slices.MinFunc(slices.Sorted(maps.Keys(sim.timers)), func(a, b int) int { return sim.timers[a].Compare(sim.timers[b]) })
		if sim.timers[number].After(until) {
			break
		}
		sim.now = sim.timers[number]
		delete(sim.timers, number)
		sim.signal(func(s *loop.State) loop.Decision { return loop.DecideTimer(s, number) })
		sim.runUntilBlocked()
	}
	sim.now = until
}

func (sim *simulator) checkLog() {
	if sim.state.HasGaps {
		return // A damaged log is neither.
	}
	require.NoError(sim.t, sim.log.Check(), "the log is well formed")
	require.NoError(sim.t, loop.Verify(sim.recording()), "the log can be verified")
	checkRerunRepeats(sim.t, "the run", sim.recording())
}

// recording returns the run so far with its session and its agent, as the client records one.
func (sim *simulator) recording() []events.Event {
	recording := slices.Clone(sim.log)
	for i, e := range recording {
		switch d := e.Data.(type) {
		case events.RunStarted:
			d.View = sim.history
			recording[i].Data = d
		case events.HookResult:
			d.Agent = &sim.agent.AgentSpec
			recording[i].Data = d
		case events.StepStart:
			d.Agent = &sim.agent.AgentSpec
			recording[i].Data = d
		}
	}
	return recording
}

// printEvent shows what a reader needs of an event. One of a type that is not listed shows its JSON.
func (sim *simulator) printEvent(e events.Event) {
	var words []string
	switch d := e.Data.(type) {
	case events.RunStarted:
		words = []string{quoted("", d.Input)}
	case events.RunSteered:
		words = []string{quoted("", d.Input)}
	case events.SkillIndexed:
		words = d.Enabled
	case events.SkillMatched:
		words = []string{d.ID, "by=" + d.By}
	case events.SkillLoaded:
		words = []string{d.ID}
	case events.StepStart:
		words = []string{d.Model, quoted("repair=", d.Repair)}
	case events.LLMRetry:
		words = []string{d.Model, fmt.Sprint("attempt=", d.Attempt), repairIn(d.Failure), quoted("", d.Error)}
	case events.LLMResponse:
		words = []string{quoted("", d.Text)}
		for _, c := range d.ToolCalls {
			words = append(words, c.CallID+":"+c.Name)
		}
	case events.HookResult:
		words = []string{string(d.Verdict), quoted("", d.Text), quoted("reason=", d.Reason)}
	case events.ContextCompacted:
		words = []string{string(d.Strategy), d.Model, fmt.Sprint("kept=", d.Kept), quoted("", d.Summary)}
	case events.TimerSet:
		words = []string{at("until=", d.Until), quoted("", d.Reason)}
	case events.ApprovalRequested:
		words = []string{d.CallID, d.Name, string(d.Arguments), quoted("reason=", d.Reason), at("expires=", d.Expires)}
		if d.Self {
			words = append(words, "self")
		}
	case events.ApprovalResolved:
		words = []string{d.CallID, fmt.Sprint("approved=", d.Approved), "by=" + d.By, quoted("", d.Reason)}
	case events.ToolCall:
		words = []string{d.CallID, d.Name, string(d.Arguments), at("until=", d.Until)}
		if d.Budget.Tokens > 0 {
			words = append(words, fmt.Sprint("tokens=", d.Budget.Tokens))
		}
	case events.AnswerRequested:
		words = []string{d.CallID, string(d.Kind), quoted("", d.Text), at("expires=", d.Expires)}
	case events.AnswerGiven:
		words = []string{d.CallID, quoted("", d.Output), quoted("error=", d.Error)}
	case events.ToolStart:
		words = []string{d.CallID, fmt.Sprint("delivery=", d.Delivery)}
	case events.ToolResult:
		words = []string{d.CallID, string(d.Status), quoted("", d.Output)}
	case events.CancelRequested:
		words = []string{"by=" + d.By, quoted("", d.Reason)}
	case events.StepEnd:
		words = []string{quoted("partial=", d.Partial), quoted("error=", cmp.Or(d.Error, &events.Error{}).Message)}
	case events.RunEnded:
		words = []string{string(d.Status), d.Spent, string(d.Result), quoted("error=", cmp.Or(d.Error, &events.Error{}).Message)}
		if d.UnknownCalls > 0 {
			words = append(words, fmt.Sprint("unknown_calls=", d.UnknownCalls))
		}
	case events.TimerFired:
	default:
		raw, err := events.Encode(d)
		require.NoError(sim.t, err)
		words = []string{string(raw.JSON)}
	}
	sim.println(append([]string{fmt.Sprint(e.Sequence.Number), string(e.Type())}, words...)...)
}

func repairIn(f *events.Failure) string {
	if f == nil || f.Repair == nil || f.Repair.Action == "" {
		return ""
	}
	return "repair=" + string(f.Repair.Action)
}

// printDecision leaves out appends, which show as events, acknowledgements, and the loading of inputs.
func (sim *simulator) printDecision(d loop.Decision) {
	switch d := d.(type) {
	case loop.CallModel:
		what := fmt.Sprint("messages=", len(d.Request.Messages))
		if d.Request.Compaction {
			what = "for a summary"
		} else if d.IsInternal() {
			what = "for a probe"
		}
		sim.println("-> call model", d.Model.Name(), what)
	case loop.CallTool:
		call := d.Result(events.ToolOK, "")
		sim.println("-> run tool", call.CallID, call.Name)
	case loop.Park:
		words := []string{"-> park"}
		for _, timer := range d.Timers {
			words = append(words, at("timer=", timer.At))
		}
		for _, wait := range d.Waits {
			words = append(words, "wait="+wait.Subject)
			if wait.Requires != nil {
				requires, err := text.JSON(wait.Requires)
				require.NoError(sim.t, err)
				words = append(words, "requires="+string(requires))
			}
		}
		for _, watch := range d.Watches {
			words = append(words, "watch="+watch.Event)
		}
		for _, child := range d.Children {
			verb := "start="
			if child.Data.(events.RunStarted).Cancelled != nil {
				verb = "cancel="
			}
			words = append(words, verb+child.Agent, quoted("for=", child.Data.(events.RunStarted).Caller.String()))
		}
		sim.println(words...)
	case loop.CheckWatches:
		sim.println("-> check void_on", d.CallID)
	case loop.AnswerPrompt:
		sim.println("-> ask hooks for an answer")
	case loop.CheckAnswer:
		sim.println("-> have hooks check", quoted("", sim.held))
	case loop.TakeTicket:
		sim.println("-> take a ticket")
	case loop.HoldTicket:
		sim.println("-> hold the ticket")
	case loop.Finish:
		sim.println("-> finish")
	case loop.Yield:
		sim.println("-> yield")
	case loop.Refuse:
		sim.println("-> refuse:", string(d.Reason))
	}
}

func (sim *simulator) printRequest(req providers.Request) {
	for _, part := range req.System {
		sim.println("system:", quoted("", part))
	}
	tools := []string{"tools:"}
	for _, tool := range req.Tools {
		tools = append(tools, tool.Name)
	}
	sim.println(tools...)
	for _, m := range req.Messages {
		words := []string{string(m.Role) + ":", m.CallID, quoted("", m.Text)}
		for _, c := range m.ToolCalls {
			words = append(words, c.CallID+":"+c.Name)
		}
		sim.println(words...)
	}
}

func (sim *simulator) println(words ...string) {
	fmt.Fprintln(&sim.out, strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), " "))
}

// quoted and at return "" for a zero value.
func quoted(label, s string) string {
	if s == "" {
		return ""
	}
	return fmt.Sprintf("%s%q", label, text.Excerpt(s, 240))
}

func at(label string, t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return label + t.Sub(epoch).Round(time.Millisecond).String()
}
