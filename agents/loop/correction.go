package loop

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// A person may approve a call with other arguments. Those take the same way as the model's did:
// coercion, middleware, the schema, binding, permissions, warnings and the rules for approval.

// DecideCorrection is [DecideApproval] for an answer with a correction, of which only Arguments
// need be set. It may also return [LoadAgent], [LoadHistory], [RewriteArguments] or
// [FindApprovalWarnings], which are answered in the input as for [Decide].
func DecideCorrection(s *State, in Input, answer events.ApprovalResolved) Decision {
	next := DecideApproval(s, answer, in.Now)
	switch _, open := next.(Append); {
	case !open:
		return next
	case in.Agent == nil:
		return LoadAgent{s.Spec}
	case in.History == nil:
		return LoadHistory{}
	}
	c := *s.step.call(answer.CallID)
	tool := ToolOf(s, in.Agent, c.Name)
	byUser := answer.Caller.Role == events.CallerUser
	// A user is told only of mistakes in what it wrote. Other reasons may repeat the state or a bound argument.
	refuse := func(why string) Decision {
		if byUser {
			why = "only an approver can judge a call with those arguments"
		}
		return Refuse{Reason: BadCorrection, Detail: why}
	}

	given, err := readCorrection(in.Agent, tool, answer.Correction.Arguments)
	if err != nil {
		return Refuse{Reason: BadCorrection, Detail: err.Error()}
	}
	c.Arguments = given
	proposed := given
	switch r := in.Rewritten; {
	case !in.HasRewriter:
	case r == nil:
		return RewriteArguments{c.ToolCall}
	case r.Refused != "":
		return refuse(r.Refused)
	default:
		proposed = r.Arguments
	}

	vars := callVars(s, in.History)
	final, err := in.Agent.finalArguments(tool, proposed, vars)
	if invalid := in.Agent.checkArguments(tool, given); err != nil && invalid != nil {
		return Refuse{Reason: BadCorrection, Detail: invalid.Error()}
	}
	if err != nil {
		return refuse(err.Error())
	}
	others, forbidden := toolsActedAs(s, in.Agent, tool, final)
	if forbidden != "" {
		return refuse("the run may not use a tool whose work such a call does; the model would be told: " + forbidden)
	}
	if find := warningsToFind(s, tool, c, final); find != nil {
		find.Corrected = true
		find.ForkOf = "" // The person has been warned that this is a fork, in words that depend on the arguments.
		if in.ApprovalWarnings == nil {
			return *find
		}
		unread := slices.DeleteFunc(slices.Clone(in.ApprovalWarnings.Texts), func(warning string) bool { return slices.Contains(c.approval.Warnings, warning) })
		if len(unread) > 0 {
			return refuse("such a call needs an approval of its own, because " + strings.Join(unread, "; ") + ". Deny this one, and ask for that in the reason")
		}
	}

	vars["args"] = final
	tools := slices.Concat(others, []events.ToolSpec{tool})
	for _, t := range tools {
		request, demanded := in.Agent.approvalFor(t, c.ToolCall, vars, in.Now)
		if byUser && demanded && !request.Self {
			return refuse("")
		}
	}
	asked := cmp.Or(c.approval.VoidOn, &events.VoidCondition{})
	voidOn, err := voidCondition(in.Agent.addVoidOn(asked.Events, tools, vars), vars)
	if err != nil {
		return refuse(err.Error())
	}
	answer.Correction = &events.Correction{Arguments: given, Final: final, VoidOn: voidOn}
	return Append{answer}
}

// readCorrection returns a person's arguments as if the model had written them, without any that are bound.
func readCorrection(agent *PinnedAgent, tool events.ToolSpec, arguments json.RawMessage) (json.RawMessage, error) {
	read := events.NewToolCall("", "", string(arguments))
	// Null would be read as no arguments, which is not what its sender can have meant.
	if read.RawArguments != "" || !strings.HasPrefix(strings.TrimSpace(string(arguments)), "{") {
		return nil, errors.New("they must be one JSON object, with all of the call's arguments")
	}
	if len(read.Arguments) > events.MaxPromptText {
		return nil, fmt.Errorf("they have %d bytes, and the limit is %d KiB", len(read.Arguments), events.MaxPromptText>>10)
	}
	return agent.coerce(tool, withoutKeys(read.Arguments, tool.Bind)), nil
}

// correction returns nil unless a person approved the call with other arguments.
func (c call) correction() *events.Correction {
	if c.verdict == nil || !c.verdict.Approved {
		return nil
	}
	return c.verdict.Correction
}

// approvedArguments is what the tool of an approved call gets.
func (c call) approvedArguments() json.RawMessage {
	if corrected := c.correction(); corrected != nil {
		return corrected.Final
	}
	return c.approval.Arguments
}

// maxToldCorrection bounds the corrected arguments that the model is shown.
const maxToldCorrection = 16_000

// resultMessage is an ended call's result as it enters the conversation. The model's own message
// keeps the arguments that it wrote, since providers sign it, so the result tells of a correction.
func (c call) resultMessage() events.Message {
	m := c.result.Message()
	if corrected := c.correction(); corrected != nil {
		note := "A person corrected this call when approving it. In place of yours, its arguments were: " + text.Cut(string(corrected.Arguments), maxToldCorrection)
		if c.verdict.Reason != "" {
			note += " The reason: " + text.Cut(c.verdict.Reason, maxToldCorrection)
		}
		m.Text = "[" + note + "]\n" + m.Text
	}
	return m
}

// correctionIn returns what the loop decides of a logged answer with a correction. What the tool got
// stands in for what middleware made of it.
func (r Recording) correctionIn(s *State, e events.Event, answer events.ApprovalResolved) Decision {
	return DecideCorrection(s, Input{
		Now: e.Time, Agent: r.agent, History: r.History, ApprovalWarnings: &ApprovalWarnings{},
		HasRewriter: true, Rewritten: &events.ToolRewritten{Arguments: answer.Correction.Final},
	}, answer)
}
