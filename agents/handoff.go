package agents

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/skills"
)

// onHandoff drives a run. It does what [loop.Decide] says until the run waits or has ended.
// Returning nil acknowledges the hand-off. After an error or a crash it is delivered again.
func (w *Worker) onHandoff(d bus.Delivery) error {
	r, rec, err := w.receive(d)
	if err != nil {
		return err
	}
	ctx, done := w.calls.begin(w.accepting, r.id)
	defer done()
	number := rec.Event.Sequence.Number
	h := &handoff{run: r, in: loop.Input{
		Handoff: number, Claim: r.claimFor(d, number), History: r.history.Load(),
		HasRewriter: w.hasRewriter(), HasAnswerHook: w.hasAnswerHook(), HasCheckHook: w.hasCheckHook(),
		HasQuotas: w.config.Quotas.LimitsSteps(rec.Event.Ref),
	}}
	for {
		next, s, err := w.appendDecided(h)
		if err != nil {
			return err
		}
		switch next := next.(type) {
		case loop.Park:
			return w.park(r.id, next)
		case loop.TakeTicket:
			return w.dispatcher.TakeTicket(w.lifetime, s.First.Ref, strconv.Itoa(next.After))
		case loop.Finish:
			return w.finish(&s, next, d, s.Last.Time.Equal(h.endedAt))
		case loop.Yield:
			return bus.ErrSuperseded
		case loop.Ack:
			return nil
		}
		err = w.perform(ctx, h, &s, next)
		if errors.Is(err, loop.ErrCancelled) {
			return nil // cancel.requested is the next hand-off.
		}
		if err != nil {
			return err
		}
	}
}

// handoff is one delivery of a hand-off, and the input that it has gathered for the loop so far.
type handoff struct {
	run *run
	in  loop.Input
	// endedAt is when it decided on run.ended. The log's has another time if another delivery stored its own first.
	endedAt time.Time
}

func (h *handoff) decide(s *loop.State, now time.Time) loop.Decision {
	h.in.Now = now
	next := loop.Decide(s, h.in)
	if _, ends := runEndedIn(next); ends {
		h.endedAt = now
	}
	return next
}

// appendDecided appends events for as long as the loop asks for that, and returns its first other decision.
func (w *Worker) appendDecided(h *handoff) (loop.Decision, loop.State, error) {
	next, s, err := w.advanceWithRetry(w.accepting, h.run, h.decide)
	if bus.Permanent(err) {
		return w.endWithoutOutput(h.run, h.decide, err)
	}
	return next, s, err
}

// perform does the I/O that a decision asks for, and puts the outcome in the loop's next input.
// ctx ends if the run is cancelled or the worker stops.
func (w *Worker) perform(ctx context.Context, h *handoff, s *loop.State, next loop.Decision) (err error) {
	in := &h.in
	switch next := next.(type) {
	case loop.LoadAgent:
		in.Agent, in.AgentErr, err = w.loadAgent(h.run, s, next.Hash)
	case loop.LoadHistory:
		in.History, err = w.history(h.run, s)
	case loop.LoadPartial:
		in.Partial = w.loadPartial(h.run, s, next)
	case loop.ReadInstructions:
		in.Instructions, err = w.readInstructions(h.run, s, in.Agent)
		if err == nil {
			in.Notes, err = w.readNotes(s, in.Agent)
		}
	case loop.PlanSkills:
		definition, _ := w.config.Catalog.agent(s.First.Agent)
		w.skillFiles.since(h.run.promptedBefore())
		in.SkillPlan = planSkills(s, w.config.Skills.Snapshot(), in.Agent, definition)
	case loop.UseSkillTool:
		w.skillFiles.now()
		in.SkillResult = useSkillTool(w.config.Skills.Snapshot(), next)
	case loop.RewriteArguments:
		in.Rewritten, err = w.rewriteArguments(ctx, s, *in, next.Call)
	case loop.FindApprovalWarnings:
		in.ApprovalWarnings, err = w.findApprovalWarnings(ctx, s, *in, next)
	case loop.FindRecorded:
		in.Recorded, err = w.findRecorded(ctx, next)
	case loop.CheckWatches:
		in.WatchCheck, err = w.checkWatches(next)
	case loop.CheckQuota:
		in.Quota = &loop.QuotaCheck{For: next}
		in.Quota.Exceeded, err = w.config.Quotas.CheckStep(w.accepting, s.First.Ref, in.Agent.AgentSpec)
	case loop.ReserveRate:
		in.Reservation, err = w.reserveRate(next)
	case loop.ReadSteering:
		in.Steering, err = w.readSteering(ctx, h.run, s, in.Agent, next)
	case loop.ReadJoinedEnd:
		in.JoinedEnd, err = w.readJoinedEnd(next.Run)
	case loop.CallModel:
		if err := w.startJoined(s); err != nil {
			return err
		}
		in.Outcome, err = w.callModel(ctx, s, *in, next)
	case loop.AnswerPrompt:
		in.HookOutcome, err = w.answerPrompt(ctx, s)
	case loop.CheckAnswer:
		in.HookOutcome, err = w.checkAnswer(ctx, s, next)
	default:
		err = fmt.Errorf("the worker cannot carry out %T", next) // Otherwise the loop would ask for ever.
	}
	return err
}

