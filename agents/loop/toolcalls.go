package loop

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
)

// decideToolCalls moves each of the step's calls as far as the loop can, and ends the step
// when all have a result. The loop only dispatches a call, by appending tool.call. The tool
// runs in the worker that is delivered that event: see [DecideCall].
func decideToolCalls(s *State, in Input) Decision {
	for _, c := range s.step.calls {
		if next := advanceCall(s, in, c); next != nil {
			return next
		}
	}
	if slices.ContainsFunc(s.step.calls, call.isOpen) {
		return parkCalls(s)
	}
	return endStep(s)
}

// advanceCall returns a call's next move, or nil if it has ended or waits for something else.
func advanceCall(s *State, in Input, c call) Decision {
	tool := ToolOf(s, in.Agent, c.Name)
	isTodo := tool.InLoop && c.Name == todoTool
	switch {
	case c.result != nil, c.awaitsApproval():
		return nil
	case c.dispatched != nil && IsSkillTool(tool):
		return endSkillCall(s, in, c)
	case c.dispatched != nil && !isTodo:
		return advanceAnswer(in.Agent, tool, c) // Or else a tool's worker, a timer, an event or a sub-agent will end it.
	case in.History == nil:
		return LoadHistory{}
	case c.dispatched != nil:
		return appendResult(in.Agent, c.todo(s.changes.currentPlan(in.History)))
	case c.verdict == nil:
		return admitCall(s, in, tool, c)
	case c.verdict.Approved:
		if startsAtDispatch(tool) && c.isVoidable() && !in.WatchCheck.covers(c, in.Now) {
			return CheckWatches{c.CallID, watchesOf(s, c)}
		}
		return dispatchCall(s, in, tool, c, c.approvedArguments())
	default:
		return appendResult(in.Agent, c.denied())
	}
}

// appendResult appends a result that the loop made itself, cut to max_tool_output.
func appendResult(agent *PinnedAgent, result events.ToolResult) Decision {
	result.Output = text.Cut(result.Output, agent.MaxToolOutput)
	return Append{result}
}

// admitCall takes a new call through permissions, coercion, middleware, its schema, its
// bound arguments, its warnings and the rules for approval, in that order.
func admitCall(s *State, in Input, tool events.ToolSpec, c call) Decision {
	if status, why := refusal(s, in.Agent, c.ToolCall); why != "" {
		return appendResult(in.Agent, c.newResult(status, why))
	}
	c.Arguments = in.Agent.coerce(tool, c.Arguments)
	r := in.Rewritten
	switch {
	case c.rewritten != nil && c.rewritten.Refused != "":
		return appendResult(in.Agent, c.newResult(events.ToolDenied, "The call was refused: "+c.rewritten.Refused))
	case c.rewritten != nil, !in.HasRewriter:
	case r == nil || r.CallID != c.CallID:
		return RewriteArguments{c.ToolCall}
	case !bytes.Equal(r.Arguments, c.Arguments):
		return Append{*r}
	}
	vars := callVars(s, in.History)
	arguments, err := in.Agent.finalArguments(tool, c.proposed(), vars)
	if err != nil {
		return appendResult(in.Agent, c.newResult(events.ToolError, "The call did not run: "+err.Error()))
	}
	others, forbidden := toolsActedAs(s, in.Agent, tool, arguments)
	if forbidden != "" {
		return appendResult(in.Agent, c.newResult(events.ToolDenied, forbidden))
	}
	if next := answerFromOriginal(s, in, tool, c, arguments); next != nil {
		return next
	}
	for _, other := range others {
		tool.Idempotent = tool.Idempotent && other.Idempotent // So that a fork holds this call as it would the other's.
	}
	var warnings []string
	if find := warningsToFind(s, tool, c, arguments); find != nil {
		if in.ApprovalWarnings == nil || in.ApprovalWarnings.CallID != c.CallID {
			return *find
		}
		warnings = in.ApprovalWarnings.Texts
	}
	vars["args"] = arguments
	final := events.ToolCall{CallID: c.CallID, Name: c.Name, Arguments: arguments}
	request, byRule := in.Agent.approvalFor(tool, final, vars, in.Now)
	for _, other := range others {
		switch byOthers, waits := in.Agent.approvalFor(other, final, vars, in.Now); {
		case !waits:
		case byRule:
			request.Self = request.Self && byOthers.Self
		default:
			request, byRule = byOthers, true
			request.Reason = strings.TrimSuffix("it does the work of "+other.Name+"; "+request.Reason, "; ")
		}
	}
	if len(others) > 0 {
		request.ActsAs = toolNames(others)
	}
	heldAnyway := len(warnings) > 0 || heldByFork(s, tool)
	if byRule || heldAnyway {
		request.Self = request.Self && !heldAnyway
		request.VoidOn, err = voidCondition(in.Agent.addVoidOn(nil, append(others, tool), vars), vars)
		if err != nil {
			return appendResult(in.Agent, c.newResult(events.ToolError, "The call did not run: "+err.Error()))
		}
		return Append{withWarnings(request, warnings)}
	}
	return dispatchCall(s, in, tool, c, arguments)
}

