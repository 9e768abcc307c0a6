package agents

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// Hook is called around each run that a prompt starts. Any of its functions may be nil. A run moves
// between processes and outlives them, so each may be called more than once, and not in the same
// process as another.
//
// Of several hooks, every Before is called in order, and then each Answer until one answers.
// Check and After are called in reverse order, so the first hook has the last word.
//
// A sub-agent's run is a tool call, and passes through tool middleware instead. Only Check is
// called for it, since its answer is in its caller's log.
//
// Give every process the same hooks. One that has no Check or no Answer leaves an agent's runs to
// those that have, while any is up and for 15 seconds after. A run that began with a Check ends with
// an error if no process has one any more. Verifying a run needs no hook, since the verdict is logged.
type Hook struct {
	// Before may change the prompt, but for its id and session, before anything of
	// it is in the run's log. An error refuses it: the run ends with that error.
	// A fork or a retry keeps the prompt that its run had, so there only an error counts.
	//
	// It is also called for the prompt's instructions, and for each user message that its history adds
	// to the session, as the Text of a prompt of its own. One that is refused is replaced by a note.
	Before func(ctx context.Context, run events.Ref, prompt *events.Prompt) error
	// Answer may answer the prompt in place of the model, or return "" to pass. Its answer goes
	// through every Check, must fit the output schema, and joins the session as any other does.
	// An error ends the run. It is not called for a fork, or for a retry that keeps steps.
	Answer func(ctx context.Context, run events.Ref, prompt events.Prompt) (string, error)
	// Check sees the final answer before it is in the run's log, and may change its Text. An error
	// refuses it: the run ends with that error, which the asker sees, and with no output.
	//
	// If any hook has a Check, runs publish no chunks, and the model's text reaches their logs only
	// through it. The output schema is applied afterwards, so Text may not fit it yet.
	// Text beside tool calls, an answer that was cut off and the final reasoning are dropped. The
	// original answer is stored only until the run ends (if over 256 KiB, until the run is deleted),
	// so save it here to audit it. Text that is empty or breaks the schema after a change ends the run.
	Check func(ctx context.Context, run events.Ref, answer *Draft) error
	// After is called once the run has ended, however it did.
	After func(ctx context.Context, run events.Ref, ended events.RunEnded)
	// Timeout bounds each call of Answer and Check. It is a minute by default.
	// One that takes longer, or panics, ends the run with an error and no output.
	Timeout time.Duration
}

// Draft is an answer that nobody but the hooks has seen.
type Draft struct {
	// Text is the answer. A hook may set it to at most 1 MiB.
	Text string
	// Prompt is what it answers, as Before left it.
	Prompt events.Prompt
	// FromHook says that a hook's Answer wrote it, and no model.
	FromHook bool
	// FromSubagent says that it is a sub-agent's answer to its caller, and Prompt the caller's task.
	// Whoever follows the caller's run sees it, as a tool's result.
	FromSubagent bool
}

const defaultHookTimeout = time.Minute

func (w *Worker) hasAnswerHook() bool {
	return slices.ContainsFunc(w.config.Hooks, func(hook Hook) bool { return hook.Answer != nil })
}

func (w *Worker) hasCheckHook() bool {
	return slices.ContainsFunc(w.config.Hooks, func(hook Hook) bool { return hook.Check != nil })
}

// checkHooksAreHere returns [bus.ErrElsewhere] if another worker has hooks for a run's answer that
// this one lacks. Otherwise a guardrail would hold only for the runs that reached the right process.
func (w *Worker) checkHooksAreHere(s *loop.State) error {
	if w.hasCheckHook() {
		return nil
	}
	ads, err := w.otherWorkers(s.IsChecked())
	hasMore := func(ad kv.Advertisement) bool {
		return ad.Runs(s.First.Agent) && (ad.CheckHook || ad.AnswerHook && !w.hasAnswerHook() && s.Started.Parent == nil)
	}
	if slices.ContainsFunc(ads, hasMore) || s.IsChecked() && !w.connection.isStable() {
		return bus.ErrElsewhere
	}
	return err
}

// answerPrompt returns the first answer that a hook has, as the checks leave it. Here and
// below the error is the worker's, and a hook's is in the outcome.
func (w *Worker) answerPrompt(ctx context.Context, s *loop.State) (*loop.HookOutcome, error) {
	for _, hook := range w.config.Hooks {
		if hook.Answer == nil {
			continue
		}
		ref, prompt := s.First.Ref, promptOf(s)
		answer, err := w.callHook(inChain(ctx, s.First), hook, func(ctx context.Context) (string, error) { return hook.Answer(ctx, ref, prompt) })
		if err != nil {
			return refusal(ctx, "a hook could not answer", err)
		}
		if answer != "" {
			return w.runChecks(ctx, s, answer, true)
		}
	}
	return &loop.HookOutcome{}, nil
}

