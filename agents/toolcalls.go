package agents

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// onToolCall runs a tool as [loop.DecideCall] says, and appends its result, which is the run's next hand-off.
func (w *Worker) onToolCall(d bus.Delivery) error {
	r, rec, err := w.receive(d)
	if err != nil {
		return err
	}
	// Before the run is read, so that no cancel is missed. A stop does not end this context,
	// since a call that cannot be made again must finish.
	ctx, done := w.calls.begin(w.lifetime, r.id)
	defer done()
	if d.Count > 1 || time.Since(d.Time) > freshCallAge {
		r.invalidate()
	}
	job, err := w.jobFor(r, rec.Event, d.Count)
	if job == nil || err != nil {
		return err
	}
	unserved, err := w.checkCanRun(job, d.Time)
	if err != nil {
		return err
	}
	ctx, job.call.TraceParent = w.startSpan(ctx, job.first, loop.Work{Call: job.call.ID})
	if job.spec.Idempotent {
		defer context.AfterFunc(w.accepting, done)() // Another worker can simply run it again.
	}

	in := loop.CallInput{CallID: job.call.ID, Event: rec.Event.Sequence.Number, Idempotent: job.spec.Idempotent, Claim: claimOf(d), Unserved: unserved}
	if job.spec.Async {
		in.Job = w.prepareJob(job)
	}
	for {
		next, err := w.advanceCall(r, job, in)
		if err != nil {
			return err
		}
		switch next := next.(type) {
		case loop.CallTool:
			outcome, err := w.callToolThroughStop(ctx, job, next)
			if err != nil {
				return err
			}
			in.SetOutcome(outcome)
		case loop.CheckWatches:
			in.WatchCheck, err = w.checkWatches(next)
			if err != nil {
				return err
			}
		case loop.Yield:
			return bus.ErrSuperseded
		default:
			return nil
		}
	}
}

// advanceCall appends the events that the loop decides for a call, and returns its first other decision.
func (w *Worker) advanceCall(r *run, job *toolJob, in loop.CallInput) (loop.Decision, error) {
	retryUntil := w.accepting
	decide := func(s *loop.State, now time.Time) loop.Decision {
		in.Now = now
		return loop.DecideCall(s, loop.LimitState(s, in, job.session))
	}
	if (in.Result != nil || in.Request != nil) && !in.Idempotent {
		retryUntil = w.lifetime // The outcome cannot be had again, so it is stored even during a stop.
	}
	if in.Result != nil && w.getsNextHandoff() {
		decide = r.withEarlyClaim(job.agent, w.config.Quotas, decide)
	}
	next, _, err := w.advanceWithRetry(retryUntil, r, decide)
	return next, err
}

// freshCallAge is how old a first delivery may be and still need no read of its log. Nobody else
// has had it, a cancel would be heard, and the tool.start of a tool that is not idempotent is guarded.
const freshCallAge = time.Second

// toolJob is a delivered tool.call, with all that is needed to run it.
type toolJob struct {
	// first is the run's first event.
	first events.Event
	agent *loop.PinnedAgent
	spec  events.ToolSpec
	call  tools.Call
	// session has no messages.
	session *events.View
	// approved is the warnings that a person has approved for the call.
	approved []string
	// token is what a long job posts its result with.
	token string
	// mayAsk says that the tool may ask a person a question.
	mayAsk bool
	// tool is nil if this process does not have it.
	tool tools.Tool
}

// jobFor gathers what a delivered call needs. It returns nil if there is nothing to run.
func (w *Worker) jobFor(r *run, e events.Event, delivery uint64) (*toolJob, error) {
	dispatched, _ := e.Data.(events.ToolCall)
	next, s, err := r.advance(w.lifetime, func(s *loop.State, _ time.Time) loop.Decision {
		return loop.OpenCall(s, dispatched.CallID, e.Sequence.Number)
	})
	open, isOpen := next.(loop.CallTool)
	if !isOpen {
		return nil, err
	}
	if open.ClaimedAfter(delivery) {
		return nil, bus.ErrSuperseded // Even a negative acknowledgement would take the message from that later delivery.
	}
	agent, err := w.pins.load(w.lifetime, s.Spec)
	if err != nil {
		return nil, err
	}
	spec := loop.ToolOf(&s, agent, dispatched.Name)
	if spec.InLoop || spec.Client {
		return nil, nil // No worker runs it, though one may have a tool of this name.
	}
	history, err := w.sessionSummary(r, &s)
	if err != nil {
		return nil, err
	}
	job := &toolJob{first: s.First, agent: agent, spec: spec, session: history, call: newToolCall(&s, agent, history, dispatched), approved: open.ApprovedWarnings()}
	job.call.Resume, job.call.Answer = open.Resumed()
	job.mayAsk = loop.MayAsk(&s, agent)
	if w.config.Tools {
		job.tool, _ = w.config.Catalog.tools.Get(dispatched.Name)
	}
	return job, nil
}

