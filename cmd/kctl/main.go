// The kctl command sends prompts to Keel, answers approvals, and follows, replays and cancels runs.
//
// Each command is a method of app that returns a cobra command, and main lists them all. Most
// are a call of the client, package keel, wrapped by app.connected.
package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/terminal"
	"github.com/keel-agents/keel/internal/text"
)

// app is what every command shares.
type app struct {
	console     *terminal.Console
	server      string
	json        bool
	credentials cli.Credentials
	envFlags    *pflag.FlagSet // The flags that the environment can set.
}

func main() {
	a := &app{console: terminal.New(), envFlags: pflag.NewFlagSet("", pflag.ContinueOnError)}
	root := &cobra.Command{
		Use:   "kctl",
		Short: "Send prompts to Keel, answer approvals, and follow, replay and cancel runs",
		Long: `Sends prompts to Keel, answers approvals, and follows, replays and cancels runs.

Results go to standard output, and progress to standard error.
It exits with 0 on success, 1 if a run or a request failed, and 2 on a wrong call.`,
		Example: `  kctl init                          write a starter project
  kctl ask "What files are here?"    prompt a runtime that is up
  kctl runs                          list the runs, newest first`,
	}
	a.credentials.Register(a.envFlags)
	flags := root.PersistentFlags()
	flags.StringVarP(&a.server, "server", "s", "", "NATS `url` (default $KEEL_NATS, $NATS_URL, or "+nats.DefaultURL+")")
	flags.BoolVar(&a.json, "json", false, "print one JSON object a line")
	flags.AddFlagSet(a.envFlags)
	addGroup(root, "Prompt", a.ask(), a.chat(), a.emit(), a.llm())
	addGroup(root, "Run", a.runs(), a.usage(), a.watch(), a.cancel(), a.approvals(), a.approve(), a.deny(), a.unanswered(), a.answer())
	addGroup(root, "History", a.replay(), a.fork(), a.retry(), a.test(), a.backtest(), a.score(), a.session(), a.notes())
	addGroup(root, "Setup", a.initProject(), a.env(), a.consoleLink(), a.keys(), a.agents(), a.tools(), a.skills(), a.triggers(), a.deliveries(), a.mcp(), a.schema())
	addGroup(root, "Upkeep", a.doctor(), a.backup(), a.restore(), a.erase())
	a.complete(root)
	root.PersistentPreRunE = a.takeLoginUser
	os.Exit(cli.Main(root))
}

// addGroup adds commands that help lists under one heading.
func addGroup(root *cobra.Command, name string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: name, Title: name + " Commands:"})
	for _, cmd := range commands {
		cmd.GroupID = name
	}
	root.AddCommand(commands...)
}

func (a *app) dialog(client *keel.Client) *cli.Dialog {
	return &cli.Dialog{Client: client, Console: a.console, JSON: a.json, Server: redact(a.server)}
}

// list is how a command shows its items to people.
type list[T any] struct {
	columns []string
	row     func(T) []string
	// none is printed if there are no items.
	none string
}

// print writes a table, or a line of JSON for each item.
func (l list[T]) print(items []T, asJSON bool) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	switch {
	case asJSON:
		for _, item := range items {
			cli.PrintJSON(os.Stdout, item)
		}
	case len(items) == 0:
		fmt.Fprintln(os.Stderr, l.none)
	default:
		fmt.Fprintln(table, strings.Join(l.columns, "\t"))
		for _, item := range items {
			fmt.Fprintln(table, strings.Join(l.row(item), "\t"))
		}
	}
	return table.Flush()
}

// cell fits some names in a column.
func cell(names []string, width int) string {
	return cmp.Or(text.Line(strings.Join(names, ","), width), "-")
}

// receipt names what a request changed.
type receipt struct {
	Run    string `json:"run,omitempty"`
	CallID string `json:"call_id,omitempty"`
	Name   string `json:"name,omitempty"`
	OK     bool   `json:"ok"`
}

// confirm says that a request was carried out.
func (a *app) confirm(did string, r receipt) {
	r.OK = true
	if a.json {
		cli.PrintJSON(a.console.Out, r)
	} else {
		fmt.Fprintln(a.console.Out, did, text.Line(r.Run+" "+r.CallID+" "+r.Name, 200))
	}
}

// printer returns human, or with --json the printer of CloudEvents.
func (a *app) printer(human cli.Printer) cli.Printer {
	if a.json {
		return cli.JSONLines(os.Stdout)
	}
	return human
}
