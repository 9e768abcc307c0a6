// Package aisdk is the door for the AI SDK's UI message stream, which useChat speaks in versions 6 and 7.
// A chat is a session, and an assistant's message is a run, whose id it has.
//
// Begin with [Door]. request.go reads what a page sends, message.go writes a run as the chunks of one
// message, and calls.go does that for its tool calls, approvals and questions.
package aisdk

import (
	"context"
	"net/http"
	"slices"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// Door returns the routes of a DefaultChatTransport whose api is /v1/agents/{agent}/ui.
func Door() httpapi.Door {
	return httpapi.Door{
		Routes: []httpapi.DoorRoute{
			// An approver may post an approval but no prompt, so the handler's calls check the rest.
			{Pattern: "POST /v1/agents/{agent}/ui", Needs: auth.Read, Handle: send},
			{Pattern: "GET /v1/agents/{agent}/ui/{chat}/stream", Needs: auth.Read, Handle: resume},
		},
		// The SDK makes the whole body its error's message, which pages show as it is.
		WriteError: func(w http.ResponseWriter, _ *http.Request, status int, message string) {
			http.Error(w, message, status)
		},
	}
}

// send takes a user's message, or an assistant's that now has the page's answers in it.
func send(w http.ResponseWriter, r *http.Request) error {
	var req request
	if err := httpapi.ReadJSON(w, r, &req); err != nil {
		return err
	}
	latest, err := req.latest()
	if err != nil {
		return err
	}
	if latest.Role == "assistant" {
		return answer(w, r, latest)
	}
	key, err := httpapi.IdempotencyKey(r)
	if err != nil {
		return err
	}
	p, err := req.prompt(key)
	if err != nil {
		return err
	}
	p.TraceParent = r.Header.Get("Traceparent")
	run, err := req.start(r.Context(), r.PathValue("agent"), p)
	if err != nil {
		return err
	}
	replay(w, r, run)
	return nil
}

// start returns the run that answers a prompt. If the prompt replaces an earlier answer, as an edit does, that one is stopped.
func (r request) start(ctx context.Context, agent string, p keel.Prompt) (doors.Snapshot, error) {
	c := httpapi.ClientOf(ctx)
	if p.ID == "" && r.Trigger == regenerate {
		// Pages call regenerate() to try again after a broken stream. While the run
		// that broke off is under way, a second one would repeat its side effects.
		active, err := activeRun(ctx, agent, p.Session)
		if err != nil || active.Run != "" && active.End == nil && active.Input == p.Text {
			return active, err
		}
	}
	ref, err := doors.Start(ctx, c, agent, p)
	if err != nil {
		return doors.Snapshot{}, err
	}
	run, err := doors.Look(ctx, c, ref.Run)
	if err != nil || run.Status != events.StatusQueued {
		return run, err
	}
	return run, cancelAbandoned(ctx, ref, r.replaces())
}

// cancelAbandoned cancels the run that a queued one waits behind, if the page has moved on from it: the new
// prompt replaces it, or it waits only for what the page was asked. Otherwise the chat would hang until that timed out.
func cancelAbandoned(ctx context.Context, queued events.Ref, replaces bool) error {
	c := httpapi.ClientOf(ctx)
	active, err := activeRun(ctx, queued.Agent, queued.Session)
	if err != nil || active.Run == "" || active.Run == queued.Run || !replaces && !mayAnswer(c, active.Waits) {
		return err
	}
	return doors.Cancel(ctx, c, active.Run, "the chat went on without it")
}

// activeRun returns the zero Snapshot if the chat has no run under way.
func activeRun(ctx context.Context, agent, chat string) (doors.Snapshot, error) {
	c := httpapi.ClientOf(ctx)
	id, err := doors.Active(ctx, c, agent, chat)
	if id == "" {
		return doors.Snapshot{}, err
	}
	return doors.Look(ctx, c, id)
}

// mayAnswer reports whether there are waits, and the caller may answer them all.
func mayAnswer(c *auth.Client, waits []doors.Wait) bool {
	return len(waits) > 0 && !slices.ContainsFunc(waits, func(w doors.Wait) bool { return !w.MayAnswer(c) })
}

// answer settles the calls that a page has answered, and streams the rest of the same message.
func answer(w http.ResponseWriter, r *http.Request, sent uiMessage) error {
	answers := sent.answers()
	if len(answers) == 0 {
		return doors.Invalid("the last message is the assistant's, and has no new approval or tool output; to read the rest of it, call resumeStream()")
	}
	run, from, err := doors.Settle(r.Context(), httpapi.ClientOf(r.Context()), answers)
	if err != nil {
		return err
	}
	m := openMessage(w, r, run)
	defer m.close()
	m.continueFrom(sent)
	m.follow(r.Context(), from)
	return nil
}

// resume replays the chat's run that is under way, or the run that the parameter "run" names.
func resume(w http.ResponseWriter, r *http.Request) error {
	ctx, agent := r.Context(), r.PathValue("agent")
	c, id := httpapi.ClientOf(ctx), r.URL.Query().Get("run")
	if id == "" {
		active, err := doors.Active(ctx, c, agent, r.PathValue("chat"))
		if err != nil {
			return err
		}
		id = active
	}
	if id == "" {
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
	run, err := doors.LookIn(ctx, c, agent, id)
	if err != nil {
		return err
	}
	replay(w, r, run)
	return nil
}

// replay streams a run from its start, as a message that replaces any with its id.
func replay(w http.ResponseWriter, r *http.Request, run doors.Snapshot) {
	m := openMessage(w, r, run.Run)
	defer m.close()
	m.begin(run.At)
	m.follow(r.Context(), run.From)
}
