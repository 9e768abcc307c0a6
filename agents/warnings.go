package agents

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// A warning is a reason to ask a person that the agent's rules cannot give: only the tool's
// host, or another run's log, knows it. The loop asks for them before it dispatches a call, so a
// call has at most one request for approval, wherever its tool runs.

const (
	longestWarning = 1000
	// guardTimeout bounds a guarded tool's answer, from this process or another.
	guardTimeout = 10 * time.Second
)

// findApprovalWarnings returns what a person must be told before a call may run.
func (w *Worker) findApprovalWarnings(ctx context.Context, s *loop.State, in loop.Input, call loop.FindApprovalWarnings) (*loop.ApprovalWarnings, error) {
	var warnings []string
	if call.ForkOf != "" {
		earlier, err := w.readEarlierCalls(ctx, call.Name, call.ForkOf)
		if err != nil {
			return nil, err
		}
		warnings = append(warnings, earlier.ForkWarning(call))
	}
	if len(call.Unfinished) > 0 {
		earlier, err := w.readEarlierCalls(ctx, call.Name, call.Unfinished...)
		if err != nil {
			return nil, err
		}
		warnings = append(warnings, earlier.RetryWarning(call))
	}
	if call.Guarded {
		warning, err := w.askGuard(ctx, s, in, call)
		if err != nil {
			return nil, err
		}
		warnings = append(warnings, warning)
	}
	return &loop.ApprovalWarnings{CallID: call.CallID, Texts: slices.DeleteFunc(warnings, func(warning string) bool { return warning == "" })}, nil
}

// findRecorded returns the result that a call had in the original of a recorded fork, if it was made there.
func (w *Worker) findRecorded(ctx context.Context, call loop.FindRecorded) (*loop.RecordedResult, error) {
	earlier, err := w.readEarlierCalls(ctx, call.Name, call.ForkOf)
	if err != nil {
		return nil, err
	}
	return earlier.Recorded(call), nil
}

// readEarlierCalls gathers the calls to a tool from some runs, their sub-agents, their retries, and their own originals.
func (w *Worker) readEarlierCalls(ctx context.Context, tool string, runs ...string) (*loop.EarlierCalls, error) {
	earlier := &loop.EarlierCalls{Tool: tool}
	queue, seen, retries := slices.Clone(runs), map[string]bool{}, map[string]bool{}
	for ; len(queue) > 0; queue = queue[1:] {
		run := queue[0]
		if seen[run] {
			continue
		}
		seen[run] = true
		log, err := w.readLog(ctx, run)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if err != nil && !errors.Is(err, bus.ErrUnreadable) {
			return nil, err
		}
		if err != nil || len(log) == 0 {
			earlier.Missing = earlier.Missing || err != nil || !retries[run] // Most runs have no retry.
			continue
		}
		retry := loop.RetryOf(log[0].Ref).Run
		retries[retry] = true
		queue = append(append(queue, earlier.Add(log)...), retry)
	}
	return earlier, nil
}

func (w *Worker) readLog(ctx context.Context, run string) ([]events.Event, error) {
	var log []events.Event
	for rec, err := range w.bus.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return nil, err
		}
		log = append(log, rec.Event)
	}
	return log, nil
}

// guardRequest asks a process on an agent's host for a tool's warning. That process reads
// the arguments from the log, since they may not fit in a message.
// A correction is not there yet, and so is in Corrected.
type guardRequest struct {
	Run, CallID string
	Corrected   json.RawMessage `json:",omitempty"`
}