// receive decodes a delivered event, and returns it with the worker's copy of its run. It waits
// until the event is on disk, so that nothing is done for one that a power cut takes back.
func (w *Worker) receive(d bus.Delivery) (*run, bus.Record, error) {
	if r, ok := w.runs.Get(bus.RefOfLogged(d.Msg).Run); ok {
		if rec, own := r.appendedAt(d.Seq); own {
			return r, rec, nil
		}
	}
	rec, err := w.bus.Runs.Decode(w.lifetime, d.Msg)
	if err == nil {
		err = w.bus.Runs.AwaitFlush(w.lifetime, d.Msg)
	}
	if err != nil {
		return nil, rec, err
	}
	r := w.run(rec.Event.Run)
	r.noteDelivered(rec)
	return r, rec, nil
}

// claimOf returns a new claim. Its random part tells apart two deliveries that a crashed server gave the same count.
func claimOf(d bus.Delivery) events.Claim {
	return events.Claim{Delivery: d.Count, Holder: rand.Text()[:10]}
}

// loadAgent returns the run's agent, or in unresolved the reason that it can have none.
func (w *Worker) loadAgent(r *run, s *loop.State, hash string) (agent *loop.PinnedAgent, unresolved, err error) {
	if err := w.checkAgentIsHere(s.First.Agent); err != nil {
		return nil, nil, err
	}
	if err := w.checkHooksAreHere(s); err != nil {
		return nil, nil, err
	}
	if hash != "" {
		agent, err = w.pins.load(w.lifetime, hash)
		if err == nil {
			err = w.checkProvidersAreHere(agent)
		}
		return agent, nil, err
	}
	w.configFiles.since(r.promptedBefore())
	if _, err := w.otherWorkers(false); err != nil {
		return nil, nil, err
	}
	if s.Started.Parent != nil && w.config.Catalog.isPreset(s.First.Agent) {
		return w.pinPreset(s.First.ParentRun)
	}
	return w.pins.resolve(w.lifetime, w.config.Catalog, s.First.Agent, s.Started)
}

// history returns the session as it was before a run. That never changes, so it is cached with the run.
func (w *Worker) history(r *run, s *loop.State) (*events.View, error) {
	if history := r.history.Load(); history != nil {
		return history, nil
	}
	history, err := w.store.View(w.lifetime, s.First.Ref, s.Started)
	if err != nil {
		return nil, err
	}
	if !history.Damaged { // A lost turn may yet be made again from its run's log.
		r.history.Store(history)
	}
	return history, nil
}

// sessionSummary is the history without its messages, which takes only one read.
func (w *Worker) sessionSummary(r *run, s *loop.State) (*events.View, error) {
	if history := r.history.Load(); history != nil {
		return history, nil
	}
	last, err := w.store.Turn(w.lifetime, s.First.Ref, s.Started.After)
	return &events.View{Standing: last.Standing}, err
}

// planSkills chooses a run's skills, and reads the instructions of the one that its prompt matches.
func planSkills(s *loop.State, all *skills.Index, agent *loop.PinnedAgent, definition Agent) *loop.SkillPlan {
	plan := loop.NewSkillPlan(s, all, agent, definition.Permissions.Skills.Allows)
	if plan.Matched != nil {
		plan.Loaded, plan.Err = plan.Enabled.Instructions(plan.Matched.ID, agent.MaxLoadBytes)
	}
	return plan
}

// useSkillTool answers list_skills or load_skill from the skills that the run may use.
func useSkillTool(all *skills.Index, use loop.UseSkillTool) *loop.SkillResult {
	enabled := all.Filter(func(id string) bool {
		_, found := slices.BinarySearch(use.Enabled, id)
		return found
	})
	result := &loop.SkillResult{CallID: use.Call.CallID}
	if use.Call.Name == skills.ListToolName {
		result.Output, result.Err = enabled.CallListTool(use.Call.Arguments, use.MaxBytes)
	} else {
		result.Skill, result.Output, result.Err = enabled.CallLoadTool(use.Call.Arguments, use.Access, use.MaxBytes)
	}
	return result
}

