package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"slices"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// historyRuns is how many of a session's runs a chat looks back over.
const historyRuns = 100

// Conversation says whom a chat is with.
type Conversation struct {
	Agent string
	// Session is the one to go on with, or "" for a new one.
	Session string
	// Model replaces the agent's, unless it is "".
	Model string
	// OnPrompt, if set, is told the session before each prompt is sent to it.
	OnPrompt func(session string)
}

// chat is a conversation under way. Its commands, in commands.go, may change the session and the model.
type chat struct {
	*Dialog
	Conversation
	hasRuns bool // The session has had a prompt.
	failed  bool // Some run did not complete.
}

// Chat holds a conversation until its input or its context ends. When a script drives it, it fails if any run did.
func (d *Dialog) Chat(ctx context.Context, with Conversation) error {
	release, err := d.Console.Capture()
	if err != nil {
		return err
	}
	defer release()

	c := &chat{Dialog: d, Conversation: with}
	c.Session = cmp.Or(c.Session, newSessionName())
	unended, err := c.start(ctx)
	if err != nil {
		return err
	}
	err = c.loop(ctx, unended)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	d.Console.EndLine()
	c.sayHowToReturn("To come back to this conversation, add: ")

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

func newSessionName() string { return "chat-" + strings.ToLower(rand.Text()[:8]) }

// runs yields the session's, newest first.
func (c *chat) runs(ctx context.Context) iter.Seq2[keel.Run, error] {
	return func(yield func(keel.Run, error) bool) {
		for run, err := range c.Client.Runs(ctx, keel.Filter{Agent: c.Agent, Session: c.Session, NoTenant: true}) {
			// A user's run is in that user's own session of the same name.
			if run.Caller.User == "" && !yield(run, err) {
				return
			}
		}
	}
}

// start prints the session's name, loads its prompts into the line editor's history,
// and returns its runs that have not ended.
func (c *chat) start(ctx context.Context) (unended []keel.Run, err error) {
	var runs []keel.Run
	for run, err := range c.runs(ctx) {
		if err != nil {
			return nil, err
		}
		runs = append(runs, run)
		if len(runs) == historyRuns {
			break
		}
	}
	c.hasRuns = len(runs) > 0
	c.notice(fmt.Sprintf("Session %s, with the agent %s.", c.Session, c.Agent))
	if c.hasRuns {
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
		if err := c.reportError(ctx, c.follow(ctx, run.ID, showAll)); err != nil {
			return err
		}
	}
	for {
		line, err := c.readPrompt(ctx)
		if err != nil {
			return err
		}
		isCommand, err := c.runCommand(ctx, line)
		if !isCommand {
			err = c.send(ctx, keel.Prompt{Text: line}, showAll)
		}
		if isCommand && errors.Is(err, io.EOF) {
			return err
		}
		if err := c.reportError(ctx, err); err != nil {
			return err
		}
	}
}

func showAll(events.Event) bool { return true }

// send sends a prompt to the session, and follows its run.
func (c *chat) send(ctx context.Context, p keel.Prompt, shows func(events.Event) bool) error {
	if c.OnPrompt != nil {
		c.OnPrompt(c.Session)
	}
	p.Session, p.Model, p.Attended = c.Session, c.Model, true
	ref, err := c.Client.Prompt(ctx, c.Agent, p)
	if err != nil {
		return err
	}
	c.hasRuns = true
	return c.follow(ctx, ref.Run, shows)
}

// follow shows a run to its end, without the events for which shows returns false.
func (c *chat) follow(ctx context.Context, run string, shows func(events.Event) bool) error {
	answer := c.answer()
	answer.Out = c.Console.Markdown()
	defer answer.text.end() // The chat may stop following in the middle of an answer.
	v := c.view(run, func(e events.Event) {
		if shows(e) {
			answer.Print(e)
		}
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
		line, err := c.Console.ReadLine(ctx, c.palette().Bold("> "))
		if !errors.Is(err, terminal.ErrInterrupt) && (err != nil || strings.TrimSpace(line) != "") {
			return line, err
		}
	}
}

// say prints what a command has to tell. Standard output is kept for the model's answers.
func (c *chat) say(lines string) {
	fmt.Fprintln(c.Console.Err, ansi.Wrap(text.Printable(lines), c.Console.Width(), ""))
}

func (c *chat) notice(lines string) {
	fmt.Fprintln(c.Console.Err, c.palette().Dim(text.Printable(lines)))
}

func (c *chat) status(words string) {
	if c.Console.Interactive() && !c.JSON {
		c.Console.Status(c.palette().Dim(words))
	}
}

// sayHowToReturn prints the flags that name this conversation, unless it is empty.
func (c *chat) sayHowToReturn(lead string) {
	flags := "--session " + shellWord(c.Session)
	if c.Agent != keel.DefaultAgent {
		flags = "--agent " + shellWord(c.Agent) + " " + flags
	}
	if c.hasRuns {
		c.notice(lead + flags)
	}
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// shellWord quotes s if a shell would not take it as it is.
func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
