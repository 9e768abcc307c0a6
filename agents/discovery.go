package agents

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

// Each worker advertises its agents, tools and providers, and reads what the others do. That is
// how it tells work that is another's from work that nobody can do any more.

// advertise says what this worker can run. One that is stopping keeps only its agents, so that
// their prompts wait through a restart and are not refused as unknown.
func (w *Worker) advertise(ctx context.Context, stopping bool) error {
	catalog := w.config.Catalog
	ad := kv.Advertisement{Worker: w.config.ID, Host: w.config.Host, Providers: catalog.models.Services(), Reserved: w.reservedHere()}
	if w.config.Tools && !stopping {
		for _, tool := range catalog.tools.All() {
			ad.Tools = append(ad.Tools, tool.Spec())
		}
	}
	if w.config.Agents {
		ad.AnswerHook, ad.CheckHook = w.hasAnswerHook(), w.hasCheckHook()
		ad.Models = catalog.NamedModels()
		for _, spec := range catalog.Specs() {
			declared, _ := catalog.agent(spec.Name)
			agent := kv.AdvertisedAgent{Name: spec.Name, Description: declared.Description, Tools: make([]string, len(spec.Tools)), MaxRunning: spec.MaxRunning}
			agent.Model = declared.Model
			for i, tool := range spec.Tools {
				agent.Tools[i] = tool.Name
			}
			ad.Agents = append(ad.Agents, agent)
		}
	}
	catalog.mu.RLock()
	if !stopping {
		ad.Servers = catalog.servers
		if w.config.Agents {
			ad.Tools = append(ad.Tools, catalog.loopTools()...)
		}
	}
	catalog.mu.RUnlock()
	err := w.store.Advertise(ctx, ad)
	if err != nil {
		w.connection.markBroken()
	}
	return err
}

// workerDirectory caches the other workers' advertisements, to save a read for each run.
type workerDirectory struct {
	// outdated is set when the server tells of a new advertisement.
	outdated atomic.Bool

	mu   sync.Mutex
	read time.Time
	ads  []kv.Advertisement
}

// otherWorkers returns what the other workers advertise, and tells the catalog. Unless fresh
// is set, the answer may be as old as the interval between advertisements.
func (w *Worker) otherWorkers(fresh bool) ([]kv.Advertisement, error) {
	v := &w.directory
	v.mu.Lock()
	defer v.mu.Unlock()
	outdated := v.outdated.Swap(false)
	if !outdated && !fresh && time.Since(v.read) < kv.AdvertiseEvery {
		return v.ads, nil
	}
	ads, err := w.store.Advertisements(w.lifetime)
	if err != nil {
		v.outdated.Store(true)
		return nil, err
	}
	v.ads = slices.DeleteFunc(ads, func(ad kv.Advertisement) bool { return ad.Worker == w.config.ID })
	// Sorted, so that the same workers always make the same pinned agent.
	slices.SortFunc(v.ads, func(a, b kv.Advertisement) int { return strings.Compare(a.Worker, b.Worker) })
	v.read = time.Now()

	w.config.Catalog.setOtherWorkers(v.ads)
	return v.ads, nil
}

// checkAgentIsHere returns [bus.ErrElsewhere] for an agent that only other workers have. It
// returns nil for one that nobody has, so that this worker ends its runs with an error.
func (w *Worker) checkAgentIsHere(agent string) error {
	if _, here := w.config.Catalog.agent(agent); here {
		return nil
	}
	w.config.Reload()
	if _, here := w.config.Catalog.agent(agent); here {
		return nil
	}
	return w.advertisedElsewhere(agent)
}

// advertisedElsewhere returns [bus.ErrElsewhere] if another worker has an agent, or may be on its way back with it.
func (w *Worker) advertisedElsewhere(agent string) error {
	ads, err := w.otherWorkers(true)
	if err != nil {
		return err
	}
	elsewhere := slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return ad.Runs(agent) })
	if !elsewhere && !w.connection.isStable() {
		// An agent that no worker ever had is unknown at once.
		elsewhere, err = w.bus.Queues.Exists(w.lifetime, bus.Prompts(agent))
	}
	if elsewhere {
		return bus.ErrElsewhere
	}
	return err
}

