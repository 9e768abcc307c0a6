package events

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// The limits on names and labels, in bytes. A tenant, a user and a session together fit
// in the part of a subject that a session with no owner has to itself.
const (
	maxTenant       = 128
	maxUser         = 256
	maxOwnedSession = 512
	maxLabels       = 32
	maxLabelValue   = 256
)

// Caller is who sent a prompt, an approval or a cancel. The zero value is nobody in
// particular: the operator's own services on NATS.
type Caller struct {
	// Tenant and User are exact, case included. Either may be empty.
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
	// Role is set by the HTTP API, which enforces it. Elsewhere it is only a record.
	Role CallerRole `json:"role,omitempty"`
}

// CallerRole says what a [Caller] may do over HTTP.
type CallerRole string

// The roles of a [Caller].
const (
	// CallerUser prompts agents, and manages its own runs and sessions.
	CallerUser CallerRole = "user"
	// CallerViewer reads its tenant's runs.
	CallerViewer CallerRole = "viewer"
	// CallerApprover reads its tenant's runs, and approves or denies their calls.
	CallerApprover CallerRole = "approver"
	// CallerOperator may do everything, within its tenant if it has one.
	CallerOperator CallerRole = "operator"
)

// Owner returns whose the caller's sessions and runs are.
func (c Caller) Owner() Owner { return Owner{Tenant: c.Tenant, User: c.User} }

// String returns "tenant/user", or "user" or "tenant/" if the other is empty. It is for
// people: a name may have a slash of its own.
func (c Caller) String() string {
	if c.Tenant == "" {
		return c.User
	}
	return c.Tenant + "/" + c.User
}

// Check returns an error for an unknown role, or for a name that is too long or would not
// arrive unchanged in a header. The zero value passes.
func (c Caller) Check() error {
	if !slices.Contains([]CallerRole{"", CallerUser, CallerViewer, CallerApprover, CallerOperator}, c.Role) {
		return fmt.Errorf("there is no role %q; use user, viewer, approver or operator", text.Line(string(c.Role), 80))
	}
	return cmp.Or(checkCallerName("tenant", c.Tenant, maxTenant), checkCallerName("user", c.User, maxUser))
}

func checkCallerName(what, name string, limit int) error {
	switch {
	case len(name) > limit:
		return fmt.Errorf("the %s's name has %d bytes and the limit is %d; use a shorter one", what, len(name), limit)
	case !utf8.ValidString(name) || strings.ContainsRune(name, utf8.RuneError):
		// JSON replaces bad bytes with U+FFFD, so two different names could arrive as one.
		return fmt.Errorf("the %s's name is not UTF-8 text", what)
	case strings.ContainsFunc(name, unicode.IsControl) || strings.TrimSpace(name) != name:
		return fmt.Errorf("the %s's name %q has a control character, or begins or ends with a space; remove it", what, name)
	}
	return nil
}

const callerForm = `{"tenant": "…", "user": "…"}, with either or both, and neither empty`

// statedCaller is a prompt's caller. It takes no unknown key and no empty name, since either
// mistake would give a customer's run to someone else.
type statedCaller Caller

func (c *statedCaller) UnmarshalJSON(raw []byte) error {
	var fields map[string]*name
	if err := json.Unmarshal(raw, &fields); err != nil {
		return err
	}
	if len(fields) == 0 {
		return errors.New("it names nobody")
	}
	var stated Caller
	into := map[string]*string{"tenant": &stated.Tenant, "user": &stated.User, "role": (*string)(&stated.Role)}
	for key, value := range fields {
		if into[key] == nil || value == nil || *value == "" {
			return fmt.Errorf("%q is unknown or empty", key)
		}
		*into[key] = string(*value)
	}
	*c = statedCaller(stated)
	return nil
}

// statesCaller tells a prompt's caller from other data of that name, such as a phone call's.
func statesCaller(raw json.RawMessage) bool {
	return raw != nil && new(statedCaller).UnmarshalJSON(raw) == nil
}

// Owner is whose a session and its runs are. Each owner has its own session names and prompt
// ids. The zero value is the operator, who owns whatever was prompted with no [Caller].
type Owner struct {
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
}

// Caller returns the owner as a caller with no role, such as to send a prompt from a tool on its behalf.
func (o Owner) Caller() Caller { return Caller{Tenant: o.Tenant, User: o.User} }

// RefOf returns the run that the owner's prompt with this id starts. An empty session means
// one of the prompt's own.
func (o Owner) RefOf(agent, session, promptID string) Ref {
	if session == "" {
		session = naming.Unnamed(promptID)
	}
	ref := Ref{Agent: agent, Session: session, Owner: o}
	ref.Run = "r_" + naming.Digest(agent, ref.SessionKey(), promptID)
	return ref
}

// CheckSession returns an error if name is not UTF-8, or too long for a session of this owner.
func (o Owner) CheckSession(name string) error {
	if o != (Owner{}) && len(name) > maxOwnedSession {
		return fmt.Errorf("the session's name has %d bytes and the limit for a caller's is %d; use a shorter one", len(name), maxOwnedSession)
	}
	return naming.Check("session's name", name)
}

// keySeparator is a byte that UTF-8 text never has, so no name can pass for another owner's key.
const keySeparator = "\xff"

// SessionKey returns the name that the session is stored under in subjects and keys: its plain
// name if it has no owner, and otherwise the tenant, the user and that name. It is not text,
// so keep it out of JSON and away from people. [ParseSessionKey] is its inverse.
func (r Ref) SessionKey() string {
	if r.Owner == (Owner{}) {
		return r.Session
	}
	return r.Tenant + keySeparator + r.User + keySeparator + r.Session
}

// ParseSessionKey returns the owner and the plain name of the session that is stored under key.
func ParseSessionKey(key string) (owner Owner, session string) {
	tenant, rest, _ := strings.Cut(key, keySeparator)
	user, session, owned := strings.Cut(rest, keySeparator)
	if !owned || tenant+user == "" {
		return Owner{}, key
	}
	return Owner{Tenant: tenant, User: user}, session
}

var labelName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_./:-]{0,63}$`)

// CheckLabels returns an error if a prompt cannot have these labels.
func CheckLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return fmt.Errorf("the prompt has %d labels and the limit is %d; send fewer", len(labels), maxLabels)
	}
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		switch value := labels[name]; {
		case !labelName.MatchString(name):
			return fmt.Errorf("the label name %q must have 1 to 64 letters, digits or any of _ . / : -, and begin with a letter or a digit", text.Line(name, 80))
		case len(value) > maxLabelValue || !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl):
			return fmt.Errorf("the label %s must be one line of text, of at most %d bytes", name, maxLabelValue)
		}
	}
	return nil
}