// holdAnswer stores an answer until it is checked, so that a crash does not cost another model call.
// It retries for the same reason.
func (w *Worker) holdAnswer(s *loop.State, out *loop.ModelOutcome) error {
	if !out.Call.Withhold || out.Err != nil || len(out.Response.ToolCalls) > 0 {
		return nil
	}
	return w.retry(w.accepting, s.First.Run, func() error {
		return w.store.HoldAnswer(w.lifetime, s.First.Ref, out.Call.Work.Attempt, out.Response.Text)
	})
}

// checkAnswer passes the model's held answer through the checks. If that cannot be done, it is refused.
func (w *Worker) checkAnswer(ctx context.Context, s *loop.State, check loop.CheckAnswer) (*loop.HookOutcome, error) {
	// The agent may have been loaded before this worker read that the run is checked.
	if err := w.checkHooksAreHere(s); err != nil {
		return nil, err
	}
	if !w.hasCheckHook() {
		return &loop.HookOutcome{For: check, Refused: "the answer must be checked, and no process has the hook any more; start one that has, and retry the run"}, nil
	}
	held, err := w.store.HeldAnswer(w.lifetime, s.First.Ref, check.Attempt)
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrUnreadable) {
		return &loop.HookOutcome{For: check, Refused: "the store lost the answer before it was checked; retry the run"}, nil
	}
	if err != nil {
		return nil, err
	}
	held = validText(held)
	out, err := w.runChecks(ctx, s, held, false)
	if err != nil {
		return nil, err
	}
	out.For, out.Original = check, held
	return out, nil
}

func (w *Worker) runChecks(ctx context.Context, s *loop.State, answer string, fromHook bool) (*loop.HookOutcome, error) {
	for _, hook := range slices.Backward(w.config.Hooks) {
		if hook.Check == nil {
			continue
		}
		ref, draft := s.First.Ref, &Draft{Text: answer, Prompt: promptOf(s), FromHook: fromHook, FromSubagent: s.Started.Parent != nil}
		checked, err := w.callHook(inChain(ctx, s.First), hook, func(ctx context.Context) (string, error) {
			err := hook.Check(ctx, ref, draft)
			return draft.Text, err
		})
		if err == nil && checked == "" && answer != "" {
			err = errors.New("a hook left it empty") // The loop would take that for no answer, and call the model.
		}
		if err != nil {
			return refusal(ctx, "the answer was refused", err)
		}
		answer = checked
	}
	return &loop.HookOutcome{Text: answer}, nil
}

// refusal is the outcome for a hook's error, unless a cancel or a stop caused that.
func refusal(ctx context.Context, what string, err error) (*loop.HookOutcome, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return &loop.HookOutcome{Refused: what + ": " + validText(text.Cut(err.Error(), 4000))}, nil
}

// callHook calls one of a hook's functions within its timeout, and does not wait for one that ignores its context.
func (w *Worker) callHook(ctx context.Context, hook Hook, call func(context.Context) (string, error)) (string, error) {
	timeout := cmp.Or(max(hook.Timeout, 0), defaultHookTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("a hook took longer than its Timeout of %s", timeout))
	defer cancel()
	var answer string
	done := make(chan error, 1)
	go func() {
		// The asker is not shown a panic's value, which may hold the answer.
		err := errors.New("a hook panicked; its process has logged why")
		defer func() { done <- err }()
		defer w.recoverPanic("hook", new(error))
		answer, err = call(ctx)
	}()
	select {
	case err := <-done:
		if ctx.Err() == nil {
			return validText(answer), err
		}
	case <-ctx.Done():
	}
	return "", context.Cause(ctx)
}

// validText returns text as the log will give it back.
func validText(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

// promptOf returns a copy of a run's prompt, which a hook may keep or change.
func promptOf(s *loop.State) events.Prompt {
	p := events.Prompt{Text: s.Started.Input, ID: s.Started.PromptID, Session: s.First.Session, Model: s.Started.PromptModel, TraceParent: s.First.TraceParent}
	options, _ := json.Marshal(s.Started.PromptOptions) // They were stored as JSON.
	_ = json.Unmarshal(options, &p.PromptOptions)
	return p
}

// removeHeldAnswers erases the model's unchecked answers, once their run has ended.
func (w *Worker) removeHeldAnswers(s *loop.State) error {
	if !s.IsChecked() {
		return nil
	}
	return w.store.RemoveHeldAnswers(w.lifetime, s.First.Ref)
}
