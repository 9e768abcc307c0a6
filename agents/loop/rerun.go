package loop

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// A rerun plays a worker in memory. It keeps a recorded run's log up to the first thing that a setup
// changes, and has [Decide] go on from there. It has no way to run a tool: a call gets the result
// that the recording has for it, or the rerun stops.

// Outside is all that a rerun can reach. An error from Ask or Wait stops it.
type Outside struct {
	// Ask makes one attempt at a model call. hash identifies all that the call sends.
	Ask func(call CallModel, hash string) (ModelReply, error)
	// Wait pauses before a model that failed is tried again.
	Wait func(pause time.Duration, reason string) error
	// UseSkillTool reads the skills.
	UseSkillTool func(UseSkillTool) *SkillResult
}

// ModelReply is how a model call ended, and how long it took.
type ModelReply struct {
	Response events.LLMResponse
	Err      error
	Took     time.Duration
}

// Rerun is what became of a recorded run under another setup.
type Rerun struct {
	// Log is the events that were kept, and then the new ones. It is for reading, and would not verify.
	Log []events.Event
	// Asked counts the attempts that went to [Outside.Ask].
	Asked int
	// Unchecked says that hooks checked the recorded answer, and none could check the new one.
	Unchecked bool
	// Unrecorded is the call that the rerun stopped at, or nil if the run ended. Instead is the recorded
	// calls that it may have taken the place of.
	Unrecorded *LoggedCall
	Instead    []LoggedCall
}

// Rerun goes on under a setup from the first of some changes, which are those that [Recording.Compare]
// gave for it. A request that the run made gets the recorded answer, and only any other is asked.
// With no changes, it returns the log as it is. Beside an error it returns the rerun so far.
func (r Recording) Rerun(setup Setup, changes []Change, outside Outside) (Rerun, error) {
	if len(changes) == 0 {
		return Rerun{Log: r.Log}, nil
	}
	kept := slices.MinFunc(changes, func(a, b Change) int { return a.unaffected - b.unaffected }).unaffected
	w := r.newRerunner(setup, kept, outside)
	w.attempts = attemptsIn(r.Log[kept:], r.Log[kept-1].Time)
	err := w.run()
	return w.Rerun, err
}

// Repeat is [Recording.Rerun] under the run's own setup, with every request asked anew. It begins at the step
// of the first of some changes, so that the two can be compared, or else at the first step.
func (r Recording) Repeat(changes []Change, outside Outside) (Rerun, error) {
	step := 1
	if len(changes) > 0 {
		step = slices.MinFunc(changes, func(a, b Change) int { return a.Steps[0] - b.Steps[0] }).Steps[0]
	}
	kept := slices.IndexFunc(r.Log, func(e events.Event) bool { return e.Type() == events.TypeStepStart && e.Step == step })
	if kept < 0 { // It called no model.
		return Rerun{Log: r.Log}, nil
	}
	w := r.newRerunner(r.Setup(), kept, outside)
	err := w.run()
	return w.Rerun, err
}

// rerunner is a rerun under way.
type rerunner struct {
	Rerun
	outside Outside
	s       *State
	// fixed is the input of every decision, and in has the outcomes since the last event too.
	fixed, in Input

	// calls is the recording's, and used marks those whose result has been given.
	calls []LoggedCall
	used  []bool
	// attempts is the recorded model calls, by the hash of their request.
	attempts map[string][]recordedAttempt
	// latest is the last attempt, and asked says that it was not a recorded one.
	latest recordedAttempt
	asked  bool
}

// recordedAttempt is a model call of the recording.
type recordedAttempt struct {
	outcome ModelOutcome
	took    time.Duration
	// hooked is what hooks made of its answer, if they checked it.
	hooked *events.HookResult
}

