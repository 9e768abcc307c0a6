package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/spf13/cobra"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamledit"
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
	source, err := config.Source(f.path)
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
			return row
		},
		none: "No agents in " + text.Line(f.path, 200) + ", so a runtime here has only the default one. kctl agents add writes another, and --live lists those that run.",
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
	agent, err := f.find(all, args[0])
	if err != nil {
		return err
	}
	if f.json {
		return list[json.RawMessage]{}.print([]json.RawMessage{withName(agent)}, true)
	}
	written, err := yamledit.Excerpt(source, []string{"agents", agent.Name})
	if err == nil {
		fmt.Println(text.Printable(written))
	}
	return err
}

func (f *agentsFile) find(all []config.WrittenAgent, name string) (config.WrittenAgent, error) {
	var names []string
	for _, agent := range all {
		names = append(names, agent.Name)
	}
	switch i := slices.Index(names, name); {
	case i >= 0:
		return all[i], nil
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
