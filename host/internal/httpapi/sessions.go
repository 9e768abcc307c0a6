package httpapi

import (
	"cmp"
	"net/http"

	"github.com/keel-agents/keel"
)

type sessionPage struct {
	Sessions []keel.SessionInfo `json:"sessions"`
	Next     string             `json:"next,omitempty"`
}

func (a *API) listSessions(w http.ResponseWriter, r *http.Request) error {
	agent, agentErr := agentOf(r)
	paging, err := readPaging(r.URL.Query())
	if err := cmp.Or(agentErr, err); err != nil {
		return err
	}
	sessions, next, err := pageOf(a.client.Sessions(r.Context(), agent), paging, func(s keel.SessionInfo) cursor { return cursor{s.Name, s.Updated} })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, sessionPage{Sessions: sessions, Next: next})
}

func (a *API) getSession(w http.ResponseWriter, r *http.Request) error {
	agent, name, err := sessionOf(r)
	if err != nil {
		return err
	}
	session, err := a.client.Session(r.Context(), agent, name)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, session)
}

func (a *API) deleteSession(w http.ResponseWriter, r *http.Request) error {
	agent, name, err := sessionOf(r)
	if err != nil {
		return err
	}
	if err := a.client.DeleteSession(r.Context(), agent, name); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

func sessionOf(r *http.Request) (agent, name string, err error) {
	agent, err = agentOf(r)
	name = cmp.Or(r.URL.Query().Get("name"), r.PathValue("session"))
	if name == "" {
		return "", "", invalid("the session's name is missing from the end of the path")
	}
	return agent, name, cmp.Or(err, checkName("session's name", name))
}
