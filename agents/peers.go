package agents

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// peerView keeps a catalog's picture of the other workers, without a read for each run.
type peerView struct {
	// outdated is set when the server tells of a new advertisement.
	outdated atomic.Bool

	mu   sync.Mutex
	read time.Time
	ads  []kv.Advertisement
}

// peers returns what the other workers advertise. If sure, it asks the server.
func (w *Worker) peers(sure bool) ([]kv.Advertisement, error) {
	v := &w.view
	v.mu.Lock()
	defer v.mu.Unlock()
	if outdated := v.outdated.Swap(false); !outdated && !sure && time.Since(v.read) < kv.AdvertiseEvery {
		return v.ads, nil
	}
	ads, err := w.store.Advertisements(w.life)
	if err != nil {
		v.outdated.Store(true)
		return nil, err
	}
	v.ads = slices.DeleteFunc(ads, func(ad kv.Advertisement) bool { return ad.Worker == w.config.ID })
	// Sorted, so that the same workers always make the same pinned agent.
	slices.SortFunc(v.ads, func(a, b kv.Advertisement) int { return strings.Compare(a.Worker, b.Worker) })
	v.read = time.Now()

	catalog := w.config.Catalog
	catalog.mu.Lock()
	defer catalog.mu.Unlock()
	catalog.peers = v.ads
	catalog.changes++
	return v.ads, nil
}

// leaveIfElsewhere returns [bus.ErrElsewhere] for an agent that only other workers have.
func (w *Worker) leaveIfElsewhere(agent string) error {
	if _, here := w.config.Catalog.agent(agent); here {
		return nil
	}
	w.config.Reload()
	if _, here := w.config.Catalog.agent(agent); here {
		return nil
	}
	return w.advertisedElsewhere(agent)
}

func (w *Worker) advertisedElsewhere(agent string) error {
	ads, err := w.peers(true)
	if err != nil {
		return err
	}
	elsewhere := slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return ad.Runs(agent) })
	if !elsewhere && !w.link.settled() {
		// An agent that no worker ever had is unknown at once.
		elsewhere, err = w.bus.Queues.Exists(w.life, bus.Prompts(agent))
	}
	if elsewhere {
		return bus.ErrElsewhere
	}
	return err
}

// leaveIfUnequipped returns [bus.ErrElsewhere] for a run that was pinned under
// another config, if this worker lacks one of its providers and another has them all.
func (w *Worker) leaveIfUnequipped(agent *pinned) error {
	equips := func(providers []string) bool {
		return !slices.ContainsFunc(agent.Models, func(m events.ModelSpec) bool { return !slices.Contains(providers, m.Provider) })
	}
	if equips(w.config.Catalog.models.Services()) {
		return nil
	}
	ads, err := w.peers(true)
	if !w.link.settled() || slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return ad.Runs(agent.Name) && equips(ad.Providers) }) {
		return bus.ErrElsewhere
	}
	return err
}

// mayBeServed reports whether another worker advertises a tool, or may be about
// to. A host that is not empty is the only one that counts.
func (w *Worker) mayBeServed(tool, host string) bool {
	ads, err := w.peers(true)
	return err != nil || !w.link.settled() || slices.ContainsFunc(ads, func(ad kv.Advertisement) bool {
		return (host == "" || ad.Host == host) && slices.ContainsFunc(ad.Tools, func(t events.ToolSpec) bool { return t.Name == tool && !t.InLoop })
	})
}

// maxRunning is the lowest limit that any live worker has for an agent, or 0.
func (w *Worker) maxRunning(name string, ads []kv.Advertisement) int {
	agent, _ := w.config.Catalog.agent(name)
	limit := max(agent.MaxRunning, 0)
	for _, ad := range ads {
		for _, other := range ad.Agents {
			if other.Name == name {
				limit = tighter(limit, other.MaxRunning)
			}
		}
	}
	return limit
}

// advertise says what this worker can run. One that is stopping keeps only its
// agents, so that their prompts wait through a restart.
func (w *Worker) advertise(ctx context.Context, stopping bool) error {
	catalog := w.config.Catalog
	ad := kv.Advertisement{Worker: w.config.ID, Host: w.config.Host, Providers: catalog.models.Services(), Reserved: w.reservedHere()}
	if w.config.Tools && !stopping {
		for _, tool := range catalog.tools.All() {
			ad.Tools = append(ad.Tools, tool.Spec())
		}
	}
	if w.config.Agents {
		for _, spec := range catalog.Specs() {
			ad.Agents = append(ad.Agents, kv.AdvertisedAgent{Name: spec.Name, Tools: toolNames(spec.Tools), MaxRunning: spec.MaxRunning})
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
		w.link.broke()
	}
	return err
}

func toolNames(tools []events.ToolSpec) []string {
	names := make([]string, len(tools))
	for i, tool := range tools {
		names[i] = tool.Name
	}
	return names
}