// refusal says why the model may not make a call, in words that let it do better.
func refusal(s *State, agent *PinnedAgent, c events.ToolCall) (events.ToolStatus, string) {
	offered := toolNames(offeredTools(s, agent))
	tool := ToolOf(s, agent, c.Name)
	_, isWrapped := agent.unwrap(c.RawArguments)
	switch {
	case tool.Name == "" && !slices.Contains(agent.Denied, c.Name):
		for _, prefix := range slices.Sorted(maps.Keys(agent.DownServers)) {
			if strings.HasPrefix(c.Name, prefix) {
				return events.ToolError, fmt.Sprintf("There is no tool %q now: its MCP server, %s, is down.", text.Excerpt(c.Name, 80), agent.DownServers[prefix])
			}
		}
		return events.ToolError, fmt.Sprintf("There is no tool %q; %s", text.Excerpt(c.Name, 80), text.Hint(c.Name, offered))
	case isSubagent(tool) && s.depth() == maxDepth:
		return events.ToolDenied, fmt.Sprintf("Sub-agents go only to a depth of %d. Do the task yourself.", maxDepth)
	case !slices.Contains(offered, c.Name):
		return events.ToolDenied, fmt.Sprintf("You are not permitted to use the tool %s.", c.Name)
	case c.RawArguments != "" && !isWrapped:
		return events.ToolError, "The call did not run: its arguments are not a JSON object. You wrote: " + text.Excerpt(c.RawArguments, 500)
	}
	return "", ""
}

// toolsActedAs returns the other tools whose work a call does, by [events.ToolSpec.ActsAs]. If the run may not
// use one of them, forbidden says so.
func toolsActedAs(s *State, agent *PinnedAgent, tool events.ToolSpec, arguments json.RawMessage) (others []events.ToolSpec, forbidden string) {
	if len(tool.ActsAs) == 0 {
		return nil, ""
	}
	var given map[string]any
	_ = json.Unmarshal(arguments, &given) // They have been validated.
	for _, argument := range slices.Sorted(maps.Keys(tool.ActsAs)) {
		if value := given[argument]; value == nil || value == "" {
			continue
		}
		name := tool.ActsAs[argument]
		other, _ := agent.Tool(name)
		// A configured tool that shadows a built-in one has rules of its own, which grant nothing here.
		if !slices.Contains(toolNames(offeredTools(s, agent)), name) || other.OnHost != tool.OnHost {
			return nil, fmt.Sprintf("You are not permitted to use the tool %s, and so not %s with %s either.", name, tool.Name, argument)
		}
		others = append(others, other)
	}
	return others, ""
}

// offeredTools is the agent's tools, less those that the prompt, the matched skill or the depth rules out, and then the prompt's own.
func offeredTools(s *State, agent *PinnedAgent) []events.ToolSpec {
	bySkill := cmp.Or(s.skills.matched, &events.SkillMatched{}).Tools
	offered := slices.DeleteFunc(slices.Clone(agent.Tools), func(t events.ToolSpec) bool {
		if IsSkillTool(t) {
			return s.skills.indexed == nil || len(s.skills.indexed.Enabled) == 0
		}
		leftOutOf := func(patterns []string) bool { return patterns != nil && !text.MatchesAny(patterns, t.Name) }
		return leftOutOf(s.Started.Tools) || leftOutOf(bySkill) || isSubagent(t) && s.depth() == maxDepth
	})
	return withClientTools(s, offered)
}

