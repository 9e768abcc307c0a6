// Package responses is the door for OpenAI's Responses API, in which a model is an agent.
//
// Begin with [Door]. A response is a run up to its end or its next pause, and a request that answers
// the pause gets the next response of the same run. Its id names the run and that position, so it is
// made anew from the log whenever it is asked for. output.go makes it, and numbers its events.
package responses

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"iter"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/openai"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/text"
)

// Door returns the door.
func Door() httpapi.Door {
	return httpapi.Door{WriteError: openai.WriteError, Routes: []httpapi.DoorRoute{
		// An approver may answer with it, and a prompt is checked for more.
		{Pattern: "POST /v1/responses", Needs: auth.Answer, Handle: create},
		{Pattern: "GET /v1/responses/{id}", Needs: auth.Read, Handle: get},
		{Pattern: "POST /v1/responses/{id}/cancel", Needs: auth.Read, Handle: cancel},
		{Pattern: "POST /v1/conversations", Needs: auth.Converse, Handle: createConversation},
	}}
}

func create(w http.ResponseWriter, r *http.Request) error {
	ctx, client := r.Context(), httpapi.ClientOf(r.Context())
	var b body
	req, err := openai.Read(w, r, &b)
	if err == nil {
		err = b.fill(req)
	}
	if err == nil && b.PreviousResponseID != "" {
		err = continueFrom(ctx, client, b.PreviousResponseID, req)
	}
	if err != nil {
		return err
	}
	run, from, err := req.Begin(ctx, client)
	if err != nil {
		return err
	}
	doors.Announce(w, run)
	known := doors.Snapshot{Ref: events.Ref{Agent: req.Agent, Session: req.Session}, Options: events.PromptOptions{Labels: req.Labels}, Began: time.Now()}
	if req.Agent == "" { // It only answers calls.
		known, err = doors.Look(ctx, client, run)
		if err != nil {
			return err
		}
	}
	resp := newResponse(idPrefix+openai.AnswerID(run, from), known)
	b.echoIn(resp)
	switch {
	case b.Stream:
		stream(w, r, newOutput(run, resp), req.Follow(ctx, client, run, from), -1)
		return nil
	case b.Background:
		resp.Status = "queued"
		return httpapi.WriteJSON(w, http.StatusOK, resp)
	}
	out := newOutput(run, resp)
	if err := out.gather(doors.Follow(ctx, client, run, from)); err != nil {
		return err
	}
	if resp.Error != nil {
		return openai.WriteFailure(w, *resp.Error)
	}
	return httpapi.WriteJSON(w, http.StatusOK, resp)
}

// continueFrom puts a request in the session of its previous response.
func continueFrom(ctx context.Context, client *auth.Client, id string, req *openai.Request) error {
	previous, _, err := find(ctx, client, id)
	if err != nil {
		return err
	}
	if req.Agent != "" && req.Agent != previous.Agent {
		return doors.Invalid("the previous response is from the model %s, and a conversation stays with one agent", previous.Agent)
	}
	req.Agent, req.Session, req.Owner, req.Follows = previous.Agent, previous.Session, previous.Owner, previous.Run
	for _, wait := range previous.Waits {
		// The prompt would wait behind it. A run that waits only for the client's tools is cancelled instead.
		if wait.Kind != doors.ClientTool && !req.HasAnswers() {
			return doors.Invalid("the previous response waits for an answer about %s (%s); give that, or cancel the response", wait.Name, wait.ID)
		}
	}
	return nil
}

const idPrefix = "resp_"

var idFormat = regexp.MustCompile(`^(` + idPrefix + `)?(r_[a-z0-9]+)(?:_(\d{1,7})_(\d{1,7}))?$`)

// find returns the run of a response, and where in it the response begins. A run's own id
// stands for all of that run, up to the pause that it is in now.
func find(ctx context.Context, client *auth.Client, id string) (run doors.Snapshot, from doors.From, err error) {
	parts := idFormat.FindStringSubmatch(id)
	if parts != nil {
		run, err = doors.Look(ctx, client, parts[2])
	}
	switch {
	case parts == nil, errors.Is(err, keel.ErrUnknownRun):
		return run, from, httpapi.Refuse(http.StatusNotFound, "there is no response %q", text.Line(id, 80))
	case parts[1] == "":
		return run, run.From, err
	}
	from.After, _ = strconv.Atoi(parts[3]) // Each is a number, or empty.
	from.Settled, _ = strconv.Atoi(parts[4])
	return run, from, err
}

