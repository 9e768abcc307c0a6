package host

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/gemini"
	"github.com/keel-agents/keel/providers/openai"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/triggers"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/shell"
)

func (o Options) sources() config.Sources {
	return config.Sources{
		Path: o.Config, Workspace: o.Workspace,
		Providers: o.Providers, Models: o.Models, Tools: o.Tools, MCP: o.MCP, Agents: o.Agents, Skills: o.Skills,
	}
}

func (h *Host) readConfig(context.Context) (err error) {
	h.seen = readFiles(h.opts.configPath())
	h.current, err = config.Load(h.opts.sources())
	return err
}

// assemble makes the parts that last as long as the host, and fills them from the config.
func (h *Host) assemble(ctx context.Context) (err error) {
	h.shell, err = shell.New(ctx, shell.Options{Bus: h.bus, Replicas: h.opts.Replicas, Env: h.current.Env, Policy: h.policy, Logger: h.log})
	if err != nil {
		return err
	}
	h.models = providers.NewRegistry(append([]providers.Middleware{providers.Logging(h.log)}, h.opts.ModelMiddleware...)...)
	h.tools = &tools.Registry{}
	h.builtIn = config.BuiltIn(h.shell, h.models, h.policy, kv.New(h.bus))
	h.catalog = agents.NewCatalog(h.models, h.tools)
	if h.opts.has(RoleTools) {
		h.mcp, err = h.newMCPServers(ctx)
		if err != nil {
			return err
		}
	}
	h.skills = skills.NewRegistry(skills.RegistryOptions{Logger: h.log, Policy: h.policy})
	first := h.current
	first.Conn, first.HTTP = h.nc, h.httpClient
	first.SDKs = config.SDKs{"openai": config.AsConstructor(openai.New), "gemini": config.AsConstructor(gemini.New)}
	h.current.Skills = nil // None is in the registry yet.
	if err := h.apply(ctx, first); err != nil {
		return err
	}
	if h.opts.has(RoleTools) {
		h.repairWorkspaces()
	}
	return nil
}

// apply checks a config whole, and only then makes it current.
func (h *Host) apply(ctx context.Context, next config.Config) error {
	catalog, err := next.Catalog(h.builtIn)
	if err != nil {
		return err
	}
	if h.mcp != nil {
		if err := next.CheckServers(h.mcp.manager); err != nil {
			return err
		}
	}
	if err := next.CheckWebhooks(); err != nil {
		return err
	}
	endpoints, err := next.Endpoints()
	if err != nil {
		return err
	}
	issuer, err := next.Issuer()
	if err != nil {
		return err
	}
	if err := h.applySkills(next); err != nil {
		return err
	}

	h.current = next
	h.http.webhooks.Store(&next.File.Webhooks)
	h.notifier.Set(ctx, endpoints)
	h.http.auth.SetIssuer(issuer)
	h.quotas.Set(next.File.Quotas)
	h.base.Store(new(h.basePolicy(ctx)))
	replaced := h.tools.All()
	h.catalog.Replace(catalog)
	closeIdleConnections(replaced)
	if h.mcp != nil {
		if err := h.mcp.apply(ctx, next); err != nil {
			return err
		}
	}
	h.logWarnings(next)
	return nil
}

// applySkills leaves the skills as they were if it fails.
func (h *Host) applySkills(next config.Config) error {
	added, removed := without(next.Skills, h.current.Skills), without(h.current.Skills, next.Skills)
	if len(added)+len(removed) == 0 {
		h.skills.SetPaths(next.SkillPaths())
		h.skills.Refresh()
		err := next.CheckSkills(h.skills.Snapshot())
		if err != nil {
			h.skills.SetPaths(h.current.SkillPaths())
		}
		return err
	}
	// Checked in a separate registry first, so that neither a run nor a trigger sees a change that is then refused.
	trial, err := next.ScanSkills()
	if err == nil {
		err = next.CheckSkills(trial.Snapshot())
	}
	if err != nil {
		return err
	}
	h.skills.SetPaths(next.SkillPaths())
	for _, skill := range added {
		_ = h.skills.Add(skill) // The trial checked it.
	}
	for _, skill := range removed {
		if !slices.ContainsFunc(added, func(s skills.Skill) bool { return s.ID == skill.ID }) {
			h.skills.Remove(skill.ID)
		}
	}
	return nil
}

func without(all, others []skills.Skill) []skills.Skill {
	return slices.DeleteFunc(slices.Clone(all), func(s skills.Skill) bool {
		return slices.ContainsFunc(others, func(other skills.Skill) bool { return s.ID == other.ID && reflect.DeepEqual(s, other) })
	})
}

