package auth

import (
	"cmp"
	"context"
	"reflect"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Prompt stores a prompt as the caller's, or as that of the caller whom an operator states.
// It returns [ErrForbidden] if the prompt sets what the caller may not, and an [*events.QuotaExceeded] past a quota.
func (c *Client) Prompt(ctx context.Context, agent string, p keel.Prompt) (events.Ref, error) {
	agent = cmp.Or(agent, keel.DefaultAgent)
	if err := c.RequireOnAgent(Converse, agent); err != nil {
		return events.Ref{}, err
	}
	if err := c.id.checkFields(p); err != nil {
		return events.Ref{}, err
	}
	switch stated := p.Caller; {
	case stated == events.Caller{}:
		p.Caller = c.id.recorded()
	case stated.Tenant == "":
		p.Caller.Tenant = c.id.Tenant
	case !c.id.reaches(agent, stated.Owner()):
		return events.Ref{}, refuse(ErrForbidden, "this operator may state only callers of the tenant %s", text.Line(c.id.Tenant, 200))
	}
	if err := cmp.Or(p.Caller.Check(), p.Caller.Owner().CheckSession(p.Session)); err != nil {
		return events.Ref{}, refuse(ErrInvalid, "%v", err)
	}
	return c.promptWithinQuotas(ctx, agent, p)
}

// checkFields refuses a prompt that sets anything but the fields that are listed here, so a new
// field is the operator's until it is added.
func (id identity) checkFields(p keel.Prompt) error {
	if id.may(Operate) {
		return nil
	}
	if loop.IsForkOrRetry(p) { // It would be exempt from max_backlog and when_busy.
		return refuse(ErrInvalid, `ids that begin with "fork:" or "retry:" are for forks and retries; give the prompt another`)
	}
	p.Text, p.ID, p.Session, p.TraceParent, p.Attachments, p.Labels = "", "", "", "", nil, nil
	p.Tools, p.Skills, p.Skill, p.OutputSchema = nil, nil, "", nil // These give no tool or skill that the agent lacks.
	p.ClientTools = nil                                            // The caller runs these itself.
	p.History, p.Follows, p.Instructions = nil, "", ""             // These have only a user's authority.
	rest := p
	rest.State, rest.Sections, rest.Model = nil, nil, ""
	if field := firstSet(rest); field != "" {
		return refuse(ErrForbidden, "only an operator may set a prompt's %q", field)
	}
	if field := firstSet(p); field != "" && !id.forUsers {
		return refuse(ErrForbidden, "a user may not set a prompt's %q, unless its key was made with --for-users", field)
	}
	return nil
}

// firstSet returns the JSON name of the first field of a prompt that is set, or "".
func firstSet(p keel.Prompt) string {
	value := reflect.ValueOf(p)
	for _, field := range promptFields {
		if !field.Anonymous && !value.FieldByIndex(field.Index).IsZero() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			return cmp.Or(name, field.Name)
		}
	}
	return ""
}

var promptFields = reflect.VisibleFields(reflect.TypeFor[keel.Prompt]())
