package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/text"
)

func (a *API) prompt(w http.ResponseWriter, r *http.Request) error {
	wait := cmp.Or(r.URL.Query().Get("wait"), "false")
	if wait != "true" && wait != "false" {
		return invalid("wait takes true or false, and not %q", text.Line(wait, 20))
	}
	agent, err := agentOf(r)
	if err != nil {
		return err
	}
	p, err := readPrompt(w, r)
	if err != nil {
		return err
	}
	if err := a.checkPromptModel(r, agent, p.Model); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout) // A request that waits has no deadline of its own.
	defer cancel()
	ref, err := clientOf(r).Prompt(ctx, agent, p)
	if err != nil {
		return err
	}
	if wait == "false" {
		return writeAccepted(w, ref)
	}
	w.Header().Set("Location", "/v1/runs/"+ref.Run)
	await := a.untilStopped(func(w http.ResponseWriter, r *http.Request) error { return a.opts.Await(w, r, ref) })
	return await(w, r)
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
		body, err = asJSON(body) // Or malformed JSON would be taken as the text of a prompt, in a session of its own.
	}
	if err != nil {
		return p, err
	}
	if err := checkPromptHeaders(r); err != nil {
		return p, err
	}
	p, err = events.ParsePrompt(body)
	if len(p.Text) > events.MaxPromptText {
		return p, refuse(http.StatusRequestEntityTooLarge, "%v", err)
	}
	if err != nil {
		return p, invalid("%v", err)
	}
	if r.Header.Get("Keel-Run") != "" {
		// A model wrote the body of a tool call, so only its headers may name the caller.
		if p.Caller != (events.Caller{}) {
			return p, invalid("a prompt that a tool call sends has the caller of that call's run, and cannot state one")
		}
		p.Caller = events.Caller{Tenant: r.Header.Get(bus.TenantHeader), User: r.Header.Get(bus.UserHeader)}
	}
	key, err := idempotencyKey(r)
	if key != "" && p.ID != "" && key != p.ID {
		return p, invalid("the Idempotency-Key is %q and the body's id is %q; give only one", text.Line(key, 80), text.Line(p.ID, 80))
	}
	p.ID = cmp.Or(p.ID, key, r.Header.Get("Keel-Prompt-Id"), r.Header.Get("Ce-Id"))
	p.TraceParent = cmp.Or(p.TraceParent, r.Header.Get("Traceparent"))
	return p, cmp.Or(err, checkName("prompt's id", p.ID), checkName("session's name", p.Session))
}

// checkPromptHeaders refuses a Keel- header that is unknown, or that only an operator may send.
func checkPromptHeaders(r *http.Request) error {
	header := r.Header.Clone()
	header.Del(bus.UserHeader) // It has been checked with the key.
	header.Del("Keel-Prompt-Id")
	for name := range header {
		if strings.HasPrefix(name, "Keel-") && !clientOf(r).May(auth.Operate) {
			return refuse(http.StatusForbidden, "only an operator may send the header %s", text.Line(name, 80))
		}
	}
	if err := bus.CheckPromptHeaders(header); err != nil {
		return invalid("%v", err)
	}
	return nil
}

func writeAccepted(w http.ResponseWriter, ref events.Ref) error {
	w.Header().Set("Location", "/v1/runs/"+ref.Run)
	return writeJSON(w, http.StatusAccepted, ref)
}

type controlReply struct {
	Run string `json:"run"`
	OK  bool   `json:"ok"`
}

func control(send func(c *auth.Client, ctx context.Context, run string, v keel.Verdict) error) handler {
	type request struct {
		CallID    string          `json:"call_id"`
		By        string          `json:"by"`
		Reason    string          `json:"reason"`
		Arguments json.RawMessage `json:"arguments"`
	}
	return func(w http.ResponseWriter, r *http.Request) error {
		body, err := readFields[request](w, r, `{"call_id": "…", "by": "…", "reason": "…"}, each of which may be left out`)
		if err != nil {
			return err
		}
		run := r.PathValue("run")
		if err := send(clientOf(r), r.Context(), run, keel.Verdict{CallID: body.CallID, By: body.By, Reason: body.Reason, Arguments: body.Arguments}); err != nil {
			return err
		}
		return writeJSON(w, http.StatusOK, controlReply{Run: run, OK: true})
	}
}

func getRun(w http.ResponseWriter, r *http.Request) error {
	run, err := clientOf(r).Run(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, run)
}

func getRequest(w http.ResponseWriter, r *http.Request) error {
	step, err := strconv.Atoi(r.PathValue("step"))
	if err != nil || step < 1 {
		return refuse(http.StatusNotFound, "there is no step %q; steps are numbers from 1", text.Line(r.PathValue("step"), 40))
	}
	request, err := clientOf(r).Request(r.Context(), r.PathValue("run"), step)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, request)
}

func retry(w http.ResponseWriter, r *http.Request) error {
	if _, err := readFields[struct{}](w, r, "{}, since a retry takes no fields; to change something, fork"); err != nil {
		return err
	}
	key, err := idempotencyKey(r)
	if err != nil {
		return err
	}
	ref, err := clientOf(r).Retry(r.Context(), r.PathValue("run"), key)
	if err != nil {
		return err
	}
	return writeAccepted(w, ref)
}

func (a *API) fork(w http.ResponseWriter, r *http.Request) error {
	const example = `{"at": 2}, and may add "model", "system", "results", "session", "live", "recorded" and "id"`
	fork, err := readFields[keel.Fork](w, r, example)
	if err != nil {
		return err
	}
	if fork.At < 1 {
		return invalid("at must be a step, from 1; the body is like %s", example)
	}
	key, err := idempotencyKey(r)
	if err := cmp.Or(err, checkName("fork's id", fork.ID), checkName("session's name", fork.Session)); err != nil {
		return err
	}
	if key != "" && fork.ID != "" && key != fork.ID {
		return invalid("the Idempotency-Key is %q and the body's id is %q; give only one", text.Line(key, 80), text.Line(fork.ID, 80))
	}
	fork.ID = cmp.Or(fork.ID, key)
	if err := a.checkForkModel(r, fork.Model); err != nil {
		return err
	}
	ref, err := clientOf(r).Fork(r.Context(), r.PathValue("run"), fork)
	if errors.Is(err, keel.ErrCannotTakeUp) {
		return invalid("%v", err) // The run has no such step or call.
	}
	if err != nil {
		return err
	}
	return writeAccepted(w, ref)
}