func (r Recording) newRerunner(setup Setup, kept int, outside Outside) *rerunner {
	s := setup.applyTo(*Fold(r.Log[:kept]))
	if s.Spec != "" {
		s.Spec, s.step.model = setup.Hash(), r.modelUnder(s, setup.compiled).Name()
	}
	s.claim = events.Claim{}
	whole := setup.applyTo(*Fold(r.Log))
	w := &rerunner{Rerun: Rerun{Log: slices.Clone(r.Log[:kept])}, outside: outside, s: s, calls: CallsIn(r.Log)}
	w.fixed = Input{
		Now: s.Last.Time, Claim: events.Claim{Delivery: 1, Holder: "rerun"}, Agent: setup.compiled, History: r.History,
		Instructions: &setup.Instructions, Notes: whole.notes, SkillPlan: &SkillPlan{}, HasCheckHook: whole.checked,
	}
	for _, c := range w.calls {
		w.used = append(w.used, c.Step < s.step.number || c.Step == s.step.number && !s.step.open)
		w.fixed.HasRewriter = w.fixed.HasRewriter || c.Rewritten != nil
	}
	w.in = w.fixed
	return w
}

// attemptsIn returns the model calls in the rest of a log, whose last event before that has the time since.
func attemptsIn(log []events.Event, since time.Time) map[string][]recordedAttempt {
	attempts := map[string][]recordedAttempt{}
	for i, e := range log {
		if hash := requestIn(e.Data); hash != "" {
			attempt := recordedAttempt{outcome: *outcomeIn(e.Data), took: max(e.Time.Sub(since), 0)}
			if i+1 < len(log) {
				if hooked, ok := log[i+1].Data.(events.HookResult); ok {
					attempt.hooked = &hooked
				}
			}
			attempts[hash] = append(attempts[hash], attempt)
		}
		since = e.Time
	}
	return attempts
}

func (w *rerunner) run() error {
	for w.s.Ended == nil && w.Unrecorded == nil {
		w.in.Now, w.in.Handoff = w.fixed.Now, w.s.Handoff
		if err := w.perform(Decide(w.s, w.in)); err != nil {
			return err
		}
	}
	return nil
}

// perform does what a worker would for a decision, from the recording.
func (w *rerunner) perform(next Decision) error {
	switch next := next.(type) {
	case Append:
		w.append(next.Data)
	case CallModel:
		return w.callModel(next)
	case Park:
		return w.endWait()
	case TakeTicket:
		w.append(events.RunResumed{})
	case ReserveRate: // [Outside.Ask] keeps to the limit, and a recorded answer needs no turn.
		w.in.Reservation = &Reservation{For: next, At: w.in.Now}
	case LoadPartial:
		w.in.Partial = &Partial{For: next}
	case UseSkillTool:
		w.in.SkillResult = w.outside.UseSkillTool(next)
	case RewriteArguments:
		w.in.Rewritten = w.rewritten(next.Call)
	case FindApprovalWarnings:
		w.in.ApprovalWarnings = &ApprovalWarnings{CallID: next.CallID}
		if i := w.findApproval(next.Name, next.Final); i >= 0 {
			w.in.ApprovalWarnings.Texts = w.calls[i].Approval.Warnings
		}
	case CheckAnswer:
		w.in.HookOutcome = w.checkAnswer(next)
	default:
		return fmt.Errorf("a rerun cannot carry out %T", next) // Otherwise the loop would ask for ever.
	}
	return nil
}

func (w *rerunner) append(data events.Data) {
	e := w.s.Next(data, w.fixed.Now)
	w.s.Apply(e)
	w.Log, w.in = append(w.Log, e), w.fixed
}

func (w *rerunner) callModel(call CallModel) error {
	hash := requestHash(call)
	recorded := w.attempts[hash]
	w.asked = len(recorded) == 0
	if w.asked {
		attempt, err := w.outside.Ask(call, hash)
		if err != nil {
			return err
		}
		w.Asked++
		w.latest = recordedAttempt{outcome: ModelOutcome{Response: attempt.Response, Err: attempt.Err}, took: attempt.Took}
	} else {
		// The last stays, so that an outage which outlasted the run's retries outlasts the rerun's.
		w.latest, w.attempts[hash] = recorded[0], recorded[min(1, len(recorded)-1):]
	}
	outcome := w.latest.outcome
	outcome.Call = call
	w.in.Outcome, w.fixed.Now = &outcome, w.fixed.Now.Add(w.latest.took)
	return nil
}

// checkAnswer returns the hooks' verdict on a recorded answer. A new one passes, since a rerun has no hooks.
func (w *rerunner) checkAnswer(check CheckAnswer) *HookOutcome {
	if w.latest.hooked != nil {
		return hookOutcomeIn(*w.latest.hooked, check)
	}
	w.Unchecked = true
	answer := w.latest.outcome.Response.Text
	return &HookOutcome{For: check, Original: answer, Text: answer}
}

