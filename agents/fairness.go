package agents

import (
	"sync"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/cache"
)

// An agent's queue of prompts is in order, and takes a while to give a ticket to each of a burst. The
// queue of all prompts has no such work, and so runs ahead. It lets other tenants' prompts overtake the burst.

const (
	// overtakeAfter is how far behind an agent's queue must be for a prompt to overtake.
	overtakeAfter = 64
	// mostOvertaking is how many of one tenant's prompts may be ahead of that queue, so that a second burst does not slow this one.
	mostOvertaking  = 32
	overtakingBytes = 4 << 20
)

// overtaking chooses the prompts that overtake. It only ever makes a ticket come sooner, so it may be lost.
type overtaking struct {
	mu sync.Mutex
	// reached has the latest prompt that each agent's own queue has delivered to this process.
	reached map[string]uint64
	tenants *cache.Cache[agentTenant, promptsAhead]
}

type agentTenant struct{ agent, tenant string }

// promptsAhead describes a tenant's prompts that its agent's queue has not reached.
type promptsAhead struct {
	// last is the sequence of the latest, and overtook counts those that overtook.
	last     uint64
	overtook int
	// inOrder says that one was left to the agent's queue, so that no later one may overtake.
	inOrder bool
}

func newOvertaking() *overtaking {
	return &overtaking{reached: map[string]uint64{}, tenants: cache.New[agentTenant, promptsAhead](overtakingBytes)}
}

// following wraps the handler of an agent's own queue, to learn how far that has got.
func (o *overtaking) following(agent string, handle bus.Handler) bus.Handler {
	return func(d bus.Delivery) error {
		o.mu.Lock()
		o.reached[agent] = max(o.reached[agent], d.Seq)
		o.mu.Unlock()
		return handle(d)
	}
}

// allows reports whether a prompt is to overtake.
func (o *overtaking) allows(q bus.Queued) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	key, reached := agentTenant{q.Ref.Agent, q.Ref.Tenant}, o.reached[q.Ref.Agent]
	ahead, _ := o.tenants.Get(key)
	if ahead.last <= reached {
		ahead = promptsAhead{}
	}
	ahead.last, ahead.overtook = max(ahead.last, q.Seq), ahead.overtook+1
	ahead.inOrder = ahead.inOrder || reached == 0 || q.Seq <= reached+overtakeAfter || ahead.overtook > mostOvertaking
	o.tenants.AddSized(key, ahead, 128+len(key.tenant))
	return !ahead.inOrder
}

// overtake wakes a prompt's session now, if it would otherwise wait behind another tenant's burst.
// The prompt's delivery by its own queue does whatever fails here.
func (w *Worker) overtake(d bus.Delivery) {
	q := bus.ReadPrompt(d.Msg)
	allowed := w.overtaking.allows(q)
	if !allowed {
		return
	}
	if q.NeedsRouting() {
		_ = w.bus.Inbox.RouteAhead(w.lifetime, q) // It is delivered again from its session's subject.
		return
	}
	d.Count++ // Only the first delivery by its own queue may take the shortcut.
	_ = w.onPrompt(d)
}
