package agents

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// Error is a mistake in an [Agent], as [Catalog.Add] reports it.
type Error struct {
	Agent string
	// Field is the field's path in keel.yaml, such as "permissions.tools". It is
	// empty if the name is at fault.
	Field string
	Err   error
}

func (e *Error) Error() string { return fmt.Sprintf("the agent %s: %s: %v", e.Agent, e.Field, e.Err) }

func (e *Error) Unwrap() error { return e.Err }

// check returns the mistakes in an agent that is one of all.
func (c *Catalog) check(a Agent, all map[string]Agent) (errs []error) {
	field := func(name string, err error) {
		if err != nil {
			errs = append(errs, &Error{Agent: a.Name, Field: name, Err: err})
		}
	}
	field("", bus.CheckAgent(a.Name))
	field("permissions.tools", checkRule(a.Permissions.Tools))
	field("permissions.skills", checkRule(a.Permissions.Skills))
	field("permissions.mcps", checkRule(a.Permissions.MCPs))
	field("permissions.subagents", cmp.Or(checkRule(a.Permissions.Subagents), checkSubagents(a, all)))
	field("when_busy", oneOf(a.WhenBusy, Queue, Reject, Interrupt, Steer))
	field("memory.strategy", oneOf(a.Memory.Strategy, events.Summarize, events.Trim, events.Handoff))
	if t := a.Memory.Threshold; !(t >= 0 && t <= 1) {
		field("memory.threshold", fmt.Errorf("%v is not a share of the window, such as 0.8", t))
	}
	if a.Memory.KeepMessages < 0 || a.Memory.MaxMessages < 0 {
		field("memory", errors.New("a number of messages cannot be below 0"))
	}
	field("auto_approve", checkPatterns(a.AutoApprove...))
	for _, rule := range a.Approve {
		field("approve", checkApproval(rule))
	}
	for _, entry := range a.WaitOn {
		field("wait_on", cmp.Or(bus.CheckLookalike(entry.Subject), skills.CheckWaitOn(entry)))
	}
	field("workspace", loop.CheckWorkspace(a.Workspace))
	if a.OutputSchema != nil {
		_, err := expr.CompileSchema(a.OutputSchema)
		field("output_schema", err)
	}
	if a.ImageModel != "" {
		model, err := c.models.Resolve(a.ImageModel)
		field("image_model", cmp.Or(err, c.models.CheckImages(model)))
	}

	field(c.checkModels(a, all))
	return errs
}

// checkModels returns the first mistake in an agent's models, and its field. Each check
// would only repeat the failure of one before it.
func (c *Catalog) checkModels(a Agent, all map[string]Agent) (field string, err error) {
	if _, err := c.models.Resolve(a.Model); err != nil {
		return "model", err
	}
	models, err := c.modelsOf(a, "")
	if err != nil {
		return "fallback", err
	}
	if a.Memory.Model != "" {
		if err := c.checkSettings(Agent{Model: a.Memory.Model}); err != nil {
			return "memory.model", err
		}
	}
	if err := c.checkSettings(Agent{Model: a.Model, Options: a.Options}); err != nil {
		return "options", err
	}
	if err := c.checkSettings(a); err != nil {
		return "temperature", err
	}
	if a.Permissions.allowTools() {
		field = "model"
		for _, model := range models {
			if err := c.models.CheckTools(model); err != nil {
				return field, err
			}
			field = "fallback"
		}
	}
	return "budget", c.checkPrices(a, all)
}

// allowTools reports whether the permissions may give a model any tool.
func (p Permissions) allowTools() bool {
	return slices.ContainsFunc([]Rule{p.Tools, p.MCPs, p.Subagents}, func(r Rule) bool {
		return len(r.Allow) > 0 || r.Deny != nil && !slices.Contains(r.Deny, "*")
	})
}

func (c *Catalog) checkSettings(a Agent) error {
	model, err := c.ownModel(a)
	return cmp.Or(err, c.models.Check(model))
}

// checkPrices makes sure that a budget in dollars can count the agent's model and memory.model,
// and those of all its sub-agents. A fallback may lack a price, since the loop then skips it.
func (c *Catalog) checkPrices(a Agent, all map[string]Agent) error {
	if a.Budget.Dollars == 0 {
		return nil
	}
	covered := []string{a.Name}
	for i := 0; i < len(covered); i++ {
		agent := all[covered[i]]
		models, _ := c.modelsOf(agent, "") // Its own check reports a model that does not resolve.
		if len(models) > 0 {
			if err := loop.CheckPrice(models[0]); err != nil {
				return err
			}
		}
		if summarizer, err := c.models.Resolve(agent.Memory.Model); err == nil {
			if err := loop.CheckPrice(summarizer); err != nil {
				return err
			}
		}
		for _, name := range slices.Sorted(maps.Keys(all)) {
			if agent.Permissions.Subagents.Allows(name) && !slices.Contains(covered, name) {
				covered = append(covered, name)
			}
		}
	}
	return nil
}

func checkApproval(rule events.Approval) error {
	if rule.Tool == "" {
		return errors.New("each entry needs a tool")
	}
	if rule.VoidOn != (events.VoidOn{}) {
		if err := cmp.Or(bus.CheckLookalike(rule.VoidOn.Event), skills.CheckVoidOn(rule.VoidOn)); err != nil {
			return fmt.Errorf("void_on: %w", err)
		}
	}
	return cmp.Or(checkPatterns(rule.Tool), loop.CheckCondition(rule))
}

func checkSubagents(a Agent, all map[string]Agent) error {
	const longest = 64 - len(events.SubagentPrefix)
	for name := range all {
		if len(name) > longest && a.Permissions.Subagents.Allows(name) {
			return fmt.Errorf("%s is too long to be a tool's name; a sub-agent's has at most %d characters", name, longest)
		}
	}
	return nil
}

func checkRule(r Rule) error {
	if r.Allow != nil && r.Deny != nil {
		return errors.New("it has both allow and deny; keep one")
	}
	return checkPatterns(slices.Concat(r.Allow, r.Deny)...)
}

func checkPatterns(patterns ...string) error {
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" {
			return fmt.Errorf("%q is not a name or a glob pattern", pattern)
		}
	}
	return nil
}

// oneOf also accepts an empty value, which means the default.
func oneOf[T ~string](value T, choices ...T) error {
	var names []string
	for _, choice := range choices {
		names = append(names, string(choice))
		if value == choice || value == "" {
			return nil
		}
	}
	return fmt.Errorf("there is no %q; %s", text.Line(string(value), 40), text.Hint(string(value), names))
}
