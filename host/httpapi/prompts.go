package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *API) prompt(w http.ResponseWriter, r *http.Request) error {
	agent, err := agentOf(r)
	if err != nil {
		return err
	}
	p, err := readPrompt(w, r)
	if err != nil {
		return err
	}
	ref, err := a.client.Prompt(r.Context(), agent, p)
	if err != nil {
		return err
	}
	return writeAccepted(w, ref)
}

func agentOf(r *http.Request) (string, error) {
	agent := r.PathValue("agent")
	if err := bus.CheckAgent(agent); err != nil {
		return "", invalid("%s", text.Line(err.Error(), 300))
	}
	return agent, nil
}

// readPrompt refuses at once what a publisher on NATS learns only from run.ended.
func readPrompt(w http.ResponseWriter, r *http.Request) (p keel.Prompt, err error) {
	body, err := readBody(w, r)
	if err == nil && len(body) > 0 && strings.HasSuffix(mediaType(r), "json") {
		body, err = asJSON(body) // Or a slip in it would be the text of a prompt, in a session of its own.
	}
	if err != nil {
		return p, err
	}
	if err := bus.CheckPromptHeaders(r.Header); err != nil {
		return p, invalid("%v", err)
	}
	if p, err = events.ParsePrompt(body); len(p.Text) > events.MaxPromptText {
		return p, refuse(http.StatusRequestEntityTooLarge, "%v", err)
	} else if err != nil {
		return p, invalid("%v", err)
	}
	key, err := idempotencyKey(r)
	if key != "" && p.ID != "" && key != p.ID {
		return p, invalid("the Idempotency-Key is %q and the body's id is %q; give only one", text.Line(key, 80), text.Line(p.ID, 80))
	}
	p.ID = cmp.Or(p.ID, key, r.Header.Get("Keel-Prompt-Id"), r.Header.Get("Ce-Id"))
	p.TraceParent = cmp.Or(p.TraceParent, r.Header.Get("Traceparent"))
	return p, cmp.Or(err, checkName("prompt's id", p.ID), checkName("session's name", p.Session))
}

func writeAccepted(w http.ResponseWriter, ref events.Ref) error {
	w.Header().Set("Location", "/v1/runs/"+ref.Run)
	return writeJSON(w, http.StatusAccepted, ref)
}

func control(send func(ctx context.Context, run string, v keel.Verdict) error) handler {
	type request struct {
		CallID string `json:"call_id"`
		By     string `json:"by"`
		Reason string `json:"reason"`
	}
	type reply struct {
		Run string `json:"run"`
		OK  bool   `json:"ok"`
	}
	return func(w http.ResponseWriter, r *http.Request) error {
		body, err := readFields[request](w, r, `{"call_id": "…", "by": "…", "reason": "…"}, each of which may be left out`)
		if err != nil {
			return err
		}
		run := r.PathValue("run")
		if err := send(r.Context(), run, keel.Verdict{CallID: body.CallID, By: body.By, Reason: body.Reason}); err != nil {
			return err
		}
		return writeJSON(w, http.StatusOK, reply{Run: run, OK: true})
	}
}

func (a *API) cancel(ctx context.Context, run string, v keel.Verdict) error {
	return a.client.Cancel(ctx, run, events.CancelRequested{By: v.By, Reason: v.Reason})
}
