package events

import (
	"errors"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/internal/text"
)

// MaxHistory bounds the messages of a prompt's history.
const MaxHistory = 10_000

// checkHistory refuses a history that a provider would refuse, or that has what only Keel may write.
func (p Prompt) checkHistory() error {
	switch {
	case len(p.Instructions) > MaxPromptText:
		return fmt.Errorf(`the prompt's "instructions" have %d bytes and the limit is 512 KiB; shorten them`, len(p.Instructions))
	case len(p.History) > MaxHistory:
		return fmt.Errorf(`the prompt's "history" has %d messages and the limit is %d; leave out the oldest`, len(p.History), MaxHistory)
	case slices.ContainsFunc(p.History, func(m Message) bool { return m.Internal || m.Steering || m.Opaque != nil }):
		return errors.New(`a message of the prompt's "history" cannot have "internal", "steering" or "opaque"`)
	}
	if err := CheckMessages(p.History); err != nil {
		return fmt.Errorf(`in the prompt's "history", %w`, err)
	}
	return nil
}

// CheckMessages returns an error unless each message has a known role, and each call has an id, an
// object as its arguments, and its result next, in the order of the calls.
func CheckMessages(messages []Message) error {
	var due []ToolCall
	for i, m := range messages {
		switch {
		case !slices.Contains([]Role{RoleUser, RoleAssistant, RoleTool}, m.Role):
			return fmt.Errorf("there is no role %q", text.Line(string(m.Role), 40))
		case m.Role == RoleTool && len(due) > 0 && m.CallID == due[0].CallID:
			due = due[1:]
		case m.Role == RoleTool || len(due) > 0:
			return fmt.Errorf("message %d is not the result of the call before it", i+1)
		case slices.ContainsFunc(m.ToolCalls, func(c ToolCall) bool {
			return m.Role != RoleAssistant || c.CallID == "" || !isObject(c.Arguments) || text.TooDeep(c.Arguments)
		}):
			return fmt.Errorf("message %d has a call with no id, or whose arguments are no object", i+1)
		default:
			due = m.ToolCalls
		}
	}
	if len(due) > 0 {
		return fmt.Errorf("the call %s has no result", text.Line(due[0].CallID, 80))
	}
	return nil
}