func newToolCall(s *loop.State, agent *loop.PinnedAgent, history *events.View, c events.ToolCall) tools.Call {
	return tools.Call{Ref: s.First.Ref, ID: c.CallID, Name: c.Name, Arguments: c.Arguments, State: s.SessionState(history), Spec: agent.AgentSpec}
}

// How long a call waits for its tool's process or MCP server to come back, and for its host.
const (
	unservedGrace = 10 * time.Second
	hostGrace     = time.Minute
)

// checkCanRun returns [bus.ErrElsewhere] for a call that another process should run. If none
// can, even after a grace period for restarts, unserved says why.
func (w *Worker) checkCanRun(job *toolJob, dispatched time.Time) (unserved string, err error) {
	host, waited := "", time.Since(dispatched)
	if job.spec.OnHost {
		host = job.agent.Host
	}
	switch {
	case w.accepting.Err() != nil:
		return "", bus.ErrElsewhere
	case job.tool != nil && (host == "" || host == w.config.Host):
		return "", nil
	case waited < unservedGrace, job.tool != nil && waited < hostGrace:
		return "", bus.ErrElsewhere
	}
	served := w.mayBeServed(job.spec.Name, host)
	switch {
	case served:
		return "", bus.ErrElsewhere
	case job.tool != nil:
		return fmt.Sprintf("no process with the tools role has --host %s, which is the agent's host", host), nil
	case job.spec.Server != "":
		return fmt.Sprintf("its MCP server, %s, is down", job.spec.Server), nil
	default:
		return "no process serves the tool any more", nil
	}
}

// toolGrace is how long a tool has to return after its context ends.
const toolGrace = 250 * time.Millisecond

var errTimedOut = errors.New("it timed out")

// callTool runs a tool once, and returns the event that follows. Its error is the worker's; the tool's is in the result.
func (w *Worker) callTool(ctx context.Context, job *toolJob, c loop.CallTool) (events.Data, error) {
	clock, limit := &callClock{began: time.Now()}, job.spec.Timeout
	if job.spec.Async {
		limit = min(cmp.Or(limit, ackTimeout), ackTimeout)
	}
	if job.mayAsk && job.spec.Server != "" {
		job.call.Ask = (&heldQuestions{w: w, job: job, call: c, clock: clock}).ask
	}
	ctx, cancel := clock.withTimeout(inChain(ctx, job.first), limit, job.call.Ask != nil)
	defer cancel()
	returned, err := w.invoke(ctx, job)

	var result events.ToolResult
	cause := context.Cause(ctx)
	switch {
	case err == nil:
		result = c.Result(events.ToolOK, returned.Output)
		result.Attachments, result.State = returned.Attachments, returned.State
	case cause != nil && !errors.Is(cause, errTimedOut) && !errors.Is(cause, loop.ErrCancelled) && !errors.Is(cause, errCutOff):
		return nil, cause
	case cause != nil && !errors.Is(err, tools.ErrNotBegun):
		result = c.Interrupted(cause.Error())
	case errors.Is(err, tools.ErrOutcomeUnknown):
		result = c.Interrupted(err.Error())
	default:
		result = c.Result(events.ToolError, err.Error())
	}
	if job.token != "" {
		result.Output = strings.ReplaceAll(result.Output, job.token, hiddenToken)
	}
	result.Output, result.Took = text.Cut(strings.ToValidUTF8(result.Output, "\uFFFD"), job.agent.MaxToolOutput), clock.took()
	return job.outcome(c, returned, result), nil
}

// invoke returns soon after ctx ends, even if the tool does not.
func (w *Worker) invoke(ctx context.Context, job *toolJob) (tools.Result, error) {
	var result tools.Result
	returned := make(chan error, 1)
	go func() {
		err := errors.New("the tool exited its goroutine")
		defer func() { returned <- err }()
		defer w.recoverPanic("tool", &err)
		result, err = w.throughMiddleware(ctx, job)
	}()
	select {
	case err := <-returned:
		return result, err
	case <-ctx.Done():
	}
	select {
	case err := <-returned:
		return result, err
	case <-time.After(toolGrace):
		return tools.Result{}, ctx.Err()
	}
}

func (w *Worker) throughMiddleware(ctx context.Context, job *toolJob) (tools.Result, error) {
	call := job.call
	if err := enterWorkspace(job.agent, &call, job.spec); err != nil {
		return tools.Result{}, err
	}
	approved, err := job.checkGuard(ctx, call)
	if err != nil {
		return tools.Result{}, err
	}
	call.Approved = approved
	attempt := func(ctx context.Context) (tools.Result, error) { return job.tool.Call(ctx, call) }
	for _, m := range slices.Backward(w.config.Middleware) {
		if next := attempt; m.Wrap != nil {
			attempt = func(ctx context.Context) (tools.Result, error) { return m.Wrap(ctx, call, next) }
		}
	}
	result, err := attempt(ctx)
	if len(result.State) == 0 {
		result.State = nil
	}
	if err != nil {
		return result, err
	}
	if err := checkResult(result); err != nil {
		return result, fmt.Errorf("the tool ran, but %w", err)
	}
	return result, nil
}