// endWait appends what the parked run waits for, or stops at a call for which the recording has no result.
func (w *rerunner) endWait() error {
	if timer := w.s.timer; timer.pending {
		if w.asked {
			if err := w.outside.Wait(timer.Until.Sub(w.fixed.Now), timer.Reason); err != nil {
				return err
			}
		}
		w.fixed.Now = timer.Until
		w.append(events.TimerFired{})
		return nil
	}
	i := slices.IndexFunc(w.s.step.calls, call.isOpen)
	if i < 0 {
		return errors.New("the rerun waits for nothing that it knows")
	}
	if c := w.s.step.calls[i]; c.awaitsApproval() {
		w.answerApproval(c)
	} else {
		w.giveResult(c)
	}
	return nil
}

// answerApproval gives the answer that the same request had. Any other is approved, which runs nothing.
func (w *rerunner) answerApproval(c call) {
	verdict := events.ApprovalResolved{Approved: true}
	if i := w.findApproval(c.Name, c.approval.Arguments); i >= 0 && w.calls[i].Verdict != nil {
		verdict = *w.calls[i].Verdict
		w.used[i] = w.used[i] || !verdict.Approved
	}
	verdict.CallID = c.CallID
	w.append(verdict)
}

// giveResult ends a dispatched call as the same call ended. Each result is given once, unless the
// tool is idempotent: a second payment is a new call, whatever its arguments.
func (w *rerunner) giveResult(c call) {
	i := w.find(func(old LoggedCall) bool {
		return old.Name == c.Name && old.hasOwnResult() && text.SameJSON(old.Dispatched.Arguments, c.dispatched.Arguments)
	})
	tool, _ := w.fixed.Agent.Tool(c.Name)
	if i < 0 || w.used[i] && (!tool.Idempotent || tool.InLoop) {
		w.stopAt(c)
		return
	}
	result := *w.calls[i].Result
	result.CallID, result.Output = c.CallID, text.Cut(result.Output, w.fixed.Agent.MaxToolOutput)
	w.used[i] = true
	w.append(result)
}

// stopAt pairs a new call with the first unused one to the same tool, or else with the unused ones of the next recorded step.
func (w *rerunner) stopAt(c call) {
	w.Unrecorded = &LoggedCall{ToolCall: c.ToolCall, Step: w.s.step.number, Dispatched: c.dispatched, Approval: c.approval}
	for i, old := range w.calls {
		isPending := slices.ContainsFunc(w.s.step.calls, func(other call) bool {
			return other.CallID != c.CallID && other.Name == old.Name && text.SameJSON(other.Arguments, old.Arguments)
		})
		switch {
		case w.used[i], isPending:
		case old.Name == c.Name:
			w.Instead = []LoggedCall{old}
			return
		case old.Step >= w.s.step.number && (w.Instead == nil || w.Instead[0].Step == old.Step):
			w.Instead = append(w.Instead, old)
		}
	}
}

// rewritten returns what middleware made of the same call. It leaves any other as it is.
func (w *rerunner) rewritten(c events.ToolCall) *events.ToolRewritten {
	tool, _ := w.fixed.Agent.Tool(c.Name)
	rewritten := events.ToolRewritten{Name: c.Name, Arguments: c.Arguments}
	i := w.find(func(old LoggedCall) bool {
		return old.Name == c.Name && old.Rewritten != nil && text.SameJSON(w.fixed.Agent.coerce(tool, old.Arguments), c.Arguments)
	})
	if i >= 0 {
		rewritten = *w.calls[i].Rewritten
	}
	rewritten.CallID = c.CallID
	return &rewritten
}

func (w *rerunner) findApproval(name string, arguments []byte) int {
	return w.find(func(old LoggedCall) bool {
		return old.Name == name && old.Approval != nil && text.SameJSON(old.Approval.Arguments, arguments)
	})
}

// find returns the index of the first unused recorded call that matches, or else of the last that does, or -1.
func (w *rerunner) find(matches func(LoggedCall) bool) int {
	last := -1
	for i, c := range w.calls {
		if !matches(c) {
			continue
		}
		if !w.used[i] {
			return i
		}
		last = i
	}
	return last
}
