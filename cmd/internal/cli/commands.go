package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const keysHelp = `Enter sends the prompt. Alt-Enter, or \ and Enter, begins another line.
Up and Down bring back earlier prompts.
Ctrl-C cancels the run, or clears the line. Ctrl-D leaves.`

// command is what a line such as /model NAME does in place of being a prompt.
type command struct {
	name, argument, help string
	run                  func(ctx context.Context, argument string) error
}

func (c *chat) commands() []command {
	return []command{
		{"/model", "[NAME]", "Show the model, or switch to another", c.showOrSwitchModel},
		{"/new", "", "Begin a new conversation", c.beginAgain},
		{"/cost", "", "Show this conversation's tokens and cost", c.showCost},
		{"/compact", "", "Shorten what the model is sent of this conversation", c.compact},
		{"/help", "", "Show this help", c.showHelp},
		{"/exit", "", "Leave. The conversation is kept", func(context.Context, string) error { return io.EOF }},
	}
}

var commandWord = regexp.MustCompile(`^/[a-z]+$`)

// runCommand runs a line that is a command, and reports whether it was one. Any other line is
// a prompt, even "/etc is full", unless it has the form of a command, as a mistyped one would.
func (c *chat) runCommand(ctx context.Context, line string) (isCommand bool, err error) {
	name, argument, _ := strings.Cut(strings.TrimSpace(line), " ")
	argument = strings.TrimSpace(argument)
	if name == "/quit" {
		name = "/exit"
	}
	var names []string
	for _, command := range c.commands() {
		switch {
		case command.name != name:
			names = append(names, command.name)
		case command.argument == "" && argument != "":
			return true, fmt.Errorf("%s takes nothing after it", name)
		default:
			return true, command.run(ctx, argument)
		}
	}
	if !commandWord.MatchString(name) || strings.ContainsAny(argument, " \n") {
		return false, nil
	}
	return true, fmt.Errorf("there is no command %s; %s", text.Line(name, 40), text.Hint(name, names))
}

func (c *chat) showHelp(context.Context, string) error {
	for _, command := range c.commands() {
		c.say(fmt.Sprintf("%-15s%s", command.name+" "+command.argument, command.help))
	}
	c.say("\n" + keysHelp)
	return nil
}

func (c *chat) showOrSwitchModel(ctx context.Context, name string) error {
	if name != "" {
		if err := c.CheckModel(ctx, c.Agent, name); err != nil {
			return err
		}
		c.Model = name
		c.say("The model is now " + name + ".")
		return nil
	}
	own, choices, err := c.Client.Models(ctx, c.Agent)
	if err != nil {
		return err
	}
	current := cmp.Or(c.Model, own)
	if current == "" {
		return errNoAgent(c.Agent)
	}
	c.say("The model is " + current + ".")
	if others := slices.DeleteFunc(choices, func(name string) bool { return name == current }); len(others) > 0 {
		c.say("Switch with /model and one of: " + strings.Join(others, ", "))
	}
	if c.AddModel != nil {
		c.say("/model PROVIDER/ID switches to any model of a provider that is set up.")
	}
	return nil
}

// CheckModel returns an error unless the agent's prompts can choose the model. If need be, it calls AddModel.
func (d *Dialog) CheckModel(ctx context.Context, agent, name string) error {
	own, choices, err := d.Client.Models(ctx, agent)
	provider, id, _ := strings.Cut(name, "/")
	switch {
	case err != nil, slices.Contains(choices, name):
		return err
	case own == "":
		return errNoAgent(agent)
	case strings.ContainsAny(name, " \t\n"):
		return fmt.Errorf("%q is no model's name, since it has a space", text.Line(name, 80))
	case d.AddModel == nil:
		return fmt.Errorf("the config does not name the model %q; %s", text.Line(name, 80), text.Hint(name, choices))
	case provider == "" || id == "":
		return fmt.Errorf("unknown model %q; write it as provider/id, or %s", text.Line(name, 80), text.Hint(name, choices))
	}
	return d.AddModel(provider, id)
}

func errNoAgent(agent string) error {
	return fmt.Errorf("no runtime has the agent %q now; kctl agents lists those that there are", agent)
}

func (c *chat) beginAgain(context.Context, string) error {
	c.sayHowToReturn("To go back to the last conversation, add: ")
	c.Session, c.hasRuns = newSessionName(), false
	c.say("This is a new conversation, in the session " + c.Session + ".")
	return nil
}

// showCost adds up the session's runs. Each includes its sub-agents and its compactions.
func (c *chat) showCost(ctx context.Context, _ string) error {
	var total events.Usage
	runs, unpriced := 0, 0
	for run, err := range c.runs(ctx) {
		if err != nil {
			return err
		}
		if run.Joined != "" {
			continue // The run that it joined has its usage.
		}
		total, runs = total.Plus(run.Usage), runs+1
		if run.Usage.Dollars == 0 && run.Usage.Input > 0 {
			unpriced++
		}
	}
	c.say(fmt.Sprintf("This conversation has had %s: %s.", text.Count(runs, "run"), Tokens(total)))
	if unpriced > 0 {
		c.say(fmt.Sprintf("The cost of %s is not known. Give the model a price under models in keel.yaml.", text.Count(unpriced, "run")))
	}
	return nil
}

// compact is a run like any other, so it survives a crash and Ctrl-C cancels it.
func (c *chat) compact(ctx context.Context, _ string) error {
	compacted := false
	var err error
	if c.hasRuns {
		err = c.send(ctx, keel.Prompt{Text: "/compact", PromptOptions: events.PromptOptions{Compact: true}}, func(e events.Event) bool {
			compacted = compacted || e.Type() == events.TypeContextCompacted
			return e.Type() != events.TypeContextCompacted
		})
	}
	switch {
	case err != nil:
	case compacted:
		c.say("The conversation is compacted for the model. Its full history is kept.")
	case !c.JSON:
		c.say("There is nothing to compact.")
	}
	return err
}
