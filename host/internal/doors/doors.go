// Package doors has what the front doors share. A door is a standard protocol on the HTTP port, in a
// package beneath this one. It translates, and keeps nothing: every answer is made from the run's log,
// so a run that one door began can be watched and answered through any other, in any process.
//
// Begin with [Start], which stores a prompt, and [Follow], which reads a run as the updates that every
// protocol needs. [Look] says where a run is now, and [Settle] answers what it waits for. All of them go
// through the caller's [auth.Client], so a door has no check of its own to forget. A door is mounted as an [httpapi.Door].
package doors

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// Start stores a prompt, within the caller's role and quotas. The same ID and Session give the same run.
// It refuses at once an agent that no process runs, and a prompt that could not run.
//
// If the session's run waits only for the caller's own tools, Start cancels it. The caller has moved on
// without their results, so the new prompt would wait behind that run until they time out.
func Start(ctx context.Context, c *auth.Client, agent string, p keel.Prompt) (events.Ref, error) {
	if err := CheckAgent(ctx, c, auth.Converse, agent); err != nil {
		return events.Ref{}, err
	}
	if len(p.Text) > events.MaxPromptText {
		return events.Ref{}, httpapi.Refuse(http.StatusRequestEntityTooLarge, "%v", p.Check())
	}
	if err := errors.Join(p.Check(), naming.Check("prompt's id", p.ID)); err != nil {
		return events.Ref{}, Invalid("%v", err)
	}
	abandoned, err := abandonedBy(ctx, c, agent, p)
	if err != nil {
		return events.Ref{}, err
	}
	ref, err := c.Prompt(ctx, agent, p)
	if err != nil || abandoned == "" {
		return ref, err
	}
	return ref, Cancel(ctx, c, abandoned, "its caller sent another prompt in place of its tools' results")
}

// abandonedBy returns the run that waits for results which will not come now that a prompt has, or "".
func abandonedBy(ctx context.Context, c *auth.Client, agent string, p keel.Prompt) (string, error) {
	active, err := activeIn(ctx, c, agent, cmp.Or(p.Caller, c.Caller()).Owner(), p.Session)
	if active == "" {
		return "", err
	}
	run, err := Look(ctx, c, active)
	if errors.Is(err, keel.ErrUnknownRun) {
		return "", nil
	}
	if err != nil || len(run.Waits) == 0 || slices.ContainsFunc(run.Waits, func(w Wait) bool { return w.Kind != ClientTool }) {
		return "", err
	}
	// A repeat of that run's own prompt, or of an earlier one, abandons nothing.
	earlier, err := c.Run(ctx, run.RefOf(agent, p.Session, p.ID).Run)
	if errors.Is(err, keel.ErrUnknownRun) || err == nil && earlier.Status == events.StatusQueued {
		return active, nil
	}
	return "", err
}

// Cancel stops a run, unless it has ended.
func Cancel(ctx context.Context, c *auth.Client, run, reason string) error {
	err := c.Cancel(ctx, run, keel.Verdict{Reason: reason})
	if errors.Is(err, keel.ErrEnded) {
		return nil
	}
	return err
}

// cancelTimeout bounds [CancelAfterHangUp].
const cancelTimeout = 10 * time.Second

// CancelAfterHangUp stops a run if its request has ended because the client left, which
// is some protocols' only way to say stop. ctx is the request's.
func CancelAfterHangUp(ctx context.Context, c *auth.Client, run string) {
	if !errors.Is(context.Cause(ctx), context.Canceled) {
		return
	}
	ctx, stop := context.WithTimeout(context.WithoutCancel(ctx), cancelTimeout)
	defer stop()
	_ = Cancel(ctx, c, run, "its client hung up") // At worst the run goes on, and nobody is left to tell.
}

// CheckAgent returns an error unless the caller has a permission on an agent that some process runs.
func CheckAgent(ctx context.Context, c *auth.Client, p auth.Permission, agent string) error {
	if err := c.RequireOnAgent(p, agent); err != nil {
		return err
	}
	agents, err := c.Agents(ctx)
	if err != nil {
		return err
	}
	names := make([]string, len(agents))
	for i, a := range agents {
		names[i] = a.Name
	}
	if !slices.Contains(names, agent) {
		return httpapi.Refuse(http.StatusNotFound, "there is no agent %q; %s", text.Line(agent, 80), text.Hint(agent, names))
	}
	return nil
}

// Active returns the run that is under way in one of the caller's sessions. It is "" if there is none, or no such session.
func Active(ctx context.Context, c *auth.Client, agent, session string) (string, error) {
	return activeIn(ctx, c, agent, c.Caller().Owner(), session)
}

func activeIn(ctx context.Context, c *auth.Client, agent string, owner events.Owner, session string) (string, error) {
	if session == "" {
		return "", nil
	}
	info, err := c.SessionInfo(ctx, agent, owner, session)
	if errors.Is(err, keel.ErrUnknownSession) {
		return "", nil
	}
	return info.ActiveRun, err
}

// Announce names the run of an answer in the header Keel-Run, so that its client can reach it by any other way.
func Announce(w http.ResponseWriter, run string) { w.Header().Set("Keel-Run", run) }

// BaseURL returns the address that a door gives out for itself: the public URL, or else the one that the request used.
func BaseURL(r *http.Request, publicURL string) string {
	switch {
	case publicURL != "":
		return publicURL
	case r.TLS != nil:
		return "https://" + r.Host
	default:
		return "http://" + r.Host
	}
}

// Description returns what a client is told that an agent is for.
func Description(agent keel.Agent) string {
	return cmp.Or(agent.Description, "Hands a task to the agent "+agent.Name+".")
}

// Invalid returns the error for a request that its client must change.
func Invalid(format string, args ...any) error {
	return httpapi.Refuse(http.StatusBadRequest, format, args...)
}
