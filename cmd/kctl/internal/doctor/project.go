package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
)

const (
	dialTimeout  = 5 * time.Second
	modelTimeout = 2 * time.Minute
)

// project is the config as a runtime started here would have it.
type project struct {
	config.Config
	agents []events.AgentSpec
	// envErr is why a config that is right cannot be used in this environment.
	envErr error
}

func (c *checker) checkConfig(context.Context) error {
	sources := config.Sources{Path: c.Config}
	if c.Config == "" {
		sources.Workspace = "."
	}
	catalog, _, err := config.Check(sources)
	if err != nil {
		for line := range strings.Lines(err.Error()) {
			c.add(Fail, strings.TrimSpace(line), "fix it there; a runtime that is up keeps its last good config")
		}
		return nil
	}
	c.okIfNoFindings(fmt.Sprintf("%s; agents: %s", cmp.Or(c.Config, "none, so the defaults apply"), strings.Join(catalog.Names(), ", ")))
	c.project.Config, err = config.Load(sources)
	if err == nil {
		catalog, _, err = c.project.Resolve()
	}
	c.project.envErr = err
	if err == nil {
		c.project.agents = catalog.Specs()
	}
	return nil
}

// localStatus is the status of a fault in this shell's environment, which a live runtime need not share.
func (c *checker) localStatus() Status {
	if len(c.runtimes) > 0 {
		return Warn
	}
	return Fail
}

func (c *checker) checkProviders(ctx context.Context) error {
	if err := c.project.envErr; err != nil {
		c.add(c.localStatus(), err.Error(), "set it in the runtime's environment, or in .env beside the config")
	}
	models := map[string]events.ModelSpec{}
	for _, agent := range c.project.agents {
		for _, model := range agent.TextModels() {
			models[model.Name()] = model
		}
	}
	for _, name := range slices.Sorted(maps.Keys(models)) {
		provider := models[name].Provider
		base := strings.TrimSpace(c.project.File.Providers[provider].BaseURL)
		err := dial(ctx, base)
		switch {
		case provider == "offline":
			c.add(Warn, name+" is a script, and no real model", "set a key such as OPENAI_API_KEY or ANTHROPIC_API_KEY, or name a provider in keel.yaml")
		case err != nil:
			c.add(Fail, name+": "+err.Error(), "start that server, or fix providers."+provider+".base_url")
		case c.CallModels:
			c.callModel(ctx, name)
		case base != "":
			c.add(OK, name+": its server takes connections; --call-models tries the model", "")
		default:
			c.add(OK, name+": it is set up; --call-models tries its key", "")
		}
	}
	return nil
}

func (c *checker) callModel(ctx context.Context, name string) {
	if len(c.runtimes) == 0 {
		c.add(Fail, name+" was not called, since a runtime makes the call", "start one")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, modelTimeout)
	defer cancel()
	if _, err := c.client.Generate(ctx, keel.ModelCall{Model: name, Text: "Say OK."}); err != nil {
		c.add(Fail, err.Error(), "check the provider's key, and the model's id")
	} else {
		c.add(OK, name+" answers", "")
	}
}

// dial opens a connection to a URL's server, or to the proxy before it, and sends nothing.
func dial(ctx context.Context, address string) error {
	u, err := url.Parse(address)
	if address == "" || err != nil {
		return nil // The config's check has said what is wrong with it.
	}
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: u}); proxy != nil {
		u = proxy
	}
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), u.Scheme)))
	if err != nil {
		return err
	}
	return conn.Close()
}

func (c *checker) checkMCP(ctx context.Context) error {
	if len(c.runtimes) > 0 {
		return c.checkLiveMCP(ctx)
	}
	if c.project.agents == nil {
		return nil
	}
	servers := c.project.Servers()
	for _, name := range slices.Sorted(maps.Keys(servers)) {
		server := servers[name]
		if server.Disabled {
			continue
		}
		err := dial(ctx, server.URL)
		// A relative path, or a PATH of its own, is resolved only as the server starts.
		if cmd := server.Command; cmd != "" && server.Env["PATH"] == "" && (filepath.IsAbs(cmd) || cmd == filepath.Base(cmd)) {
			_, err = exec.LookPath(cmd)
		}
		if err != nil {
			c.add(Fail, name+": "+err.Error(), "install or start it, or fix mcp."+name)
		}
	}
	c.okIfNoFindings(fmt.Sprintf("%d configured; only a runtime starts them", len(servers)))
	return nil
}

func (c *checker) checkLiveMCP(ctx context.Context) error {
	servers, err := c.client.MCPServers(ctx)
	if err != nil {
		return err
	}
	for _, s := range servers {
		switch where := s.Name + ", on the host " + s.Host; s.State {
		case events.ServerDown:
			c.add(Fail, where+", is down: "+s.Error, "fix mcp."+s.Name+" or the server; the runtime keeps trying it")
		case events.ServerStarting:
			c.add(Warn, where+", is still starting", "if that lasts, run its command by hand")
		}
	}
	c.okIfNoFindings(fmt.Sprintf("%d configured, and none is down", len(servers)))
	return nil
}