// checkProvidersAreHere returns [bus.ErrElsewhere] for a run that was pinned under
// another config, if this worker lacks one of its providers and another has them all.
func (w *Worker) checkProvidersAreHere(agent *loop.PinnedAgent) error {
	hasAll := func(providers []string) bool {
		return !slices.ContainsFunc(agent.TextModels(), func(m events.ModelSpec) bool { return !slices.Contains(providers, m.Provider) })
	}
	if hasAll(w.config.Catalog.models.Services()) {
		return nil
	}
	ads, err := w.otherWorkers(true)
	if !w.connection.isStable() || slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return ad.Runs(agent.Name) && hasAll(ad.Providers) }) {
		return bus.ErrElsewhere
	}
	return err
}

// mayBeServed reports whether another worker advertises a tool, or may be about
// to. A host that is not empty is the only one that counts.
func (w *Worker) mayBeServed(tool, host string) bool {
	ads, err := w.otherWorkers(true)
	return err != nil || !w.connection.isStable() || slices.ContainsFunc(ads, func(ad kv.Advertisement) bool {
		return (host == "" || ad.Host == host) && slices.ContainsFunc(ad.Tools, func(t events.ToolSpec) bool { return t.Name == tool && !t.InLoop })
	})
}

// maxRunning is the lowest limit that any live worker has for an agent, or 0.
func (w *Worker) maxRunning(name string, ads []kv.Advertisement) int {
	agent, _ := w.config.Catalog.agent(name)
	limit := max(agent.MaxRunning, 0)
	for _, ad := range ads {
		for _, other := range ad.Agents {
			if other.Name == name && other.MaxRunning > 0 {
				limit = min(cmp.Or(limit, other.MaxRunning), other.MaxRunning)
			}
		}
	}
	return limit
}

// isReserved reports whether a subject is a tool's or a trigger's, in this process or any other.
// No reply is sent to such a subject, or a request could make Keel call a tool or fire a trigger.
func (w *Worker) isReserved(ctx context.Context, subject string) (bool, error) {
	covers := func(pattern string) bool { return naming.Within(subject, pattern) }
	if w.config.Skills != nil {
		w.config.Skills.Refresh() // A trigger takes events from when its skill was saved.
	}
	if slices.ContainsFunc(w.reservedHere(), covers) {
		return true, nil
	}
	ads, err := w.otherWorkers(false)
	if err != nil {
		return false, err
	}
	if slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return slices.ContainsFunc(ad.Reserved, covers) }) {
		return true, nil
	}

	// A stream keeps a trigger's events while no process that has the trigger is up.
	captured, err := w.bus.Streams.Captures(ctx, subject)
	if !captured {
		return false, err
	}
	stored, err := w.store.Triggers(ctx)
	if errors.Is(err, bus.ErrNoStreams) {
		return false, nil // No process has ever had the triggers role.
	}
	return slices.ContainsFunc(stored, func(t kv.Trigger) bool { return covers(t.Subject) }), err
}

// reservedHere returns the subjects that this process's tools call, that its agents
// may wait on, and that its triggers watch or reply on, whichever roles it has.
func (w *Worker) reservedHere() []string {
	var patterns []string
	for _, tool := range w.config.Catalog.tools.All() {
		patterns = append(patterns, tool.Spec().Subject)
	}
	for _, name := range w.config.Catalog.Names() {
		agent, _ := w.config.Catalog.agent(name)
		patterns = append(patterns, agent.WatchedSubjects()...)
	}
	if w.config.Skills != nil {
		for _, skill := range w.config.Skills.Snapshot().Find(skills.Query{}) {
			patterns = append(patterns, skill.Trigger.Event, skill.Trigger.Reply)
		}
	}
	patterns = slices.DeleteFunc(patterns, func(pattern string) bool { return pattern == "" })
	slices.Sort(patterns)
	return slices.Compact(patterns)
}

// connection tracks how long a worker has been in touch with NATS. Just after a restart of the
// server, workers that seem to be gone are only on their way back.
type connection struct {
	nc *nats.Conn

	mu          sync.Mutex
	reconnects  uint64
	established time.Time
}

// since returns when the connection was last established, or a little later.
func (l *connection) since() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.nc.Stats().Reconnects; n != l.reconnects {
		l.reconnects, l.established = n, time.Now()
	}
	return l.established
}

// markBroken starts the time again, after a failure that the client did not count as a reconnect.
func (l *connection) markBroken() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.established = time.Now()
}

// isStable reports whether every live worker has had time to advertise.
func (l *connection) isStable() bool { return time.Since(l.since()) > 2*kv.AdvertiseEvery }
