package httpapi

import (
	"cmp"
	"errors"
	"iter"
	"net/http"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/naming"
)

type sessionPage struct {
	Sessions []keel.SessionInfo `json:"sessions"`
	Next     string             `json:"next,omitempty"`
}

func listSessions(w http.ResponseWriter, r *http.Request) error {
	agent, agentErr := agentOf(r)
	paging, err := readPaging(r.URL.Query())
	if err := cmp.Or(agentErr, err); err != nil {
		return err
	}
	of := events.Owner{Tenant: r.URL.Query().Get("tenant"), User: r.URL.Query().Get("user")}
	found := withNamePart(clientOf(r).Sessions(r.Context(), agent, of), r.URL.Query().Get("search"))
	sessions, next, err := pageOf(found, paging, func(s keel.SessionInfo) cursor {
		return cursor{naming.Digest(s.Tenant, s.User, s.Name), s.Updated}
	})
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, sessionPage{Sessions: sessions, Next: next})
}

// withNamePart keeps the sessions whose name contains some text, in any case.
func withNamePart(all iter.Seq2[keel.SessionInfo, error], part string) iter.Seq2[keel.SessionInfo, error] {
	part = strings.ToLower(part)
	return func(yield func(keel.SessionInfo, error) bool) {
		for s, err := range all {
			if err == nil && !strings.Contains(strings.ToLower(s.Name), part) {
				continue
			}
			if !yield(s, err) {
				return
			}
		}
	}
}

func getSession(w http.ResponseWriter, r *http.Request) error {
	agent, name, err := sessionOf(r)
	if err != nil {
		return err
	}
	client := clientOf(r)
	owner, named := ownerOf(r)
	session, err := client.Session(r.Context(), agent, owner, name)
	if errors.Is(err, keel.ErrUnknownSession) && !named && owner.User != "" && client.May(auth.Administer) {
		// What was prompted with no caller is the operator's too. Only a read looks there
		// unasked, since a delete that was sent twice would erase both.
		session, err = client.Session(r.Context(), agent, events.Owner{}, name)
	}
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, session)
}

func deleteSession(w http.ResponseWriter, r *http.Request) error {
	agent, name, err := sessionOf(r)
	if err != nil {
		return err
	}
	owner, _ := ownerOf(r)
	if err := clientOf(r).DeleteSession(r.Context(), agent, owner, name); err != nil {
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

// ownerOf returns whose session a request means: the caller's own, unless its query names another's.
// A user without a tenant is one of the caller's tenant.
func ownerOf(r *http.Request) (owner events.Owner, named bool) {
	query, caller := r.URL.Query(), clientOf(r).Caller()
	if !query.Has("tenant") && !query.Has("user") {
		return caller.Owner(), false
	}
	return events.Owner{Tenant: cmp.Or(query.Get("tenant"), caller.Tenant), User: query.Get("user")}, true
}