// logWarnings logs the warnings that the previous config did not have.
func (h *Host) logWarnings(a config.Config) {
	specs := h.catalog.Specs()
	warnings := append(a.AgentWarnings(specs), a.NotifyWarnings(h.skills.Snapshot())...)
	if h.opts.has(RoleTools) {
		warnings = append(warnings, config.SandboxWarnings(specs)...)
	}
	for _, warning := range warnings {
		if !slices.Contains(h.warned, warning) {
			h.log.Warn(warning)
		}
	}
	h.warned = warnings
}

// newHTTPClient is shared by the config's providers, so that a change to the
// config costs them no connection, and Close can end them all.
func newHTTPClient() *http.Client {
	shared, ok := http.DefaultTransport.(*http.Transport)
	if !ok {
		return &http.Client{}
	}
	own := shared.Clone()
	own.MaxIdleConnsPerHost = own.MaxIdleConns
	return &http.Client{Transport: own}
}

// closeIdleConnections ends the connections that tools keep for their next call.
func closeIdleConnections(all []tools.Tool) {
	for _, tool := range all {
		if web, ok := tool.(interface{ CloseIdleConnections() }); ok {
			web.CloseIdleConnections()
		}
	}
}

// placeholder is an expression in a workspace's path. It stands for part of one name.
var placeholder = regexp.MustCompile(`(?s)(\{\{.*?\}\})+`)

// repairWorkspaces finishes or undoes the edits that a crash cut short, before anything reads them.
func (h *Host) repairWorkspaces() {
	for _, agent := range h.catalog.Specs() {
		if agent.Workspace == "" || agent.Host != h.opts.HostName {
			continue
		}
		dirs := workspaceDirs(agent.Workspace)
		if agent.FolderPerCaller {
			dirs = append(dirs, workspaceDirs(filepath.Join(agent.Workspace, protect.CallersFolder, "{{tenant}}", "{{user}}"))...)
		}
		for _, dir := range dirs {
			if err := files.Repair(dir); err != nil {
				h.log.Warn("cannot repair a workspace after a crash", "workspace", dir, "error", err)
			}
		}
	}
}

// workspaceDirs returns the folders that a workspace may have given to sessions.
func workspaceDirs(workspace string) []string {
	fixed, _, templated := strings.Cut(workspace, "{{")
	if !templated {
		return []string{workspace}
	}
	parent, _ := filepath.Split(fixed)
	pattern := filepath.ToSlash(filepath.Clean(placeholder.ReplaceAllString(workspace[len(parent):], "*")))
	dirs, _ := doublestar.Glob(os.DirFS(parent), pattern) // A folder that is missed is repaired by its next file tool.
	for i, dir := range dirs {
		dirs[i] = filepath.Join(parent, dir)
	}
	return dirs
}

const (
	// watchInterval is how soon an edit is noticed when no prompt comes to look.
	watchInterval = time.Second
	// reloadTimeout is how long prompts wait for an MCP server that an edit added.
	reloadTimeout = 3 * time.Second
)

// configFiles is the contents of keel.yaml and .env. Edits are detected by comparing them,
// since modification times would miss an edit within one tick of the clock.
type configFiles struct{ config, env string }

func readFiles(path string) configFiles {
	file, _ := os.ReadFile(path) // One that cannot be read is empty here, and an error when it is loaded.
	env, _ := os.ReadFile(config.EnvFile(path))
	return configFiles{config: string(file), env: string(env)}
}

// reload applies an edit to the config or .env. A broken one is reported once,
// and changes nothing.
func (h *Host) reload() {
	// The worker's first handlers must not wait for the start, which waits for them if it fails.
	if !h.started.Load() {
		return
	}
	h.configMu.Lock()
	defer h.configMu.Unlock()
	before, now := h.seen, readFiles(h.opts.configPath())
	if h.rejectedWith != nil {
		h.skills.Refresh() // A skill that the config names may have come since.
	}
	retry := h.rejectedWith != nil && (h.retryFiles || h.rejectedWith != h.skills.Snapshot())
	if now == before && !retry || h.closed.Load() {
		return
	}
	h.seen, h.rejectedWith, h.retryFiles = now, nil, false
	if h.opts.Config == "" && now.config != before.config {
		h.log.Warn("there was no config at the start, so " + config.DefaultPath + " needs a restart")
	}
	next, err := h.current.Reload()
	if err == nil && len(next.File.Agents) == 0 && len(h.current.File.Agents) > 0 {
		// An editor may leave the file empty for a moment. That would mean the default agent, which may use everything.
		err = errors.New(h.opts.Config + " has no agents any more; restart if that is meant")
	}
	if err == nil {
		err = h.reapply(next)
	}
	if err != nil {
		h.rejectedWith = h.skills.Snapshot()
		h.log.Error("the config is not reloaded, and the last good one stays", "error", err)
		return
	}
	h.log.Info("reloaded the config")
}

