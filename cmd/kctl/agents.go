package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/spf13/cobra"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamledit"
)

// agentsFile is the commands that read and edit the agents of a config.
type agentsFile struct {
	*app
	path string
}

func (a *app) agents() *cobra.Command {
	f := &agentsFile{app: a}
	cmd := &cobra.Command{
		Use:   "agents",
		Short: "List, show and edit the agents in keel.yaml, with no runtime",
		Example: `  kctl agents
  kctl agents add support model=main/some-id system="You answer order questions."
  kctl agents set support permissions.tools.allow=read_file,ls budget.tokens=50000
  kctl agents rm support`,
		Args: cobra.NoArgs,
		RunE: f.list,
	}
	cmd.PersistentFlags().StringVar(&f.path, "config", cmp.Or(configPath(""), config.DefaultPath), "the config `file`")
	cmd.AddCommand(f.add(), f.set(), f.remove(),
		&cobra.Command{Use: "list", Short: "List the agents", Example: "  kctl agents list --json", Args: cobra.NoArgs, RunE: f.list},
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

func (f *agentsFile) list(*cobra.Command, []string) error {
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
		none: "No agents in " + text.Line(f.path, 200) + ", so a runtime has only the default one; kctl agents add writes another.",
	}.print(objects, f.json)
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
