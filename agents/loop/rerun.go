package loop

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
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
	// steered is the recording's run.steered events, and steeredUpTo the last step whose ones are due.
	steered     []events.Event
	steeredUpTo int
	// responded is the recording's steps that got a response.
	responded []int
	// latest is the last attempt, and asked says that it was not a recorded one.
	latest recordedAttempt
	asked  bool
}

// recordedAttempt is a model call of the recording.
type recordedAttempt struct {
	outcome ModelOutcome
	took    time.Duration
	// partial is what it had streamed, if its failure ended the step.
	partial string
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
	for _, e := range r.Log {
		switch e.Data.(type) {
		case events.RunSteered:
			w.steered = append(w.steered, e)
		case events.LLMResponse:
			w.responded = append(w.responded, e.Step)
		}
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
			if end, ok := e.Data.(events.StepEnd); ok {
				attempt.partial = end.Partial
			}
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
		w.in.Partial = &Partial{For: next, Text: w.latest.partial}
	case UseSkillTool:
		w.in.SkillResult = w.outside.UseSkillTool(next)
	case RewriteArguments:
		w.in.Rewritten = w.rewritten(next.Call)
	case FindApprovalWarnings:
		w.in.ApprovalWarnings = &ApprovalWarnings{CallID: next.CallID}
		if i := w.findApproval(next.Name, next.Final); i >= 0 {
			w.in.ApprovalWarnings.Texts = w.calls[i].Approval.Warnings
		}
	case FindRecorded:
		w.in.Recorded = w.recordedResult(next)
	case CheckWatches: // A withdrawal is given in place of the answer to the request.
		w.in.WatchCheck = WatchCheck{CallID: next.CallID, At: w.in.Now}
	case ReadSteering:
		w.in.Steering = &Steering{For: next, Prompts: w.duePrompts()}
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

// duePrompts returns the steering prompts that the run had by this step. If the new run is about to
// end sooner, it gets the next ones now, since their senders would otherwise have no answer.
func (w *rerunner) duePrompts() (due []events.RunSteered) {
	if w.s.step.open && slices.Contains(w.responded, w.s.step.number) {
		return nil // None came during this step's backoff.
	}
	w.steeredUpTo = max(w.steeredUpTo, w.s.step.number)
	next := slices.IndexFunc(w.steered, func(e events.Event) bool { return !HasTaken(w.s, e.Data.(events.RunSteered).Run) })
	if r := w.s.step.response; next >= 0 && r != nil && len(r.ToolCalls) == 0 && len(w.s.steering.unanswered) == 0 {
		if _, fault := judgeAnswer(w.s, w.fixed.Agent); fault == nil {
			w.steeredUpTo = max(w.steeredUpTo, w.steered[next].Step)
		}
	}
	for _, e := range w.steered {
		if e.Step <= w.steeredUpTo {
			due = append(due, e.Data.(events.RunSteered))
		}
	}
	return due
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