// askGuard returns a guarded tool's warning, or "". It asks the agent's host if that is another.
// If the host does not answer, the call goes on with no warning, which is safe: see [toolJob.checkGuard].
func (w *Worker) askGuard(ctx context.Context, s *loop.State, in loop.Input, call loop.FindApprovalWarnings) (string, error) {
	if w.config.Tools && in.Agent.Host == w.config.Host {
		final := events.ToolCall{CallID: call.CallID, Name: call.Name, Arguments: call.Final}
		warning := w.localWarning(ctx, in.Agent, newToolCall(s, in.Agent, in.History, final))
		return warning, context.Cause(ctx)
	}
	asking, cancel := context.WithTimeout(ctx, guardTimeout)
	defer cancel()
	asked := guardRequest{Run: s.First.Run, CallID: call.CallID}
	if call.Corrected {
		asked.Corrected = call.Final
	}
	request, _ := text.JSON(asked) // Strings and valid JSON always encode.
	reply, err := w.bus.Requests.Send(asking, bus.ApprovalCheckSubject(in.Agent.Host), request)
	switch {
	case err == nil:
		return string(reply), nil
	case ctx.Err() != nil:
		return "", context.Cause(ctx)
	case time.Since(call.Since) < hostGrace, !w.connection.isStable():
		return "", bus.ErrElsewhere
	default:
		w.log.Warn("the agent's host did not say whether a call needs approval; if it does, it will fail",
			"run", s.First.Run, "call", call.CallID, "host", in.Agent.Host, "error", err)
		return "", nil
	}
}

// serveGuards answers for this process's host. It returns nil in a process that runs no tools.
func (w *Worker) serveGuards() ([]*nats.Subscription, error) {
	if !w.config.Tools {
		return nil, nil
	}
	sub, err := w.bus.Requests.Serve(bus.ApprovalCheckSubject(w.config.Host), "", w.onGuard)
	return []*nats.Subscription{sub}, err
}

func (w *Worker) onGuard(_ string, body []byte) ([]byte, error) {
	var request guardRequest
	if err := json.Unmarshal(body, &request); err != nil {
		return nil, err
	}
	r := w.run(request.Run)
	r.invalidate()
	s, err := r.snapshot(w.lifetime)
	if err != nil {
		return nil, err
	}
	agent, pinErr := w.pins.load(w.lifetime, s.Spec)
	history, pastErr := w.sessionSummary(r, &s)
	if err := errors.Join(pinErr, pastErr); err != nil {
		return nil, err
	}
	final, err := loop.FinalCall(&s, agent, history, request.CallID)
	if err != nil {
		return nil, err
	}
	if request.Corrected != nil {
		final.Arguments = request.Corrected
	}
	return []byte(w.localWarning(w.lifetime, agent, newToolCall(&s, agent, history, final))), nil
}

// localWarning asks this process's tool. What keeps it from answering also fails the call later, with the cause.
func (w *Worker) localWarning(ctx context.Context, agent *loop.PinnedAgent, call tools.Call) string {
	ctx, cancel := context.WithTimeout(ctx, guardTimeout)
	defer cancel()
	defer w.recoverPanic("tool", new(error))
	spec, _ := agent.Tool(call.Name)
	if err := enterWorkspace(agent, &call, spec); err != nil {
		return ""
	}
	tool, _ := w.config.Catalog.tools.Get(call.Name)
	return warningOf(ctx, tool, call)
}

// warningOf returns a tool's reason for approval as the log will hold it, or "".
func warningOf(ctx context.Context, tool tools.Tool, call tools.Call) string {
	guarded, ok := tool.(tools.Guarded)
	if !ok {
		return ""
	}
	return text.Cut(strings.ToValidUTF8(guarded.ApprovalReason(ctx, call), "\uFFFD"), longestWarning)
}

// checkGuard asks the tool again as its call begins, since the disk or the process may have
// changed since the loop asked. It fails a call whose warning nobody has approved.
func (job *toolJob) checkGuard(ctx context.Context, call tools.Call) (approved bool, err error) {
	warning := warningOf(ctx, job.tool, call)
	switch {
	case warning == "":
		return false, nil
	case slices.Contains(job.approved, warning):
		return true, nil
	case job.spec.Guarded:
		return false, fmt.Errorf("%w: it needs a person's approval, because %s. Make the call again to ask for that", tools.ErrNotBegun, warning)
	default:
		return false, fmt.Errorf("%w: it needs a person's approval, because %s. Only a new run can ask for that", tools.ErrNotBegun, warning)
	}
}
