// The kctl command sends prompts to Keel, answers approvals, and follows, replays and cancels runs.
package main

import (
	"os"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/cmd/internal/cli/console"
	"github.com/keel-agents/keel/cmd/internal/cli/dialog"
)

// app is what every command shares.
type app struct {
	console     *console.Console
	server      string
	json        bool
	credentials cli.Credentials
	twins       *pflag.FlagSet // The flags that the environment can set.
}

func main() {
	a := &app{console: console.New(), twins: pflag.NewFlagSet("", pflag.ContinueOnError)}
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
	a.credentials.Register(a.twins)
	flags := root.PersistentFlags()
	flags.StringVarP(&a.server, "server", "s", "", "NATS `url` (default $KEEL_NATS, $NATS_URL, or "+nats.DefaultURL+")")
	flags.BoolVar(&a.json, "json", false, "print one JSON object a line")
	flags.AddFlagSet(a.twins)
	addGroup(root, "Prompt", a.ask(), a.chat(), a.emit(), a.llm())
	addGroup(root, "Run", a.runs(), a.watch(), a.cancel(), a.approvals(), a.approve(), a.deny())
	addGroup(root, "History", a.replay(), a.fork(), a.retry(), a.test(), a.session())
	addGroup(root, "Setup", a.initProject(), a.env(), a.consoleLink(), a.agents(), a.tools(), a.skills(), a.triggers(), a.mcp(), a.schema())
	addGroup(root, "Upkeep", a.doctor(), a.backup(), a.restore())
	a.complete(root)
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

func (a *app) dialog(client *keel.Client) *dialog.Dialog {
	return &dialog.Dialog{Client: client, Console: a.console, JSON: a.json, Server: redact(a.server)}
}
