package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) erase() *cobra.Command {
	var whose events.Caller
	var opts keel.EraseOptions
	cmd := &cobra.Command{
		Use: "erase", Short: "Remove all that came from a user or a tenant",
		Long: `Removes a user's or a whole tenant's sessions, runs, notes and files, and cancels their runs. It cannot be undone.

The runtime does the work, and finishes it even if it or kctl is killed. An embedded server restarts for a moment,
after waiting up to a minute for calls of NATS tools. The whole archive is read at least twice.

--user alone means the user of that name who has no tenant. What has no caller cannot be erased this way.
The folders that go are the caller's default one, and those that a workspace names by session, or by caller.tenant and
caller.user as whole folder names. The answer lists what is out of reach.`,
		Example: "  kctl erase --tenant acme --user ann --dry-run\n  kctl erase --tenant acme",
		Args:    cobra.NoArgs,
		PreRunE: func(*cobra.Command, []string) error {
			if whose == (events.Caller{}) {
				return cli.Usage(errors.New("say whom to erase, with --tenant, --user or both"))
			}
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) (err error) {
			var erased keel.Erased
			if whose.User == "" {
				erased, err = client.EraseTenant(ctx, whose.Tenant, opts)
			} else {
				erased, err = client.EraseUser(ctx, whose.Tenant, whose.User, opts)
			}
			switch {
			case err != nil:
				return err
			case a.json:
				cli.PrintJSON(os.Stdout, erased)
			default:
				printErased(whose, erased, opts.DryRun)
			}
			return nil
		}),
	}
	callerFlags(cmd.Flags(), &whose, "erase")
	cmd.Flags().BoolVar(&opts.DryRun, "dry-run", false, "count what would be erased, and change nothing")
	return cmd
}

func printErased(whose events.Caller, e keel.Erased, dryRun bool) {
	did, folders := "Erased", fmt.Sprint(e.Folders)
	if dryRun {
		did, folders = "Would erase", "any that are theirs alone"
	}
	fmt.Printf("%s of %s:\n  sessions  %d\n  runs      %d\n  notes     %d\n  payloads  %d\n  events    %d\n  folders   %s\n",
		did, text.Line(whose.String(), 400), e.Sessions, e.Runs, e.Notes, e.Payloads, e.Events, folders)
	if e.Wiped {
		fmt.Println("The store's files and the index were overwritten.")
	}
	fmt.Println("Out of reach:")
	for _, what := range e.OutOfReach {
		fmt.Println("  " + text.Line(what, 400))
	}
}
