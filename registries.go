package keel

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/skills"
)

// Agent is an agent that some live process runs.
type Agent struct {
	Name string `json:"name"`
	// Description is what its config tells other agents about it.
	Description string `json:"description,omitempty"`
	// Tools names the tools that it may use.
	Tools []string `json:"tools"`
	// Hosts names the hosts of the processes that run it.
	Hosts      []string `json:"hosts"`
	MaxRunning int      `json:"max_running,omitempty"`
}

// Agents returns the agents that the live processes run, sorted by name.
func (c *Client) Agents(ctx context.Context) ([]Agent, error) {
	ads, err := c.store().Advertisements(ctx)
	byName := map[string]Agent{}
	for _, ad := range ads {
		for _, a := range ad.Agents {
			known := byName[a.Name]
			byName[a.Name] = Agent{
				Name: a.Name, Description: a.Description, MaxRunning: a.MaxRunning,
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

// Tool is a tool that some live process serves.
type Tool struct {
	events.ToolSpec
	// Hosts names the hosts of the processes that serve it.
	Hosts []string `json:"hosts"`
	// Agents names the agents that may use it.
	Agents []string `json:"agents"`
}

// Tools returns the tools that the live processes serve, sorted by name.
func (c *Client) Tools(ctx context.Context) ([]Tool, error) {
	ads, err := c.store().Advertisements(ctx)
	byName, users := map[string]Tool{}, map[string][]string{}
	for _, ad := range ads {
		for _, spec := range ad.Tools {
			tool, listed := byName[spec.Name]
			if !listed || tool.InLoop { // A configured tool shadows the loop's own.
				tool.ToolSpec = spec
			}
			tool.Hosts = sortedSet(append(tool.Hosts, ad.Host))
			byName[spec.Name] = tool
		}
		for _, agent := range ad.Agents {
			for _, name := range agent.Tools {
				users[name] = append(users[name], agent.Name)
			}
		}
	}
	var all []Tool
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		tool := byName[name]
		tool.Agents = sortedSet(users[name])
		all = append(all, tool)
	}
	return all, err
}

func sortedSet(names []string) []string {
	return append([]string{}, slices.Compact(slices.Sorted(slices.Values(names)))...)
}

// MCPServer is an MCP server as one process sees it.
type MCPServer struct {
	events.ServerStatus
	Host string `json:"host"`
}

// MCPServers returns the MCP servers of the live processes, sorted by name.
func (c *Client) MCPServers(ctx context.Context) ([]MCPServer, error) {
	ads, err := c.store().Advertisements(ctx)
	var all []MCPServer
	for _, ad := range ads {
		for _, status := range ad.Servers {
			all = append(all, MCPServer{ServerStatus: status, Host: ad.Host})
		}
	}
	slices.SortFunc(all, func(a, b MCPServer) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Host, b.Host)) })
	return all, err
}

// AddMCP has every process with the tools role connect to an MCP server, replacing any of the same
// name. config is a JSON object with the keys of an entry under mcp in keel.yaml. The request is
// stored, and applies after restarts too.
//
// It returns the server's status in the first process to answer; one that is down is not an error.
// It fails if config is invalid, and with [ErrNoRuntime] if no process has the tools role.
func (c *Client) AddMCP(ctx context.Context, name string, config json.RawMessage) (status events.ServerStatus, err error) {
	reply, err := c.bus.Requests.Send(ctx, bus.MCPSubject("add", name), config)
	if err == nil {
		err = json.Unmarshal(reply, &status)
	}
	if err != nil {
		return status, fmt.Errorf("add the MCP server %s: %w", name, err)
	}
	return status, nil
}

// RemoveMCP has every process with the tools role disconnect from a server, after restarts too.
// It fails if there is none of that name, and with [ErrNoRuntime] if no process has the tools role.
func (c *Client) RemoveMCP(ctx context.Context, name string) error {
	if _, err := c.bus.Requests.Send(ctx, bus.MCPSubject("remove", name), nil); err != nil {
		return fmt.Errorf("remove the MCP server %s: %w", name, err)
	}
	return nil
}

// Skills returns a runtime's skills that match a query, without their bodies. The zero query
// matches all. It returns [ErrNoRuntime] if no process with the agents role is up.
func (c *Client) Skills(ctx context.Context, query skills.Query) ([]skills.Skill, error) {
	var all []skills.Skill
	for {
		request, err := json.Marshal(skills.ListRequest{Query: query, Offset: len(all)})
		if err != nil {
			return nil, err
		}
		reply, err := c.bus.Requests.Send(ctx, bus.ListSkillsSubject, request)
		if err != nil {
			return nil, err
		}
		var page skills.ListResponse
		if err := json.Unmarshal(reply, &page); err != nil {
			return nil, err
		}
		all = append(all, page.Skills...)
		if !page.More {
			return all, nil
		}
	}
}

// SkillProblems returns the first 100 mistakes in a runtime's skills, sorted by path. A skill that an edit broke is
// still among [Client.Skills], in its last good version. It returns [ErrNoRuntime] if no process with the agents role is up.
func (c *Client) SkillProblems(ctx context.Context) ([]skills.ListedProblem, error) {
	request, err := json.Marshal(skills.ListRequest{Problems: true})
	if err != nil {
		return nil, err
	}
	reply, err := c.bus.Requests.Send(ctx, bus.ListSkillsSubject, request)
	if err != nil {
		return nil, err
	}
	var page skills.ListResponse
	err = json.Unmarshal(reply, &page)
	return page.Problems, err
}

// Skill returns one of a runtime's skills, with the first 128 KiB of its body. It fails if the
// skill is unknown or broken, and with [ErrNoRuntime] if no process with the agents role is up.
func (c *Client) Skill(ctx context.Context, id string) (skill skills.Skill, err error) {
	reply, err := c.bus.Requests.Send(ctx, bus.ShowSkillSubject, []byte(id))
	if err == nil {
		err = json.Unmarshal(reply, &skill)
	}
	return skill, err
}
