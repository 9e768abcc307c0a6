package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli/console"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// recalled is how many of a session's runs a chat looks back over.
	recalled = 100

	chatHelp = `Enter sends the prompt. A \ at the end of a line, or a paste, makes one of several lines.
Up and Down bring back earlier prompts.
Ctrl-C cancels the run, or clears the line.
Ctrl-D or /exit leaves. The session is kept.`
)

// chat is a conversation in one session.
type chat struct {
	*Dialog
	agent, session string
	failed         bool // Some run did not complete.
}

// Chat holds a conversation until its input or its context ends. With no session,
// it begins one. When a script drives it, it fails if any run did.
func (d *Dialog) Chat(ctx context.Context, agent, session string) error {
	release, err := d.Console.Capture()
	if err != nil {
		return err
	}
	defer release()

	c := &chat{Dialog: d, agent: agent, session: session}
	if session == "" {
		c.session = "chat-" + strings.ToLower(rand.Text()[:8])
	}
	unended, err := c.greet(ctx)
	if err != nil {
		return err
	}
	err = c.converse(ctx, unended)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	d.Console.EndLine()
	c.say("To come back to this conversation, add: " + c.flags())

	left := errors.Is(err, io.EOF) || errors.Is(err, ErrTerminated) || errors.Is(err, ErrInterrupted)
	switch scripted := !d.Console.Interactive(); {
	case errors.Is(err, errUnanswered) && !scripted:
		c.say("A call still waits for approval there.")
	case !left:
		return err
	case c.failed && scripted:
		return ErrReported
	}
	return nil
}

// greet names the session, recalls its prompts, and returns its runs that have not ended.
func (c *chat) greet(ctx context.Context) (unended []keel.Run, err error) {
	var runs []keel.Run
	for run, err := range c.Client.Runs(ctx, keel.Filter{Agent: c.agent, Session: c.session}) {
		if err != nil {
			return nil, err
		}
		if runs = append(runs, run); len(runs) == recalled {
			break
		}
	}
	c.say(fmt.Sprintf("Session %s, with the agent %s.", c.session, c.agent))
	if len(runs) > 0 {
		c.say("Its last prompt was: " + text.Line(runs[0].Input, 60))
	}
	if c.Console.Interactive() {
		c.say("Ctrl-C cancels a run, Ctrl-D leaves, and /help says more.")
	}
	for _, run := range slices.Backward(runs) {
		if c.Console.Remember(run.Input); run.Ended.IsZero() {
			unended = append(unended, run)
		}
	}
	return unended, nil
}

// converse returns why the conversation is over.
func (c *chat) converse(ctx context.Context, unended []keel.Run) error {
	for _, run := range unended {
		c.say("\nTaking up a run that has not ended: " + text.Line(run.Input, 60))
		if err := c.outcome(ctx, c.attend(ctx, run.ID)); err != nil {
			return err
		}
	}
	for {
		prompt, err := c.readPrompt(ctx)
		if err != nil {
			return err
		}
		ref, err := c.Client.Prompt(ctx, c.agent, keel.Prompt{Text: prompt, Session: c.session})
		if err == nil {
			err = c.attend(ctx, ref.Run)
		}
		if err := c.outcome(ctx, err); err != nil {
			return err
		}
	}
}

func (c *chat) attend(ctx context.Context, run string) error {
	answer := c.answer()
	v := c.visit(run, func(e events.Event) {
		if answer.Print(e); e.Type() == events.TypeStepStart {
			c.status("thinking…")
		}
	})
	v.settle = v.ask
	c.status("waiting…")
	return v.own(ctx)
}

// outcome tells how a turn went wrong, and returns the error only if it ends the chat.
func (c *chat) outcome(ctx context.Context, err error) error {
	switch {
	case err == nil:
	case errors.Is(err, ErrReported):
		c.failed = true
	case errors.Is(err, console.ErrInterrupt): // A second Ctrl-C does not wait for the end.
	case ctx.Err() != nil, errors.Is(err, errUnanswered), !c.Console.Interactive():
		return err
	default:
		fmt.Fprintln(c.Console.Err, c.palette().Red(text.Printable(err.Error())))
	}
	return nil
}

// readPrompt returns [io.EOF] when the person leaves.
func (c *chat) readPrompt(ctx context.Context) (string, error) {
	if c.Console.EndLine(); c.Console.Interactive() {
		fmt.Fprintln(c.Console.Err)
	}
	for {
		prompt, err := c.readLines(ctx)
		switch command := strings.TrimSpace(prompt); {
		case errors.Is(err, console.ErrInterrupt):
		case err != nil:
			return "", err
		case command == "/exit", command == "/quit":
			return "", io.EOF
		case command == "/help":
			c.say(chatHelp)
		case command != "":
			return prompt, nil
		}
	}
}

// readLines reads on while a line that is typed ends in a backslash.
func (c *chat) readLines(ctx context.Context) (string, error) {
	var lines []string
	for mark := "> "; ; mark = "… " {
		line, err := c.Console.ReadLine(ctx, c.palette().Bold(mark))
		start, goesOn := strings.CutSuffix(line, `\`)
		if err != nil || !goesOn || !c.Console.Interactive() {
			return strings.Join(append(lines, line), "\n"), err
		}
		lines = append(lines, start)
	}
}

func (c *chat) say(lines string) { fmt.Fprintln(c.Console.Err, c.palette().Dim(text.Printable(lines))) }

func (c *chat) status(words string) {
	if c.Console.Interactive() && !c.JSON {
		c.Console.Status(c.palette().Dim(words))
	}
}

// flags returns those that name this conversation.
func (c *chat) flags() string {
	flags := "--session " + shellWord(c.session)
	if c.agent != keel.DefaultAgent {
		flags = "--agent " + shellWord(c.agent) + " " + flags
	}
	return flags
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// shellWord quotes s if a shell would not take it as it is.
func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
