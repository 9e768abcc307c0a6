package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	howToAnswer = "answer y, n, n and a reason, or a to always allow"
	nobodyToAsk = "nobody can approve it, since runtime --prompt has no terminal here; "
	// screenful is the lines of a preview after which its start may be out of sight.
	screenful = 20
)

// errUnanswered is input that ends where an answer should be.
var errUnanswered = errors.New("a call still waits for approval or an answer")

// agentTool is the scope of an "always" answer. It is per agent, since each has its own
// rules. It never covers a call that has a warning, which would then go unread.
type agentTool struct {
	agent, tool string
	// actsAs keeps an answer about a local view_image from approving the download of any URL.
	actsAs string
}

func scopeOf(a keel.Approval) agentTool {
	return agentTool{a.Agent, a.Name, strings.Join(a.ActsAs, " ")}
}

// choice is a person's answer to a question.
type choice struct {
	approve, always bool
	reason          string
}

func parseChoice(line string) (c choice, ok bool) {
	word, reason, _ := strings.Cut(strings.TrimSpace(line), " ")
	// A yes must be the whole line: "a shorter name, please" and "yes, but…" approve nothing.
	switch strings.ToLower(strings.TrimRight(word, ",:.")) {
	case "y", "yes":
		return choice{approve: true}, reason == ""
	case "a", "always":
		return choice{approve: true, always: true}, reason == "" || reason == "allow"
	case "n", "no":
		return choice{reason: strings.TrimSpace(reason)}, true
	}
	return choice{}, false
}

// ask has the user at the console answer an approval.
func (v *runView) ask(ctx context.Context, w waitingCall) error {
	a := *w.approval
	if v.allowed[scopeOf(a)] && len(a.Warnings) == 0 {
		return v.send(ctx, a, choice{approve: true, reason: "always allowed"})
	}
	lines := v.preview(a)
	prompt := v.question(a, strings.Count(lines, "\n")-1)
	for {
		line, answered, err := v.read(ctx, w, lines, prompt)
		if !answered {
			return err
		}
		if c, ok := parseChoice(line); ok {
			err = v.send(ctx, a, c)
		} else {
			err = fmt.Errorf("%q is no answer; %s", text.Line(line, 40), howToAnswer)
		}
		if err == nil {
			// Its outcome is shown before the next question.
			return v.showUntil(ctx, func() bool { return !v.isPending(w) })
		}
		if !v.Console.Interactive() { // A script's next line is meant for something else.
			return err
		}
		lines = v.palette().Yellow("│ ") + text.Printable(err.Error()) + "\n"
	}
}

func (v *runView) question(a keel.Approval, length int) string {
	what := text.Line(a.Name, 80)
	if length > screenful {
		what += ", all " + text.Count(length, "line") + " above"
	}
	choices := "[y]es, [n]o [reason]"
	if len(a.Warnings) == 0 {
		choices += ", [a]lways"
	}
	return v.palette().Yellow("└ Allow "+what+"?") + " " + choices + ": "
}

// read asks until there is a line, or the call needs no answer. It holds events
// back meanwhile, so that none pushes the question off the screen.
func (v *runView) read(ctx context.Context, w waitingCall, lines, prompt string) (line string, answered bool, err error) {
	var held []events.Event
	err = v.readConsole(ctx,
		func(ctx context.Context) (err error) {
			line, err = v.Console.Question(ctx, lines, prompt)
			answered = err == nil
			return err
		},
		func(e events.Event) { held = append(held, e) },
		func() bool { return !v.isPending(w) })
	for _, e := range held {
		v.show(e)
	}
	if errors.Is(err, io.EOF) {
		err = errUnanswered
	}
	return line, answered && err == nil, err
}

// deny refuses a call that nobody could ever approve, so that the run does not hang.
func (v *runView) deny(ctx context.Context, w waitingCall) error {
	a := *w.approval
	reason := nobodyToAsk + "list the tool under the agent's auto_approve and not under approve, or use runtime --chat"
	if len(a.Warnings) > 0 {
		reason = nobodyToAsk + "use runtime --chat, where a person can be told that " + text.Line(strings.Join(a.Warnings, "; "), 1000)
	}
	fmt.Fprintf(v.Console.Err, "%s%s %s.\n", v.preview(a), v.palette().Yellow("└ Denied:"), reason)
	return v.send(ctx, a, choice{reason: reason})
}

// printCommands prints the kctl commands that answer an approval, and leaves it waiting.
func (v *runView) printCommands(_ context.Context, w waitingCall) error {
	a := *w.approval
	call := a.Run + " " + shellWord(a.CallID)
	fmt.Fprintf(v.Console.Err, "%s%s\n  %s\n  %s\n",
		v.preview(a), v.palette().Yellow("└ It waits for one of:"), v.kctl("approve "+call), v.kctl("deny "+call))
	return nil
}

func (v *runView) preview(a keel.Approval) string {
	return Preview(a, v.Workspaces[a.Agent], v.palette())
}

// send submits the user's answer. It is no error if the call was answered elsewhere first:
// the run's events show how.
func (v *runView) send(ctx context.Context, a keel.Approval, c choice) error {
	answer := v.Client.Deny
	if c.approve {
		answer = v.Client.Approve
	}
	if err := answer(ctx, a.Run, keel.Verdict{CallID: a.CallID, By: UserName(), Reason: c.reason}); err != nil && !isTooLate(err) {
		return err
	}
	if c.always {
		if v.allowed == nil {
			v.allowed = map[agentTool]bool{}
		}
		v.allowed[scopeOf(a)] = true
	}
	return nil
}
