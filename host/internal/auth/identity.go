package auth

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Permission is a kind of thing that a role may do.
type Permission int

// The permissions. The zero value is the strictest, so a route that names none is closed to tenants.
const (
	// Administer is for what all tenants and agents share, such as events, triggers, skills and metrics.
	Administer Permission = iota
	// Operate is forking and retrying runs, stating a prompt's caller, and managing keys.
	Operate
	// Converse is prompting, cancelling, and deleting sessions.
	Converse
	// Answer is approving, denying and answering calls. A user approves only those that a rule leaves to it.
	Answer
	// Inspect is reading all of a run: its state, its bound arguments, and what the model was sent.
	Inspect
	// Read is reading and following conversations.
	Read
)

// granted is what each role may do. [Administer] belongs to no role: see [identity.may].
var granted = map[events.CallerRole][]Permission{
	events.CallerUser:     {Read, Converse, Answer},
	events.CallerViewer:   {Read, Inspect},
	events.CallerApprover: {Read, Inspect, Answer},
	events.CallerOperator: {Read, Inspect, Answer, Converse, Operate},
}

// identity is who sent a request, and what its credentials are limited to.
type identity struct {
	events.Caller
	// agents is glob patterns for the only agents that it reaches, if there are any.
	agents   []string
	forUsers bool
	// expires is when the credentials stop working, or zero for never.
	expires time.Time
	// recheck says why the credentials no longer pass. It is nil if they always will.
	recheck func(context.Context) error
}

// operator is whoever has the runtime's token. It has no name, so its prompts have no caller.
func operator() identity { return identity{Caller: events.Caller{Role: events.CallerOperator}} }

// forUser returns the identity with the user that a backend names in a request's header.
func (id identity) forUser(header http.Header) (identity, error) {
	switch named := header.Values(bus.UserHeader); {
	case len(named) == 0:
		return id, nil
	case !id.forUsers && id.may(Operate) && header.Get("Keel-Run") != "":
		return id, nil // One of Keel's own tool calls, whose headers name the caller of its run.
	case !id.forUsers:
		return id, refuse(ErrForbidden, "only a key that was made with --for-users may send the header %s", bus.UserHeader)
	case len(named) > 1 || named[0] == "":
		// A backend's bug must not give all its users one set of sessions.
		return id, refuse(ErrInvalid, "the header %s is empty or repeated; name one user", bus.UserHeader)
	default:
		id.User = named[0]
	}
	if err := id.Check(); err != nil {
		return id, refuse(ErrInvalid, "the header %s: %v", bus.UserHeader, err)
	}
	return id, nil
}

func (id identity) may(p Permission) bool {
	if p == Administer {
		// An event can start any agent, and metrics name them all, so a limit to some agents rules it out too.
		return id.reachesAllTenants() && len(id.agents) == 0
	}
	return slices.Contains(granted[id.Role], p)
}

func (id identity) require(p Permission) error {
	switch {
	case id.may(p):
		return nil
	case p == Administer:
		return refuse(ErrForbidden, "all tenants share this, so it needs an operator with no tenant and no limit to some agents")
	}
	return refuse(ErrForbidden, "the role %s may not do this", id.Role)
}

func (id identity) reachesAllTenants() bool {
	return id.Role == events.CallerOperator && id.Tenant == ""
}

func (id identity) reachesAgent(agent string) bool {
	return len(id.agents) == 0 || text.MatchesAny(id.agents, agent)
}

// reaches reports whether an owner's runs and sessions with an agent exist, as far as the identity can tell.
func (id identity) reaches(agent string, owner events.Owner) bool {
	return id.reachesAgent(agent) && id.reachesOwner(owner)
}

// reachesOwner takes having no tenant for being in one more, in every role but the operator's.
func (id identity) reachesOwner(owner events.Owner) bool {
	if id.Role == events.CallerUser {
		return owner == id.Owner()
	}
	return id.reachesAllTenants() || owner.Tenant == id.Tenant
}

// confine narrows a filter to the runs that the identity reaches, so that a list or a count never
// reads another's. A filter that names another's then matches nothing.
func (id identity) confine(f keel.Filter) (keel.Filter, error) {
	if !id.may(Inspect) {
		// Whether a filter matches would tell what is hidden.
		if f.Skill != "" || f.Model != "" {
			return f, refuse(ErrForbidden, "the role %s may not filter by skill or model", id.Role)
		}
		f.SkipErrors, f.OwnScores = true, true
	}
	if len(id.agents) > 0 {
		if f.Agents != nil {
			return f, refuse(ErrInvalid, "a key for some agents cannot filter by patterns of its own; name one agent")
		}
		f.Agents = id.agents
	}
	others := false
	if !id.reachesAllTenants() {
		others = f.Tenant != "" && f.Tenant != id.Tenant || f.NoTenant && id.Tenant != ""
		f.Tenant, f.NoTenant = id.Tenant, id.Tenant == ""
	}
	if id.Role == events.CallerUser {
		others = others || f.User != "" && f.User != id.User
		f.User = id.User
	}
	if others {
		f.Agents = []string{}
	}
	return f, nil
}

// recorded is the caller that goes in the log. The runtime's token has none.
func (id identity) recorded() events.Caller {
	if id.User == "" {
		return events.Caller{}
	}
	return id.Caller
}
