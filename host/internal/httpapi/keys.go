package httpapi

import (
	"net/http"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func getProfile(w http.ResponseWriter, r *http.Request) error {
	return writeJSON(w, http.StatusOK, clientOf(r).Profile())
}

func listKeys(w http.ResponseWriter, r *http.Request) error {
	keys, err := clientOf(r).Keys(r.Context())
	if err != nil {
		return err
	}
	return writeList(w, "keys", keys)
}

// keyRequest is the body of POST /v1/keys.
type keyRequest struct {
	Name      string            `json:"name"`
	Role      events.CallerRole `json:"role"`
	Tenant    *string           `json:"tenant"`
	Agents    []string          `json:"agents"`
	ForUsers  bool              `json:"for_users"`
	ExpiresIn *string           `json:"expires_in"`
}

// key refuses a limit that is given and empty, so that an unset variable does not make a key that reaches more than was meant.
func (k keyRequest) key() (keel.Key, error) {
	key := keel.Key{Name: k.Name, Role: k.Role, Agents: k.Agents, ForUsers: k.ForUsers}
	if k.Agents != nil && len(k.Agents) == 0 {
		return key, invalid("agents is empty; name some, or leave it out")
	}
	if k.Tenant != nil {
		if *k.Tenant == "" {
			return key, invalid("tenant is empty; name one, or leave it out")
		}
		key.Tenant = *k.Tenant
	}
	if k.ExpiresIn != nil {
		lifetime, err := text.ParseDuration(*k.ExpiresIn)
		if err != nil || lifetime == 0 {
			return key, invalid("expires_in takes a duration such as 12h or 90d, and not %q", text.Line(*k.ExpiresIn, 40))
		}
		key.Expires = time.Now().Add(lifetime)
	}
	return key, nil
}

func addKey(w http.ResponseWriter, r *http.Request) error {
	body, err := readFields[keyRequest](w, r, `{"name": "ann", "role": "user"}, and may add "tenant", "agents", "for_users" and "expires_in"`)
	if err != nil {
		return err
	}
	key, err := body.key()
	if err != nil {
		return err
	}
	secret, err := clientOf(r).AddKey(r.Context(), key)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, map[string]string{"name": key.Name, "key": secret})
}

func revokeKey(w http.ResponseWriter, r *http.Request) error {
	if err := clientOf(r).RevokeKey(r.Context(), r.PathValue("key")); err != nil {
		return err
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}
