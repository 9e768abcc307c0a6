package agents

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
)

// condition compiles a rule's when. It returns nil for a rule that always holds.
func condition(rule events.Approval) (*expr.Expr, error) {
	if strings.TrimSpace(rule.When) == "" {
		return nil, nil
	}
	return expr.Compile(rule.When, "args", "state", "session")
}

// approvalFor returns the request for a call, and whether a rule makes it wait.
func (p *pinned) approvalFor(tool events.ToolSpec, c events.ToolCall, vars expr.Vars, now time.Time) (events.ApprovalRequested, bool) {
	plain := events.ApprovalRequested{CallID: c.CallID, Name: c.Name, Arguments: c.Arguments}
	for i, rule := range tool.Approve {
		request := plain
		request.Reason = rule.When
		if when := p.compiled[tool.Name].when[i]; when != nil {
			holds, err := when.Bool(vars)
			if err != nil {
				request.Reason = "the condition could not be evaluated: " + err.Error()
			} else if !holds {
				continue
			}
		}
		if rule.Timeout > 0 {
			request.Expires = now.Add(rule.Timeout)
		}
		return request, true
	}
	return plain, false
}

// withWarnings also puts them in the reason, so that a client that shows only that tells the person all.
func withWarnings(request events.ApprovalRequested, warnings []string) events.ApprovalRequested {
	reasons := slices.Clone(warnings)
	if request.Reason != "" {
		reasons = append(reasons, request.Reason)
	}
	request.Reason, request.Warnings = strings.Join(reasons, "; "), warnings
	return request
}

// approvedWarnings is those that a person read before approving the call.
func (c call) approvedWarnings() []string {
	if c.request == nil || c.answer == nil || !c.answer.Approved {
		return nil
	}
	return c.request.Warnings
}

func (c call) awaitsApproval() bool { return c.request != nil && c.answer == nil && c.result == nil }

func (c call) expiredBy(now time.Time) bool {
	return !c.request.Expires.IsZero() && now.After(c.request.Expires)
}

// answerable returns the ids of the calls that take an answer now.
func (s *state) answerable(now time.Time) []string {
	var open []string
	for _, c := range s.step.calls {
		if c.awaitsApproval() && !c.expiredBy(now) && s.cancel == nil {
			open = append(open, c.CallID)
		}
	}
	return open
}

// decideAnswer says what follows from a person's answer. One with no call was
// meant for none in particular.
func (s *state) decideAnswer(answer events.ApprovalResolved, now time.Time) decision {
	switch open := s.answerable(now); {
	case slices.Contains(s.answers, answer.Request):
		return rest{} // Another worker heard the same request.
	case answer.CallID == "" && len(open) > 1:
		return refuse{fmt.Errorf("%w: several calls are waiting; name one of %s", bus.ErrBadControl, strings.Join(open, ", "))}
	case answer.CallID == "":
		return refuse{fmt.Errorf("the run is %w", bus.ErrNotWaiting)}
	case !slices.Contains(open, answer.CallID):
		why := "the run has no such call"
		if slices.Contains(s.callIDs, answer.CallID) {
			why = "it was answered already, has expired, or needed none"
		}
		return refuse{fmt.Errorf("the call %s is %w: %s", text.Line(answer.CallID, 80), bus.ErrNotWaiting, why)}
	}
	return write{answer}
}

// denied is the result of a call that a person, or the clock, refused.
func (c call) denied() events.ToolResult {
	output := "The call was not approved, and did not run."
	if c.answer.Reason != "" {
		output += " The reason: " + c.answer.Reason
	}
	return c.ends(events.ToolDenied, output)
}
