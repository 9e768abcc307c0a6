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
	dialPatience  = 5 * time.Second
	modelPatience = 2 * time.Minute
)

// project is the config as a runtime started here would have it.
type project struct {
	config.Assembly
	agents []events.AgentSpec
	// keyless is why a config that is right cannot be used in this environment.
	keyless error
}

func (v *visit) checkConfig(context.Context) error {
	parts := config.Parts{Config: v.Config}
	if v.Config == "" {
		parts.Workspace = "."
	}
	catalog, _, err := config.Offline(parts)
	if err != nil {
		for line := range strings.Lines(err.Error()) {
			v.say(Fail, strings.TrimSpace(line), "mend it there; a runtime that is up keeps its last good config")
		}
		return nil
	}
	v.otherwise(fmt.Sprintf("%s; agents: %s", cmp.Or(v.Config, "none, so the defaults apply"), strings.Join(catalog.Names(), ", ")))
	if v.project.Assembly, err = config.Read(parts); err == nil {
		catalog, _, err = v.project.Resolve()
	}
	if v.project.keyless = err; err == nil {
		v.project.agents = catalog.Specs()
	}
	return nil
}

// hereOnly is the status of a fault in this shell's environment, which a live runtime need not share.
func (v *visit) hereOnly() Status {
	if len(v.runtimes) > 0 {
		return Warn
	}
	return Fail
}

func (v *visit) checkProviders(ctx context.Context) error {
	if err := v.project.keyless; err != nil {
		v.say(v.hereOnly(), err.Error(), "set it in the runtime's environment, or in .env beside the config")
	}
	models := map[string]events.ModelSpec{}
	for _, agent := range v.project.agents {
		for _, model := range agent.Models {
			models[model.Name()] = model
		}
	}
	for _, name := range slices.Sorted(maps.Keys(models)) {
		provider := models[name].Provider
		base := strings.TrimSpace(v.project.File.Providers[provider].BaseURL)
		switch err := reach(ctx, base); {
		case provider == "offline":
			v.say(Warn, name+" is a script, and no real model", "set a key such as OPENAI_API_KEY or ANTHROPIC_API_KEY, or name a provider in keel.yaml")
		case err != nil:
			v.say(Fail, name+": "+err.Error(), "start that server, or mend providers."+provider+".base_url")
		case v.CallModels:
			v.callModel(ctx, name)
		case base != "":
			v.say(OK, name+": its server takes connections; --call-models tries the model", "")
		default:
			v.say(OK, name+": it is set up; --call-models tries its key", "")
		}
	}
	return nil
}

func (v *visit) callModel(ctx context.Context, name string) {
	if len(v.runtimes) == 0 {
		v.say(Fail, name+" was not called, since a runtime makes the call", "start one")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, modelPatience)
	defer cancel()
	if _, err := v.client.Generate(ctx, keel.ModelCall{Model: name, Text: "Say OK."}); err != nil {
		v.say(Fail, err.Error(), "check the provider's key, and the model's id")
	} else {
		v.say(OK, name+" answers", "")
	}
}

// reach opens a connection to a URL's server, or to the proxy before it, and sends nothing.
func reach(ctx context.Context, address string) error {
	u, err := url.Parse(address)
	if address == "" || err != nil {
		return nil // The config's check has said what is wrong with it.
	}
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: u}); proxy != nil {
		u = proxy
	}
	conn, err := (&net.Dialer{Timeout: dialPatience}).DialContext(ctx, "tcp", net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), u.Scheme)))
	if err != nil {
		return err
	}
	return conn.Close()
}

func (v *visit) checkMCP(ctx context.Context) error {
	if len(v.runtimes) > 0 {
		return v.checkLiveMCP(ctx)
	}
	if v.project.agents == nil {
		return nil
	}
	servers := v.project.Servers()
	for _, name := range slices.Sorted(maps.Keys(servers)) {
		server := servers[name]
		if server.Disabled {
			continue
		}
		err := reach(ctx, server.URL)
		// A relative path, or a PATH of its own, is resolved only as the server starts.
		if c := server.Command; c != "" && server.Env["PATH"] == "" && (filepath.IsAbs(c) || c == filepath.Base(c)) {
			_, err = exec.LookPath(c)
		}
		if err != nil {
			v.say(Fail, name+": "+err.Error(), "install or start it, or mend mcp."+name)
		}
	}
	v.otherwise(fmt.Sprintf("%d configured; only a runtime starts them", len(servers)))
	return nil
}

func (v *visit) checkLiveMCP(ctx context.Context) error {
	servers, err := v.client.MCPServers(ctx)
	if err != nil {
		return err
	}
	for _, s := range servers {
		switch where := s.Name + ", on the host " + s.Host; s.State {
		case events.ServerDown:
			v.say(Fail, where+", is down: "+s.Error, "mend mcp."+s.Name+" or the server; the runtime keeps trying it")
		case events.ServerStarting:
			v.say(Warn, where+", is still starting", "if that lasts, run its command by hand")
		}
	}
	v.otherwise(fmt.Sprintf("%d configured, and none is down", len(servers)))
	return nil
}
