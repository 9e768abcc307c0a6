package keel

import (
	"context"
	"maps"
	"slices"

	"github.com/keel-agents/keel/kv"
)

// Agent is an agent that some live process runs.
type Agent struct {
	Name string `json:"name"`
	// Tools names the tools that it may use.
	Tools []string `json:"tools"`
	// Hosts names the hosts of the processes that run it.
	Hosts      []string `json:"hosts"`
	MaxRunning int      `json:"max_running,omitempty"`
}

// Agents returns the agents that the live processes run, sorted by name.
func (c *Client) Agents(ctx context.Context) ([]Agent, error) {
	ads, err := kv.New(c.bus).Advertisements(ctx)
	byName := map[string]Agent{}
	for _, ad := range ads {
		for _, a := range ad.Agents {
			known := byName[a.Name]
			byName[a.Name] = Agent{
				Name: a.Name, MaxRunning: a.MaxRunning,
				Tools: sortedSet(append(known.Tools, a.Tools...)), Hosts: sortedSet(append(known.Hosts, ad.Host)),
			}
		}
	}
	var all []Agent
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		all = append(all, byName[name])
	}
	return all, err
}