func toolNames(tools []events.ToolSpec) []string {
	names := make([]string, len(tools))
	for i, tool := range tools {
		names[i] = tool.Name
	}
	return names
}

// callVars is what bound arguments and the rules for approval may read.
func callVars(s *State, history *events.View) expr.Vars {
	return expr.Vars{"state": s.SessionState(history), "session": expr.String(s.First.Session), "caller": callerVar(s.First.Owner)}
}

// warningsToFind returns nil if nothing outside the agent's rules can make a call need approval.
func warningsToFind(s *State, tool events.ToolSpec, c call, arguments json.RawMessage) *FindApprovalWarnings {
	find := FindApprovalWarnings{ToolCall: c.ToolCall, Final: arguments, Guarded: tool.Guarded, Since: s.step.responded}
	if heldByFork(s, tool) {
		find.ForkOf = s.lineage().ForkOf
	}
	if hasEffects(tool) {
		find.Unfinished = s.lineage().Unfinished
	}
	if !find.Guarded && find.ForkOf == "" && len(find.Unfinished) == 0 {
		return nil
	}
	return &find
}

// withWarnings adds warnings to a request, and to its reason, so that a client that shows only the reason hides none.
func withWarnings(request events.ApprovalRequested, warnings []string) events.ApprovalRequested {
	reasons := slices.Clone(warnings)
	if request.Reason != "" {
		reasons = append(reasons, request.Reason)
	}
	request.Reason, request.Warnings = strings.Join(reasons, "; "), warnings
	return request
}

// FinalCall returns a call of the latest step with the arguments that its tool would get.
// It fails if there is no such call or tool, or the arguments are invalid.
func FinalCall(s *State, agent *PinnedAgent, history *events.View, callID string) (events.ToolCall, error) {
	c := s.step.call(callID)
	if c == nil {
		return events.ToolCall{}, fmt.Errorf("the run's latest step has no call %s", text.Line(callID, 80))
	}
	tool, exists := agent.Tool(c.Name)
	if !exists {
		return events.ToolCall{}, fmt.Errorf("the run's agent has no tool %s", text.Line(c.Name, 80))
	}
	coerced := *c
	coerced.Arguments = agent.coerce(tool, c.Arguments)
	arguments, err := agent.finalArguments(tool, coerced.proposed(), callVars(s, history))
	return events.ToolCall{CallID: c.CallID, Name: c.Name, Arguments: arguments}, err
}

// dispatchCall appends the tool.call that lets a call run, with all that a wait or a sub-agent needs.
func dispatchCall(s *State, in Input, tool events.ToolSpec, c call, arguments json.RawMessage) Decision {
	dispatched := events.ToolCall{CallID: c.CallID, Name: c.Name, Arguments: arguments, Client: tool.Client}
	switch {
	case tool.InLoop && c.Name == sleepTool:
		dispatched.Until = sleepUntil(arguments, in.Now)
	case tool.InLoop && c.Name == waitTool:
		var err error
		dispatched, err = prepareWait(dispatched, in.Agent.WaitOn, in.Now)
		if err == nil {
			dispatched.Requires, err = waitCondition(in.Agent.WaitFilters, dispatched.Awaits, callVars(s, in.History))
		}
		if err != nil {
			return appendResult(in.Agent, c.newResult(events.ToolError, "The call did not run: "+err.Error()))
		}
	case isSubagent(tool) && exhaustedLimit(s, in.Agent) != "":
		return Append{c.newResult(events.ToolError, "The call did not run: the budget is spent.")}
	case isSubagent(tool):
		dispatched.ChildRun, dispatched.Budget = events.ChildOf(s.First.Ref, dispatched).Run, subagentBudget(s, in.Agent)
	}
	return Append{dispatched}
}

// parkCalls lists what must be in place for the open calls to end without the loop.
func parkCalls(s *State) Decision {
	var p Park
	for _, c := range s.step.calls {
		if due := c.deadline(); !due.IsZero() {
			p.Timers = append(p.Timers, Timer{Number: c.event, At: due})
		}
		switch {
		case c.awaitsApproval():
			p.Watches = append(p.Watches, watchesOf(s, c)...)
		case !c.isRunning():
		case c.dispatched.ChildRun != "":
			p.Children = append(p.Children, childStart(s, *c.dispatched))
		case c.dispatched.Awaits != "":
			p.Waits = append(p.Waits, waitOf(s, c))
		}
	}
	return p
}