func get(w http.ResponseWriter, r *http.Request) error {
	ctx, client, id, query := r.Context(), httpapi.ClientOf(r.Context()), r.PathValue("id"), r.URL.Query()
	after, err := strconv.ParseInt(cmp.Or(query.Get("starting_after"), "-1"), 10, 64)
	if err != nil {
		return doors.Invalid("starting_after must be the sequence_number of an event")
	}
	var b body
	if r.ContentLength != 0 { // The Go SDK asks for a stream in the body of its GET.
		if err := httpapi.ReadJSON(w, r, &b); err != nil {
			return err
		}
	}
	run, from, err := find(ctx, client, id)
	if err != nil {
		return err
	}
	doors.Announce(w, run.Run)
	out := newOutput(run.Run, newResponse(id, run))
	if b.Stream || strings.EqualFold(query.Get("stream"), "true") {
		out.splitLogged = after < 0
		stream(w, r, out, openai.WithoutVoid(doors.Follow(ctx, client, run.Run, from), run.Void), after)
		return nil
	}
	if run.Status == events.StatusQueued {
		out.response.Status = "queued"
	}
	if err := out.gather(doors.Replay(ctx, client, run.Run, from)); err != nil {
		return err
	}
	return httpapi.WriteJSON(w, http.StatusOK, out.response)
}

// cancel stops the response's run, and answers with how that ended.
func cancel(w http.ResponseWriter, r *http.Request) error {
	ctx, client, id := r.Context(), httpapi.ClientOf(r.Context()), r.PathValue("id")
	run, from, err := find(ctx, client, id)
	if err != nil {
		return err
	}
	if err := doors.Cancel(ctx, client, run.Run, ""); err != nil {
		return err
	}
	doors.Announce(w, run.Run)
	from.Settled = math.MaxInt // No pause is left.
	out := newOutput(run.Run, newResponse(id, run))
	if err := out.gather(doors.Follow(ctx, client, run.Run, from)); err != nil {
		return err
	}
	return httpapi.WriteJSON(w, http.StatusOK, out.response)
}

// stream sends a response's events that are numbered above after. It ends with the whole response, or with an error.
func stream(w http.ResponseWriter, r *http.Request, out *output, updates iter.Seq2[doors.Update, error], after int64) {
	s := httpapi.OpenStream(w, r)
	defer s.Close()
	out.after, out.send = after, func(e event) { s.Send(e.Type, e) }
	out.begin()
	for u, err := range updates {
		if err != nil {
			out.breakOff(openai.Broken(r.Context(), err))
			return
		}
		if u.Kind == doors.Void && out.clientHas(u) {
			out.breakOff(openai.Voided(out.run, "you can get or stream this response again from its start"))
			return
		}
		out.add(u)
		if out.over {
			s.SendText("[DONE]")
			return
		}
	}
}

// createConversation only makes up a name. A session begins with its first prompt, and any name will do.
func createConversation(w http.ResponseWriter, r *http.Request) error {
	var given struct {
		Items    []json.RawMessage `json:"items"`
		Metadata map[string]string `json:"metadata"`
	}
	if r.ContentLength != 0 {
		if err := httpapi.ReadJSON(w, r, &given); err != nil {
			return err
		}
	}
	if len(given.Items) > 0 || len(given.Metadata) > 0 {
		return doors.Invalid("a conversation begins empty, with no items or metadata; send those with its first response")
	}
	return httpapi.WriteJSON(w, http.StatusOK, struct {
		ID        string   `json:"id"`
		Object    string   `json:"object"`
		CreatedAt int64    `json:"created_at"`
		Metadata  struct{} `json:"metadata"`
	}{ID: "conv_" + strings.ToLower(rand.Text()), Object: "conversation", CreatedAt: time.Now().Unix()})
}
