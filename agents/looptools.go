package agents

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
)

// The tools that the loop does itself, besides sub-agents.
const (
	sleepTool = "sleep"
	todoTool  = "todo"
)

func sleepSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: sleepTool, InLoop: true, Idempotent: true,
		Description: "Waits for a time, from a moment to a year. Waiting costs nothing.",
		Parameters: json.RawMessage(`{"type":"object","properties":{` +
			`"ms":{"type":"integer","minimum":0,"maximum":31622400000,"description":"how long, in milliseconds"}},` +
			`"required":["ms"],"additionalProperties":false}`),
	}
}

func sleepUntil(arguments json.RawMessage, now time.Time) time.Time {
	var args struct{ MS float64 }
	_ = json.Unmarshal(arguments, &args) // They are valid against the schema.
	return now.Add(time.Duration(args.MS) * time.Millisecond)
}

func todoSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: todoTool, InLoop: true, Idempotent: true,
		Description: "Keeps your plan for this conversation. Send the whole list to replace it, or no items to read it. " +
			"At most one item may be in_progress.",
		Parameters: json.RawMessage(`{"type":"object","properties":{"items":{"type":"array","items":{"type":"object","properties":{` +
			`"text":{"type":"string","minLength":1},"status":{"type":"string","enum":["pending","in_progress","completed"]}},` +
			`"required":["text","status"],"additionalProperties":false}}},"additionalProperties":false}`),
	}
}

// todo replaces or reads the plan.
func (c call) todo(plan []events.PlanItem) events.ToolResult {
	var args struct{ Items []events.PlanItem }
	_ = json.Unmarshal(c.release.Arguments, &args) // They are valid against the schema.
	if args.Items != nil {
		plan = args.Items
	}
	shown, err := showPlan(plan)
	if err != nil {
		return c.ends(events.ToolError, "The plan is unchanged: "+err.Error()+".")
	}
	result := c.ends(events.ToolOK, shown)
	result.Plan = args.Items
	return result
}

func showPlan(plan []events.PlanItem) (string, error) {
	if len(plan) == 0 {
		return "The plan is empty.", nil
	}
	var lines []string
	inProgress := 0
	for i, item := range plan {
		if item.Status == "in_progress" {
			inProgress++
		}
		lines = append(lines, fmt.Sprintf("%d. [%s] %s", i+1, item.Status, item.Text))
	}
	if inProgress > 1 {
		return "", errors.New("at most one item may be in_progress")
	}
	return strings.Join(lines, "\n"), nil
}
