package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
)

// agentsFile is the commands that read and edit the agents of a config.
type agentsFile struct {
	*app
	path string
	live bool
}

func (a *app) agents() *cobra.Command {
	f := &agentsFile{app: a}
	cmd := &cobra.Command{
		Use:   "agents",
		Short: "List, show and edit the agents in keel.yaml, or list those that run",
		Example: `  kctl agents
  kctl agents --live
  kctl agents add support model=main/some-id system="You answer order questions."
  kctl agents set support permissions.tools.allow=read_file,ls budget.tokens=50000
  kctl agents rm support`,
		Args: cobra.NoArgs,
		RunE: f.list,
	}
	cmd.PersistentFlags().StringVar(&f.path, "config", cmp.Or(configPath(""), config.DefaultPath), "the config `file`")
	listing := &cobra.Command{Use: "list", Short: "List the agents", Example: "  kctl agents list --json", Args: cobra.NoArgs, RunE: f.list}
	for _, lists := range []*cobra.Command{cmd, listing} {
		lists.Flags().BoolVar(&f.live, "live", false, "list the agents that live processes run, and read no config")
	}
	cmd.AddCommand(f.add(), f.set(), f.remove(), listing,
		&cobra.Command{Use: "show NAME", Short: "Print an agent as it is written", Example: "  kctl agents show support", Args: cobra.ExactArgs(1), RunE: f.show})
	return cmd
}

func (f *agentsFile) read() (string, []config.WrittenAgent, error) {
	source, err := config.ReadText(f.path)
	if err != nil && (f.path != config.DefaultPath || !errors.Is(err, fs.ErrNotExist)) {
		return "", nil, err
	}
	all, err := config.WrittenAgents(f.path, source)
	return source, all, err
}

func (f *agentsFile) list(cmd *cobra.Command, args []string) error {
	if f.live {
		return f.connected(f.listLive)(cmd, args)
	}
	_, all, err := f.read()
	if err != nil {
		return err
	}
	if preset, ok := presetOf(all); ok && len(all) > 0 {
		all = append(all, preset)
	}
	var objects []json.RawMessage
	for _, agent := range all {
		objects = append(objects, withName(agent))
	}
	return list[json.RawMessage]{
		columns: []string{"AGENT", "MODEL", "DESCRIPTION"},
		row: func(agent json.RawMessage) (row []string) {
			for _, field := range gjson.GetManyBytes(agent, "name", "model", "description") {
				row = append(row, cmp.Or(text.Line(field.String(), 70), "-"))
			}
			if gjson.GetBytes(agent, "preset").Bool() {
				row[1] = "(preset: its caller's)"
			}
			return row
		},
		none: "No agents in " + text.Line(f.path, 200) + ", so a runtime here has only the default one, and its sub-agent explore. kctl agents add writes another, and --live lists those that run.",
	}.print(objects, f.json)
}

func (a *app) listLive(ctx context.Context, client *keel.Client, _ []string) error {
	all, err := client.Agents(ctx)
	if err != nil {
		return err
	}
	return list[keel.Agent]{
		columns: []string{"AGENT", "HOSTS", "TOOLS"},
		row: func(agent keel.Agent) []string {
			return []string{text.Line(agent.Name, 64), cell(agent.Hosts, 40), cell(agent.Tools, 70)}
		},
		none: "No process runs an agent.",
	}.print(all, a.json)
}

func (f *agentsFile) show(_ *cobra.Command, args []string) error {
	source, all, err := f.read()
	if err != nil {
		return err
	}
	if preset, ok := presetOf(all); ok && args[0] == preset.Name {
		return f.showPreset(preset)
	}
	agent, err := f.find(all, args[0])
	if err != nil {
		return err
	}
	if f.json {
		return list[json.RawMessage]{}.print([]json.RawMessage{withName(agent)}, true)
	}
	written, err := config.AgentExcerpt(source, agent.Name)
	if err == nil {
		fmt.Println(text.Printable(written))
	}
	return err
}

// presetOf returns the preset sub-agent as if it were written, and whether a runtime with these agents has it.
func presetOf(all []config.WrittenAgent) (config.WrittenAgent, bool) {
	a := agents.Explore()
	wanted := len(all) == 0 // The default agent asks for it.
	for _, agent := range all {
		if agent.Name == a.Name {
			return config.WrittenAgent{}, false
		}
		allowed := gjson.GetBytes(agent.JSON, "permissions.subagents.allow").Array()
		wanted = wanted || slices.ContainsFunc(allowed, func(name gjson.Result) bool { return name.String() == a.Name })
	}
	keys, _ := json.Marshal(map[string]any{ // Text and numbers always encode.
		"preset": true, "description": a.Description, "system": a.System, "max_steps": a.MaxSteps,
		"permissions": map[string]any{"tools": map[string]any{"allow": a.Permissions.Tools.Allow}},
	})
	return config.WrittenAgent{Name: a.Name, JSON: keys}, wanted
}

func (f *agentsFile) showPreset(preset config.WrittenAgent) error {
	if f.json {
		return list[json.RawMessage]{}.print([]json.RawMessage{withName(preset)}, true)
	}
	a := agents.Explore()
	fmt.Printf(`# A preset, with the model and the workspace of the agent that calls it.
%s:
  description: %s
  system: |-
    %s
  max_steps: %d
  permissions:
    tools: {allow: [%s]}
`, a.Name, a.Description, strings.ReplaceAll(a.System, "\n", "\n    "), a.MaxSteps, strings.Join(a.Permissions.Tools.Allow, ", "))
	return nil
}

