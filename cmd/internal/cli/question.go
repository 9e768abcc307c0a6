package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	askUserTool = "ask_user"
	// declineCommand is what a person types in place of an answer.
	declineCommand = "/skip"
)

// askAnswer has the user at the console answer a question, or give a client tool's result.
func (v *runView) askAnswer(ctx context.Context, w waitingCall) error {
	lines := previewRequest(*w.unanswered, v.palette())
	prompt := v.palette().Yellow("└ Answer") + " (" + declineCommand + " declines): "
	for {
		line, answered, err := v.read(ctx, w, lines, prompt)
		if !answered {
			return err
		}
		err = v.Client.Answer(ctx, w.run, parseReply(*w.unanswered, line))
		if err == nil || isTooLate(err) {
			return v.showUntil(ctx, func() bool { return !v.isPending(w) })
		}
		if !v.Console.Interactive() || !errors.Is(err, bus.ErrBadControl) { // A script's next line is meant for something else.
			return err
		}
		lines = v.palette().Yellow("│ ") + text.Printable(err.Error()) + "\n"
	}
}

// parseReply takes a number for the option that it labels, unless it is itself one of the options.
func parseReply(call keel.Unanswered, line string) keel.Reply {
	reply := keel.Reply{CallID: call.CallID, Output: strings.TrimSpace(line), By: UserName()}
	n, _ := strconv.Atoi(reply.Output)
	word, reason, _ := strings.Cut(reply.Output, " ")
	switch {
	case word == declineCommand:
		reply.Output, reply.Error = "", strings.TrimSuffix("declined: "+strings.TrimSpace(reason), ": ")
	case n >= 1 && n <= len(call.Options) && hasLabels(call.Options):
		reply.Output = call.Options[n-1]
	}
	return reply
}

// hasLabels reports whether options are shown with numbers. Those that are numbers themselves would be mistaken for them.
func hasLabels(options []string) bool {
	return !slices.ContainsFunc(options, func(option string) bool {
		_, err := strconv.Atoi(strings.TrimSpace(option))
		return err == nil
	})
}

// decline ends a wait that nobody could ever answer, so that the run does not hang.
func (v *runView) decline(ctx context.Context, w waitingCall) error {
	const reason = "nobody can answer, since runtime --prompt has no terminal here"
	fmt.Fprintf(v.Console.Err, "%s%s %s.\n", previewRequest(*w.unanswered, v.palette()), v.palette().Yellow("└ Declined:"), reason)
	err := v.Client.Answer(ctx, w.run, keel.Reply{CallID: w.callID, Error: reason, By: UserName()})
	if isTooLate(err) {
		return nil
	}
	return err
}

// printAnswerCommand prints the kctl command that answers a call, and leaves it waiting.
func (v *runView) printAnswerCommand(_ context.Context, w waitingCall) error {
	command := v.kctl("answer " + w.run + " " + shellWord(w.callID) + " TEXT")
	fmt.Fprintf(v.Console.Err, "%s%s\n  %s\n", previewRequest(*w.unanswered, v.palette()), v.palette().Yellow("└ It waits for:"), command)
	return nil
}

// previewRequest shows all of a question, or the call that a client is to run.
func previewRequest(call keel.Unanswered, palette Palette) string {
	who := visible(call.Agent)
	if call.ParentRun != "" {
		who = "the sub-agent " + who
	}
	l := &listing{palette: palette}
	if call.Kind != events.KindQuestion {
		l.json(call.Arguments)
		return palette.Yellow("┌ "+who+" asks you to run "+visible(call.Name)) + "\n" + l.String()
	}
	if call.Name != askUserTool {
		who = "the tool " + visible(call.Name) + " of " + who
	}
	l.text("", strings.TrimSpace(call.Text))
	for i, option := range call.Options {
		label := "-"
		if hasLabels(call.Options) {
			label = fmt.Sprint(i+1, ".")
		}
		l.line("│ ", "  "+label+" "+visible(option))
	}
	var form struct{ Properties map[string]json.RawMessage }
	_ = json.Unmarshal(call.Schema, &form) // Most questions have none.
	if len(form.Properties) > 1 {
		l.remark("Answer with a JSON object on one line, by this schema:")
		l.json(call.Schema)
	}
	return palette.Yellow("┌ "+who+" asks") + "\n" + l.String()
}

// requestLine says in one line what a call waits for.
func requestLine(r events.AnswerRequested) string {
	line := "waits for the result of its job"
	switch r.Kind {
	case events.KindQuestion:
		line = "asks: " + text.Line(r.Text, 1000)
	case events.KindClient:
		line = "waits for the client to run it"
	}
	if len(r.Options) > 0 {
		line += " (" + text.Line(strings.Join(r.Options, ", "), 300) + ")"
	}
	if !r.Expires.IsZero() {
		line += ", until " + r.Expires.Local().Format(time.DateTime)
	}
	return line
}

func answerLine(given events.AnswerGiven) string {
	line := "answered"
	if given.By != "" {
		line += " by " + given.By
	}
	if given.Kind == events.KindQuestion {
		line += ": " + given.Output + given.Error
	}
	return text.Line(line, 300)
}