// CallInput is what the worker that was delivered a tool.call knows that the log does not.
type CallInput struct {
	CallID string
	// Event, unless it is 0, is the number of the tool.call. A call whose tool asks questions has several.
	Event      int
	Idempotent bool
	// Job is set for a long job.
	Job *Job
	// Claim identifies this delivery.
	Claim events.Claim
	// Unserved, if set, says why no process can run the tool.
	Unserved string
	// Now and WatchCheck, which answers [CheckWatches], matter only for an approval with a void_on.
	Now        time.Time
	WatchCheck WatchCheck
	// Result answers [CallTool]. Request does so instead if the call now waits for an answer.
	Result  *events.ToolResult
	Request *events.AnswerRequested
}

// SetOutcome sets Result or Request.
func (in *CallInput) SetOutcome(outcome events.Data) {
	switch d := outcome.(type) {
	case events.ToolResult:
		in.Result = &d
	case events.AnswerRequested:
		in.Request = &d
	}
}

// DecideCall says what the worker that was delivered a tool.call does next: [Append],
// [CheckWatches], [CallTool], [Ack] or [Yield].
//
// An idempotent tool is simply run again after a crash. Any other runs at most once: its
// delivery first appends tool.start, and a later delivery that finds one with no result
// logs that the outcome is unknown.
func DecideCall(s *State, in CallInput) Decision {
	c := s.step.call(in.CallID)
	switch {
	case c == nil || !c.isWithTool(in.Event):
		return Ack{}
	case in.Result != nil:
		return Append{*in.Result}
	case s.Cancel != nil:
		return Ack{} // The loop closes the call.
	case in.Request != nil:
		return Append{*in.Request}
	case c.claim == nil && in.Unserved != "":
		return Append{c.interrupted(in.Unserved)}
	case c.isVoidable() && !in.WatchCheck.covers(*c, in.Now):
		return CheckWatches{c.CallID, watchesOf(s, *c)}
	case in.Job != nil:
		return decideJob(*c, in)
	case in.Idempotent && c.isVoidable():
		return markStart(*c, in.Claim)
	case in.Idempotent:
		return CallTool{*c}
	case c.claim == nil:
		return Append{events.ToolStart{CallID: c.CallID, Name: c.Name, Claim: in.Claim}}
	case *c.claim == in.Claim:
		return CallTool{*c}
	case c.claim.Delivery > in.Claim.Delivery:
		return Yield{}
	default:
		return Append{c.interrupted("the worker that ran it stopped")}
	}
}

// OpenCall returns [CallTool] if the tool.call with a number still needs its tool's worker, and
// otherwise [Ack]. It only lets a worker prepare: [DecideCall] says whether the tool may run.
func OpenCall(s *State, callID string, event int) Decision {
	c := s.step.call(callID)
	if c == nil || !c.isWithTool(event) || s.Cancel != nil {
		return Ack{}
	}
	return CallTool{*c}
}

// isWithTool reports whether a call is for the worker of the tool.call with a number, or of any if that is 0.
func (c call) isWithTool(event int) bool {
	return c.result == nil && !c.hasLeftTool() && (event == 0 || event == c.dispatchEvent)
}

// Result returns a result for the call.
func (d CallTool) Result(status events.ToolStatus, output string) events.ToolResult {
	return d.call.newResult(status, output)
}

// Interrupted returns the result for a call that was not seen to end. Its status is unknown
// if the tool is not idempotent.
func (d CallTool) Interrupted(why string) events.ToolResult { return d.call.interrupted(why) }

// ClaimedAfter reports whether the call was begun by a later delivery than the one with a count.
func (d CallTool) ClaimedAfter(delivery uint64) bool {
	return d.call.claim != nil && d.call.claim.Delivery > delivery
}

// ApprovedWarnings returns the warnings that a person read before approving the call.
func (d CallTool) ApprovedWarnings() []string {
	if c := d.call; c.approval != nil && c.verdict != nil && c.verdict.Approved {
		return c.approval.Warnings
	}
	return nil
}