func (f *agentsFile) find(all []config.WrittenAgent, name string) (config.WrittenAgent, error) {
	var names []string
	for _, agent := range all {
		names = append(names, agent.Name)
	}
	preset, hasPreset := presetOf(all)
	switch i := slices.Index(names, name); {
	case i >= 0:
		return all[i], nil
	case hasPreset && name == preset.Name:
		return config.WrittenAgent{}, fmt.Errorf("%s is a preset, and not in %s; kctl agents add %[1]s writes your own in its place, "+
			"and it goes once no agent's permissions.subagents names it", name, f.path)
	case len(all) == 0:
		return config.WrittenAgent{}, fmt.Errorf("%s has no agents; kctl agents add writes one", f.path)
	}
	return config.WrittenAgent{}, fmt.Errorf("%s has no agent %q; %s", f.path, name, text.Hint(name, names))
}

// withName returns an agent's keys, after its name.
func withName(agent config.WrittenAgent) json.RawMessage {
	name, _ := json.Marshal(agent.Name) // A string always encodes.
	if len(agent.JSON) > len("{}") {
		name = append(name, ',')
	}
	return slices.Concat([]byte(`{"name":`), name, agent.JSON[1:])
}

const howToSet = `

A KEY is as in keel.yaml, with dots between its levels. Text is taken as it is, a
list may be one,two, and any other VALUE is YAML. KEY= removes the key.

The rest of the file stays as it was. An edit that the runtime would refuse is not
saved, and a runtime that is up takes one from its next prompt.`

// edit returns a config's source with a change to the agent of a name.
type edit func(source string, all []config.WrittenAgent, name string) (string, error)

func (f *agentsFile) add() *cobra.Command {
	return &cobra.Command{
		Use:     "add NAME [KEY=VALUE]...",
		Short:   "Add an agent",
		Long:    "Adds an agent, and makes the file if there is none." + howToSet,
		Example: `  kctl agents add support model=main/some-id system="You answer order questions." permissions.tools.allow=read_file`,
		Args:    cobra.MinimumNArgs(1),
		RunE: f.editing("added", func(source string, all []config.WrittenAgent, name string) (string, error) {
			if _, err := f.find(all, name); err == nil {
				return "", fmt.Errorf("%s already has the agent %q; kctl agents set changes it", f.path, name)
			}
			return config.AddAgent(source, name)
		}),
	}
}

func (f *agentsFile) set() *cobra.Command {
	return &cobra.Command{
		Use:     "set NAME KEY=VALUE...",
		Short:   "Change an agent",
		Long:    "Changes keys of an agent." + howToSet,
		Example: "  kctl agents set support max_steps=20 'model=${SUPPORT_MODEL}' temperature=\n  kctl agents set support 'approve=[{tool: refund, when: args.amount > 50}]'",
		Args:    cobra.MinimumNArgs(2),
		RunE: f.editing("changed", func(source string, all []config.WrittenAgent, name string) (string, error) {
			_, err := f.find(all, name)
			return source, err
		}),
	}
}

func (f *agentsFile) remove() *cobra.Command {
	return &cobra.Command{
		Use:     "rm NAME",
		Aliases: []string{"remove"},
		Short:   "Remove an agent, and keep its runs and sessions",
		Example: "  kctl agents rm support",
		Args:    cobra.ExactArgs(1),
		RunE: f.editing("removed", func(source string, all []config.WrittenAgent, name string) (string, error) {
			if _, err := f.find(all, name); err != nil {
				return "", err
			}
			if len(all) == 1 {
				return "", fmt.Errorf("%s is the last agent, and a config with none has the default one, which may use every tool; add another first", name)
			}
			return config.RemoveAgent(source, name)
		}),
	}
}

// editing makes a command that saves an edit, and then the settings among its arguments, all or none.
func (f *agentsFile) editing(did string, first edit) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		name := args[0]
		var settings []config.Setting
		for _, arg := range args[1:] {
			setting, err := config.ParseSetting(arg)
			if err != nil {
				return cli.Usage(err)
			}
			settings = append(settings, setting)
		}
		var notes []string
		err := config.Rewrite(cmd.Context(), f.path, func(source string) (string, error) {
			all, err := config.WrittenAgents(f.path, source)
			if err == nil {
				source, err = first(source, all, name)
			}
			if err == nil {
				source, err = config.SetAgent(source, name, settings)
			}
			if err == nil {
				notes, err = f.check(source)
			}
			if len(all) == 0 && name != keel.DefaultAgent {
				notes = append(notes, "A config that has agents has no default one, so name this one with --agent.")
			}
			return source, err
		})
		if err != nil {
			return err
		}
		f.confirm(did, receipt{Name: name})
		for _, note := range notes {
			fmt.Fprintln(os.Stderr, text.Printable(note))
		}
		return nil
	}
}

// check returns what a runtime would warn of, or why it would refuse a source.
func (f *agentsFile) check(source string) ([]string, error) {
	draft, err := config.LoadDraft(config.Sources{Path: f.path}, []byte(source))
	if err != nil {
		return nil, refused(err)
	}
	catalog, _, err := draft.Resolve()
	if err != nil {
		return nil, refused(err)
	}
	return draft.AgentWarnings(catalog.Specs()), nil
}

func refused(err error) error {
	return fmt.Errorf("nothing is saved, since the runtime would refuse the edited file:\n%w", err)
}
