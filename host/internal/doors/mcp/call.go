package mcp

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// call is a tools/call, on any version of the protocol.
type call struct {
	*request
	params *sdk.CallToolParamsRaw
	// elicits says that the host can put a form to its user, and wantsTask that it has the tasks extension.
	elicits, wantsTask bool
	// stopsOnDisconnect says that the version has no other way to cancel a request.
	stopsOnDisconnect bool
	// labels go on the run that it starts.
	labels map[string]string
	notify func(*sdk.ProgressNotificationParams)
	// elicit, if it is set, sends forms in mid-call. Otherwise they end the call, which the host then repeats.
	elicit func(sdk.InputRequestMap)

	// run is set once it is known, and notified counts the notifications of progress.
	run      string
	notified int
}

// serve fails only for an unknown tool. Any other error is a result, which the model gets to read.
func (c *call) serve() (*result, error) {
	res, err := c.dispatch(c.r.Context())
	if _, isProtocolError := errors.AsType[*jsonrpc.Error](err); isProtocolError || err == nil {
		return res, err
	}
	status, words := httpapi.Explain(c.r.Context(), err)
	if c.run != "" && status != http.StatusNotFound {
		words += "\n" + howToWait(c.run) + " Do not start it again."
	}
	return &result{Content: textContent(words), IsError: true}, nil
}

func (c *call) dispatch(ctx context.Context) (*result, error) {
	if c.params.RequestState != "" {
		return c.resume(ctx)
	}
	switch c.params.Name {
	case resultTool:
		return c.fetchResult(ctx)
	case answerTool:
		return c.answer(ctx)
	case cancelTool:
		return c.cancel(ctx)
	default:
		return c.start(ctx)
	}
}

func (c *call) start(ctx context.Context) (*result, error) {
	p, err := c.prompt()
	var run string
	if err == nil {
		run, err = c.startRun(ctx, p)
	}
	if err != nil {
		if unknown := c.checkAgent(ctx); unknown != nil {
			return nil, unknown
		}
		return nil, err
	}
	if c.wantsTask {
		return c.newTask(ctx, run)
	}
	res, err := c.await(ctx, run, doors.From{}, false)
	// With no id the client cannot come back for the answer, so leaving means that it wants none.
	if err != nil && c.stopsOnDisconnect && p.ID == "" {
		doors.CancelAfterHangUp(ctx, c.client, run)
	}
	return res, err
}

func (c *call) startRun(ctx context.Context, p keel.Prompt) (string, error) {
	ref, err := doors.Start(ctx, c.client, c.params.Name, p)
	if err == nil && c.elicit == nil {
		doors.Announce(c.w, ref.Run)
	}
	return ref.Run, err
}

// checkAgent returns the protocol's error if the call's tool is none of the caller's agents.
func (c *call) checkAgent(ctx context.Context) error {
	agents, err := c.client.Agents(ctx)
	if err == nil && !slices.ContainsFunc(agents, func(a keel.Agent) bool { return a.Name == c.params.Name }) {
		return invalidParams("unknown tool %.80q", c.params.Name)
	}
	return nil
}

// resume goes on with a call that asked for input. Its state is the run's id, which needs no
// signature, since the caller's role is checked for the run and for each answer.
func (c *call) resume(ctx context.Context) (*result, error) {
	c.run = c.params.RequestState
	settled, err := c.settleForms(ctx, c.params.InputResponses)
	if err != nil {
		return nil, err
	}
	// A form that the user has dismissed must not come back at once.
	c.elicits = c.elicits && settled == len(c.params.InputResponses)
	now, err := doors.Look(ctx, c.client, c.run)
	if err != nil {
		return nil, err
	}
	return c.await(ctx, now.Run, now.From, false)
}

func (c *call) fetchResult(ctx context.Context) (*result, error) {
	args, err := arguments[resultArguments](c)
	if err != nil {
		return nil, err
	}
	now, err := doors.Look(ctx, c.client, args.Run)
	if err != nil {
		return nil, err
	}
	if now.End != nil || args.Wait != nil && !*args.Wait {
		return c.resultOf(now), nil
	}
	return c.await(ctx, now.Run, now.From, true)
}

func (c *call) answer(ctx context.Context) (*result, error) {
	args, err := arguments[answerArguments](c)
	if err != nil {
		return nil, err
	}
	run, from, err := doors.Settle(ctx, c.client, []doors.Answer{{ID: args.ID, Output: args.Answer, Error: args.Error}})
	if errors.Is(err, doors.ErrNoWait) {
		return nil, doors.Invalid("no question has that id; if it is an approval's, only a person can give that")
	}
	if err != nil {
		return nil, err
	}
	return c.await(ctx, run, from, false)
}

func (c *call) cancel(ctx context.Context) (*result, error) {
	args, err := arguments[cancelArguments](c)
	if err != nil {
		return nil, err
	}
	if err := c.cancelRun(ctx, args.Run); err != nil {
		return nil, err
	}
	return &result{Content: textContent("The run has ended, or is being cancelled.")}, nil
}

func (req *request) cancelRun(ctx context.Context, run string) error {
	return doors.Cancel(ctx, req.client, run, "its MCP client cancelled it")
}

// await follows a run until it ends or pauses, or for [callWait]. If it is patient, it also waits through a
// pause that only another person can end, so that a model which asks again and again is slowed down.
func (c *call) await(ctx context.Context, run string, from doors.From, patient bool) (*result, error) {
	c.run = run
	c.report("run", "Run "+run)
	waiting, cancel := context.WithTimeout(ctx, callWait)
	defer cancel()
follow:
	for u, err := range doors.FollowOpenPauses(waiting, c.client, run, from) {
		switch {
		case err != nil && (waiting.Err() == nil || ctx.Err() != nil):
			return nil, err
		case err != nil, u.Kind == doors.Ended:
			break follow
		case u.Kind != doors.Paused:
			c.reportUpdate(u)
			continue
		}
		var forms sdk.InputRequestMap
		if c.elicits {
			forms = c.formsFor(u.Waits)
		}
		switch {
		case forms != nil && c.elicit == nil:
			return &result{Type: inputRequired, InputRequests: forms, RequestState: run}, nil
		case forms != nil:
			c.elicit(forms)
		case !patient || slices.ContainsFunc(u.Waits, c.takesAnswerTool):
			break follow
		}
	}
	now, err := doors.Look(ctx, c.client, run)
	if err != nil {
		return nil, err
	}
	return c.resultOf(now), nil
}

// reportUpdate streams a run as progress. Only the call's result is the answer, so void text does no harm here.
func (c *call) reportUpdate(u doors.Update) {
	kind, words := u.Progress()
	if u.Kind == doors.Text {
		kind, words = "text", u.Text
	}
	if kind != "" {
		c.report(kind, words)
	}
}

func (c *call) report(kind, words string) {
	if token := c.params.GetProgressToken(); token != nil {
		c.notified++
		c.notify(&sdk.ProgressNotificationParams{
			Meta: sdk.Meta{"keel/run": c.run, "keel/kind": kind}, ProgressToken: token, Progress: float64(c.notified), Message: words,
		})
	}
}
