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
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// historyRuns is how many of a session's runs a chat looks back over.
	historyRuns = 100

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
	unended, err := c.start(ctx)
	if err != nil {
		return err
	}
	err = c.loop(ctx, unended)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	d.Console.EndLine()
	c.notice("To come back to this conversation, add: " + c.flags())

	left := errors.Is(err, io.EOF) || errors.Is(err, ErrTerminated) || errors.Is(err, ErrInterrupted)
	switch scripted := !d.Console.Interactive(); {
	case errors.Is(err, errUnanswered) && !scripted:
		c.notice("A call still waits for approval or an answer there.")
	case !left:
		return err
	case c.failed && scripted:
		return ErrReported
	}
	return nil
}

// start prints the session's name, loads its prompts into the line editor's history,
// and returns its runs that have not ended.
func (c *chat) start(ctx context.Context) (unended []keel.Run, err error) {
	var runs []keel.Run
	for run, err := range c.Client.Runs(ctx, keel.Filter{Agent: c.agent, Session: c.session, NoTenant: true}) {
		if err != nil {
			return nil, err
		}
		if run.Caller.User != "" {
			continue // It is in a user's own session of the same name.
		}
		runs = append(runs, run)
		if len(runs) == historyRuns {
			break
		}
	}
	c.notice(fmt.Sprintf("Session %s, with the agent %s.", c.session, c.agent))
	if len(runs) > 0 {
		c.notice("Its last prompt was: " + text.Line(runs[0].Input, 60))
	}
	if c.Console.Interactive() {
		c.notice("Ctrl-C cancels a run, Ctrl-D leaves, and /help says more.")
	}
	for _, run := range slices.Backward(runs) {
		c.Console.Remember(run.Input)
		if run.Ended.IsZero() {
			unended = append(unended, run)
		}
	}
	return unended, nil
}

// loop follows the unended runs, and then reads prompts. It returns why the conversation is over.
func (c *chat) loop(ctx context.Context, unended []keel.Run) error {
	for _, run := range unended {
		c.notice("\nTaking up a run that has not ended: " + text.Line(run.Input, 60))
		if err := c.reportError(ctx, c.follow(ctx, run.ID)); err != nil {
			return err
		}
	}
	for {
		prompt, err := c.readPrompt(ctx)
		if err != nil {
			return err
		}
		ref, err := c.Client.Prompt(ctx, c.agent, keel.Prompt{Text: prompt, Session: c.session, PromptOptions: events.PromptOptions{Attended: true}})
		if err == nil {
			err = c.follow(ctx, ref.Run)
		}
		if err := c.reportError(ctx, err); err != nil {
			return err
		}
	}
}

func (c *chat) follow(ctx context.Context, run string) error {
	answer := c.answer()
	v := c.view(run, func(e events.Event) {
		answer.Print(e)
		if e.Type() == events.TypeStepStart {
			c.status("thinking…")
		}
	})
	v.onApproval, v.onRequest = v.ask, v.askAnswer
	c.status("waiting…")
	return v.followOwn(ctx)
}

// reportError prints or records a turn's error, and returns it only if it ends the chat.
func (c *chat) reportError(ctx context.Context, err error) error {
	switch {
	case err == nil:
	case errors.Is(err, ErrReported):
		c.failed = true
	case errors.Is(err, terminal.ErrInterrupt): // A second Ctrl-C does not wait for the end.
	case ctx.Err() != nil, errors.Is(err, errUnanswered), !c.Console.Interactive():
		return err
	default:
		fmt.Fprintln(c.Console.Err, c.palette().Red(text.Printable(err.Error())))
	}
	return nil
}

// readPrompt returns [io.EOF] when the person leaves.
func (c *chat) readPrompt(ctx context.Context) (string, error) {
	c.Console.EndLine()
	if c.Console.Interactive() {
		fmt.Fprintln(c.Console.Err)
	}
	for {
		prompt, err := c.readLines(ctx)
		switch command := strings.TrimSpace(prompt); {
		case errors.Is(err, terminal.ErrInterrupt):
		case err != nil:
			return "", err
		case command == "/exit", command == "/quit":
			return "", io.EOF
		case command == "/help":
			c.notice(chatHelp)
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
		start, continues := strings.CutSuffix(line, `\`)
		if err != nil || !continues || !c.Console.Interactive() {
			return strings.Join(append(lines, line), "\n"), err
		}
		lines = append(lines, start)
	}
}

func (c *chat) notice(lines string) {
	fmt.Fprintln(c.Console.Err, c.palette().Dim(text.Printable(lines)))
}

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
