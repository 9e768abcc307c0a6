package httpapi

import (
	"errors"
	"io"
	"net/http"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

func answerCall(w http.ResponseWriter, r *http.Request) error {
	body, err := readFields[struct {
		CallID string      `json:"call_id"`
		Output *bus.Output `json:"output"`
		Error  string      `json:"error"`
		By     string      `json:"by"`
	}](w, r, `{"call_id": "…", "output": "…"}, or has "error" in place of "output"`)
	if err != nil {
		return err
	}
	if err := (bus.Control{Output: body.Output, Error: body.Error}).CheckAnswer(); err != nil {
		return err
	}
	run := r.PathValue("run")
	err = clientOf(r).Answer(r.Context(), run, keel.Reply{CallID: body.CallID, Output: body.Output.Text(), Error: body.Error, By: body.By})
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, controlReply{Run: run, OK: true})
}

// takeJobResult serves a long job's result URL, whose token is all the credential that it needs.
func (a *API) takeJobResult(w http.ResponseWriter, r *http.Request) error {
	body, err := readJobResult(r)
	if err != nil {
		return err
	}
	run := r.PathValue("run")
	err = a.client.PostJobResult(r.Context(), run, r.PathValue("token"), body, r.Header.Get(bus.ErrorHeader))
	switch {
	case errors.Is(err, keel.ErrUnknownRun):
		return refuse(http.StatusNotFound, "no call has this result URL")
	case statusOf(err) >= http.StatusInternalServerError && err != nil:
		// The sender is a stranger, and the text may name subjects and servers.
		a.opts.Logger.Warn("cannot take a job's result", "error", err)
		return refuse(http.StatusServiceUnavailable, "Keel cannot take the result now; post it again later")
	case err != nil:
		return err
	}
	return writeJSON(w, http.StatusOK, controlReply{Run: run, OK: true})
}

// readJobResult returns the start of a body of any length and type, which is all that a result keeps.
// A job that was refused may never post again, and its run would wait until the timeout.
func readJobResult(r *http.Request) ([]byte, error) {
	if err := checkUncompressed(r); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, events.MaxAnswer))
	if err == nil {
		_, err = io.Copy(io.Discard, r.Body) // Some clients fail if they cannot send it all.
	}
	if err != nil {
		return nil, invalid("the body did not arrive whole: %v", err)
	}
	return body, nil
}