// checkResult says why a tool's result cannot be kept.
func checkResult(result tools.Result) error {
	size := 0
	for _, a := range result.Attachments {
		size += len(a.Data)
	}
	switch {
	case size > events.MaxContent:
		return fmt.Errorf("its attachments have %d bytes and the limit is %d MiB", size, events.MaxContent>>20)
	case result.State == nil:
		return nil
	case text.TooDeep(result.State):
		return fmt.Errorf("its change to the session's state nests more than %d deep, which is the limit", text.MaxDepth)
	case !isObject(result.State):
		return errors.New("its change to the session's state is not a JSON object")
	}
	return nil
}

func isObject(value json.RawMessage) bool {
	return json.Valid(value) && !text.TooDeep(value) && bytes.HasPrefix(bytes.TrimSpace(value), []byte("{"))
}

func (w *Worker) hasRewriter() bool {
	return slices.ContainsFunc(w.config.Middleware, func(m tools.Middleware) bool { return m.Rewrite != nil })
}

// rewriteArguments passes a call's arguments through the middleware. Its error is the
// worker's; a refusal is in what it returns.
func (w *Worker) rewriteArguments(ctx context.Context, s *loop.State, in loop.Input, c events.ToolCall) (*events.ToolRewritten, error) {
	call := newToolCall(s, in.Agent, in.History, c)
	_ = enterWorkspace(in.Agent, &call, events.ToolSpec{}) // Only a tool that works there needs the folder.
	arguments, err := w.rewriteAll(ctx, call)
	r := &events.ToolRewritten{CallID: c.CallID, Name: c.Name, Arguments: arguments}
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case err != nil:
		r.Refused = cmp.Or(text.Cut(err.Error(), in.Agent.MaxToolOutput), "no reason was given")
	}
	return r, nil
}

func (w *Worker) rewriteAll(ctx context.Context, call tools.Call) (arguments json.RawMessage, err error) {
	defer w.recoverPanic("middleware", &err)
	for _, m := range w.config.Middleware {
		if m.Rewrite == nil {
			continue
		}
		call.Arguments, err = m.Rewrite(ctx, call)
		if err != nil {
			return nil, err
		}
		if !isObject(call.Arguments) {
			return nil, errors.New("middleware made arguments that are not a JSON object")
		}
	}
	return events.NewToolCall("", "", string(call.Arguments)).Arguments, nil
}

// earlyClaim is the claim of a step that was started before its hand-off was delivered.
//
// A worker that will itself be delivered a tool's result need not wait for that: one flush can
// store tool.result, step.end and the next step.start. The model is still called only by the
// holder of the hand-off. If that is another worker after all, it takes the call over, as from one that died.
type earlyClaim struct {
	handoff int
	claim   events.Claim
}

// getsNextHandoff reports whether an early claim saves a flush, and no other worker would be delivered the hand-off.
func (w *Worker) getsNextHandoff() bool {
	if !w.bus.Runs.GroupCommits() || !w.config.Agents || w.accepting.Err() != nil {
		return false
	}
	ads, err := w.otherWorkers(false)
	return err == nil && !slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return len(ad.Agents) > 0 })
}

// withEarlyClaim extends decide: after a hand-off, it goes on with the events that the holder of that would append at once.
func (r *run) withEarlyClaim(agent *loop.PinnedAgent, quotas *quota.Gate, decide decideFunc) func(*loop.State, time.Time) loop.Decision {
	claim := claimOf(bus.Delivery{Count: 1})
	return func(s *loop.State, now time.Time) loop.Decision {
		if drafted := s.Handoff > r.last.Event.Sequence.Number; !drafted {
			return decide(s, now)
		}
		r.earlyClaim.Store(&earlyClaim{s.Handoff, claim})
		in := loop.Input{Now: now, Handoff: s.Handoff, Claim: claim, Agent: agent, HasQuotas: quotas.LimitsSteps(s.First.Ref)}
		if next, ok := loop.Decide(s, in).(loop.Append); ok {
			return next
		}
		return loop.Ack{}
	}
}

// claimFor returns the claim of a hand-off's delivery. An early claim is used only once.
func (r *run) claimFor(d bus.Delivery, handoff int) events.Claim {
	if early := r.earlyClaim.Load(); early != nil && early.handoff == handoff && d.Count == 1 {
		unused := r.earlyClaim.CompareAndSwap(early, nil)
		if unused {
			return early.claim
		}
	}
	return claimOf(d)
}