// finish does what follows run.ended: it cleans up, replies, moves the session on and calls the
// hooks. All of that is safe to do again after a crash. wroteEnd says that this delivery appended
// run.ended, and so that no other can have replied.
func (w *Worker) finish(s *loop.State, next loop.Finish, d bus.Delivery, wroteEnd bool) error {
	defer w.runs.Remove(s.First.Run)
	if err := errors.Join(w.removeWaits(s, next), w.releaseReservation(next.Timer), w.removePlan(s), w.removeHeldAnswers(s)); err != nil {
		return err
	}
	if s.Started.Parent != nil {
		return w.abortIfPermanent(s.First.ParentRun, w.deliverResult(w.lifetime, s.First.ParentRun, loop.ResultForParent(s)))
	}
	owed := hasReply(s) || slices.ContainsFunc(w.config.Hooks, func(hook Hook) bool { return hook.After != nil })
	if owed && !wroteEnd {
		announced, err := w.wasAnnounced(s, d)
		if err != nil {
			return err
		}
		owed = !announced
	}
	if !owed {
		return w.wakeAfterRun(s, wroteEnd)
	}
	// A reply that must be tried again does not hold up the session.
	if err := errors.Join(w.reply(s), w.wakeAfterRun(s, wroteEnd)); err != nil {
		return err
	}
	if err := w.runAfterHooks(s); err != nil {
		return err
	}
	if err := w.replyAfterReconnect(s); err != nil {
		return err
	}
	w.bus.Runs.SaveReceipt(s.Last)
	return nil
}

func hasReply(s *loop.State) bool {
	return s.Started.Reply != "" || cmp.Or(s.Started.Trigger, &events.Cause{}).Reply != ""
}

func (w *Worker) reply(s *loop.State) error {
	err := w.bus.Inbox.Answer(w.lifetime, s.Started.Reply, s.First.Ref, *s.Ended)
	if cause := s.Started.Trigger; cause != nil {
		err = errors.Join(err, w.bus.Reply(w.lifetime, *cause, s.Last))
	}
	if bus.Permanent(err) {
		w.bus.Damage.ReportRun(w.lifetime, s.First.Ref, fmt.Errorf("its reply cannot be sent: %w", err))
		return nil
	}
	return err
}

// wasAnnounced reports whether an ended run has had its reply and its hooks.
func (w *Worker) wasAnnounced(s *loop.State, d bus.Delivery) (bool, error) {
	announced, err := w.bus.Runs.HasReceipt(w.lifetime, s.Last, d.Time)
	if !errors.Is(err, bus.ErrBeforeReceipts) {
		return announced, err
	}
	// A worker that died before announcing it left a redelivery, or a session that has not moved past the run.
	head, err := w.store.CurrentHead(w.lifetime, s.First.Ref)
	return d.Count == 1 && (!head.Active || head.Run != s.First.Run), err
}

// reconnectTime is how long clients take to find a server that has restarted.
const reconnectTime = 5 * time.Second

// replyAfterReconnect replies a second time to a client that asked before the server restarted,
// since it may not have been back in time for the first.
func (w *Worker) replyAfterReconnect(s *loop.State) error {
	connected := w.connection.since()
	wait := time.Until(connected.Add(reconnectTime))
	if wait <= 0 || s.Started.PromptTime.After(connected) || !hasReply(s) {
		return nil
	}
	if err := bus.Pause(w.accepting, wait); err != nil {
		return bus.ErrElsewhere
	}
	return w.reply(s)
}

// runAfterHooks calls the hooks, last first. If the worker stops meanwhile, another calls them again.
func (w *Worker) runAfterHooks(s *loop.State) error {
	for _, hook := range slices.Backward(w.config.Hooks) {
		if hook.After != nil {
			func() {
				defer w.recoverPanic("hook", new(error))
				hook.After(inChain(w.lifetime, s.First), s.First.Ref, *s.Ended)
			}()
		}
	}
	return w.lifetime.Err()
}

// removeWaits clears away the waits that a timeout or a cancel ended.
func (w *Worker) removeWaits(s *loop.State, next loop.Finish) error {
	if !next.HadWaits {
		return nil
	}
	return w.store.RemoveWaits(w.lifetime, s.First.Run, "")
}

// removePlan deletes the stored plan of a fork or a retry.
func (w *Worker) removePlan(s *loop.State) error {
	if s.Started.Origin == nil {
		return nil
	}
	return w.store.RemovePendingStart(w.lifetime, s.First.Ref)
}
