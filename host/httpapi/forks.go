package httpapi

import (
	"cmp"
	"errors"
	"net/http"
	"strconv"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

func (a *API) getRequest(w http.ResponseWriter, r *http.Request) error {
	step, err := strconv.Atoi(r.PathValue("step"))
	if err != nil || step < 1 {
		return refuse(http.StatusNotFound, "there is no step %q; steps are numbers from 1", text.Line(r.PathValue("step"), 40))
	}
	recording, err := a.client.Record(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	request, err := recording.Request(step)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, request)
}

func (a *API) retry(w http.ResponseWriter, r *http.Request) error {
	if _, err := readFields[struct{}](w, r, "{}, since a retry takes no fields; to change something, fork"); err != nil {
		return err
	}
	key, err := idempotencyKey(r)
	if err != nil {
		return err
	}
	ref, err := a.client.RetryWithID(r.Context(), r.PathValue("run"), key)
	if err != nil {
		return err
	}
	return writeAccepted(w, ref)
}

func (a *API) fork(w http.ResponseWriter, r *http.Request) error {
	const example = `{"at": 2}, and may add "model", "system", "results", "session", "live" and "id"`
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
	ref, err := a.client.Fork(r.Context(), r.PathValue("run"), fork)
	if errors.Is(err, keel.ErrCannotTakeUp) {
		return invalid("%v", err) // The run has no such step or call.
	}
	if err != nil {
		return err
	}
	return writeAccepted(w, ref)
}