// change applies an edit to what the Go program adds.
func (h *Host) change(edit func(*config.Sources) error) error {
	h.reload() // The edit is checked against the files as they are now.
	defer h.syncTriggers()
	h.configMu.Lock()
	defer h.configMu.Unlock()
	if h.closed.Load() {
		return ErrClosed
	}
	next := h.current
	if err := edit(&next.Sources); err != nil {
		return err
	}
	if err := h.reapply(next); err != nil {
		return err
	}
	h.retryFiles = h.rejectedWith != nil
	return nil
}

// reapply is apply for a host that is already at work.
func (h *Host) reapply(next config.Config) error {
	ctx, cancel := context.WithTimeout(context.Background(), reloadTimeout)
	defer cancel()
	if err := h.apply(ctx, next); err != nil {
		return err
	}
	if err := h.worker.Refresh(); err != nil {
		h.log.Debug("the worker takes up the change at its next refresh", "error", err)
	}
	return nil
}

// currentConfig returns the last config that was accepted.
func (h *Host) currentConfig() config.Config {
	h.configMu.Lock()
	defer h.configMu.Unlock()
	return h.current
}

func (h *Host) startWatching(ctx context.Context) error {
	h.started.Store(true)
	ctx, h.stopWatching = context.WithCancel(context.WithoutCancel(ctx))
	h.watching.Go(func() { h.watch(ctx) })
	return nil
}

// watch keeps an idle host, and its triggers, in step with the files.
func (h *Host) watch(ctx context.Context) {
	changed := h.skills.Changed()
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(watchInterval):
		}
		h.reload()
		changed = h.skills.Changed()
		h.syncTriggers()
	}
}

func (h *Host) startTriggers(ctx context.Context) (err error) {
	if !h.opts.has(RoleTriggers) {
		return nil
	}
	h.triggerInputs.Lock() // The runner may ask for a refresh before it is assigned.
	h.triggers, err = triggers.Start(context.WithoutCancel(ctx), triggers.Options{
		Bus: h.bus, Replicas: h.opts.Replicas, Logger: h.log, Deliver: h.worker.Deliver, CanRun: h.canRun, Broken: h.brokenSkill,
		Folders: h.skills.WatchFolders, Refresh: func() { h.reload(); h.syncTriggers() },
	})
	h.triggerInputs.Unlock()
	h.syncTriggers()
	return err
}

// brokenSkill returns the problem that keeps a skill from being loaded, or nil.
func (h *Host) brokenSkill(id string) error {
	index := h.skills.Snapshot()
	if _, loaded := index.Get(id); loaded {
		return nil
	}
	for _, problem := range index.Problems() {
		if problem.ID == id {
			return problem
		}
	}
	return nil
}

// canRun says why a trigger's agent cannot run its skill, or the run's end could not be posted.
// Of another process's agent, only the name is known.
func (h *Host) canRun(ctx context.Context, agent, skill string) error {
	if triggered, ok := h.skills.Snapshot().Get(skill); ok {
		if err := h.currentConfig().CheckNotify(triggered.Trigger); err != nil {
			return err
		}
	}
	for _, declared := range h.currentConfig().DeclaredAgents() {
		if declared.Name != agent {
			continue
		}
		if !declared.Permissions.Skills.Allows(skill) {
			return fmt.Errorf("the agent %q may not use the skill; add it to permissions.skills", agent)
		}
		return nil
	}
	live, err := h.client.Agents(ctx)
	if err == nil && !slices.ContainsFunc(live, func(a keel.Agent) bool { return a.Name == agent }) {
		return fmt.Errorf("no process has the agent %q; correct the trigger's agent, or start one that has it", agent)
	}
	return err
}

// syncTriggers reads the skills, and brings the triggers in step with them and with the current
// config. It holds no lock that a trigger needs to finish what it is delivering.
func (h *Host) syncTriggers() {
	began := time.Now()
	h.skills.Refresh() // Outside the lock, so that concurrent callers share one scan.
	h.triggerInputs.Lock()
	defer h.triggerInputs.Unlock()
	if h.triggers == nil {
		return
	}
	current, index := h.currentConfig(), h.skills.Snapshot()
	var waitOn []string
	for _, agent := range current.DeclaredAgents() {
		waitOn = append(waitOn, agent.WatchedSubjects()...)
	}
	if index != h.triggerInputs.index || !slices.Equal(waitOn, h.triggerInputs.waitOn) {
		h.triggerInputs.index, h.triggerInputs.waitOn = index, waitOn
		current.LogTriggerWarnings(h.log, index)
		h.triggers.Set(index.Find(skills.Query{}), waitOn)
	}
	h.triggers.Checked(began)
}
