package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

func (a *app) keys() *cobra.Command {
	cmd := &cobra.Command{
		Use: "keys", Short: "Add, list and revoke keys to the HTTP API",
		Example: "  kctl keys add acme-web --role user --tenant acme --for-users\n  kctl keys list",
		Args:    cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error {
			return a.printKeys(ctx, client, false)
		}),
	}
	cmd.AddCommand(a.addKey(), a.listKeys(), a.revokeKey())
	return cmd
}

func (a *app) addKey() *cobra.Command {
	var key keel.Key
	var expires string
	cmd := &cobra.Command{
		Use: "add NAME", Short: "Make a key, and print it once",
		Long: `Makes a key to the HTTP API, and prints it alone on standard output. Only its hash is stored.

The key's user is NAME, which is unique over all tenants. To replace a key, revoke it and add it again: the new one has
the old one's sessions, so give another person another name.

With --for-users, a request with no Keel-User header is NAME's own. Any other key gets 403 for that header.
With --agents, the key can also read, cancel and approve the runs of those agents' sub-agents, as far as its role allows.
It cannot prompt such a sub-agent, fork its runs or read its sessions, and GET /v1/runs leaves those runs out.`,
		Example: `  KEY=$(kctl keys add ann --role user --tenant acme --agents 'support-*' --expires 90d)
  curl -H "Authorization: Bearer $KEY" $KEEL_URL/v1/runs`,
		Args: cobra.ExactArgs(1),
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			// An unset shell variable must not make a key that reaches more than was meant.
			switch flags := cmd.Flags(); {
			case key.Role == "":
				return cli.Usage(errors.New("give --role user, viewer, approver or operator"))
			case flags.Changed("tenant") && key.Tenant == "":
				return cli.Usage(errors.New("--tenant is empty; name one, or leave the flag out"))
			case flags.Changed("agents") && len(key.Agents) == 0:
				return cli.Usage(errors.New("--agents is empty; name some, or leave the flag out for all"))
			case !flags.Changed("expires"):
				return nil
			}
			lifetime, err := text.ParseDuration(expires)
			if err != nil || lifetime == 0 {
				return cli.Usage(fmt.Errorf("--expires takes a duration such as 12h or 90d, and not %q", text.Line(expires, 40)))
			}
			key.Expires = time.Now().Add(lifetime).UTC()
			return nil
		},
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			key.Name = args[0]
			secret, err := client.AddKey(ctx, key)
			if err != nil {
				return err
			}
			if a.json {
				cli.PrintJSON(os.Stdout, map[string]string{"name": key.Name, "key": secret})
			} else {
				fmt.Println(secret)
			}
			warnOfSessions(ctx, client, key)
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.StringVar((*string)(&key.Role), "role", "", "`role`: user, viewer, approver or operator")
	flags.StringVar(&key.Tenant, "tenant", "", "the `tenant` that it is confined to")
	flags.StringSliceVar(&key.Agents, "agents", nil, "`globs` for the only agents that it reaches, with commas between (default all)")
	flags.BoolVar(&key.ForUsers, "for-users", false, "make a backend's key, which names each request's user in the header Keel-User")
	flags.StringVar(&expires, "expires", "", "the `duration` after which it stops working, such as 90d (default never)")
	_ = cmd.RegisterFlagCompletionFunc("role", cli.Choices("user", "viewer", "approver", "operator")) // The flag exists.
	return cmd
}

// warnOfSessions says if a new key's user has been here before, since that may have been another person.
func warnOfSessions(ctx context.Context, client *keel.Client, key keel.Key) {
	for _, err := range client.For(events.Caller{Tenant: key.Tenant, User: key.Name}).Sessions(ctx, "") {
		if err == nil {
			fmt.Fprintf(os.Stderr, "%s has sessions already, which this key can read. If it is for someone else, revoke it and choose another name.\n", key.Name)
		}
		return
	}
}

func (a *app) listKeys() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use: "list", Short: "List the keys, without their secrets", Example: "  kctl keys list --all", Args: cobra.NoArgs,
		RunE: a.connected(func(ctx context.Context, client *keel.Client, _ []string) error { return a.printKeys(ctx, client, all) }),
	}
	cmd.Flags().BoolVar(&all, "all", false, "list the revoked ones too")
	return cmd
}

func (a *app) printKeys(ctx context.Context, client *keel.Client, withRevoked bool) error {
	keys, err := client.Keys(ctx)
	if err != nil {
		return err
	}
	keys = slices.DeleteFunc(keys, func(key keel.Key) bool { return !withRevoked && !key.Revoked.IsZero() })
	return list[keel.Key]{
		columns: []string{"NAME", "ROLE", "TENANT", "AGENTS", "FOR USERS", "CREATED", "STATUS"},
		none:    "There are no keys. kctl keys add makes one.",
		row: func(key keel.Key) []string {
			agents, forUsers := "*", "no"
			if len(key.Agents) > 0 {
				agents = cell(key.Agents, 60)
			}
			if key.ForUsers {
				forUsers = "yes"
			}
			return []string{
				key.Name, string(key.Role), cmp.Or(text.Line(key.Tenant, 60), "-"), agents, forUsers,
				key.Created.Local().Format(time.DateOnly), keyStatus(key),
			}
		},
	}.print(keys, a.json)
}

func keyStatus(key keel.Key) string {
	switch {
	case !key.Revoked.IsZero():
		return "revoked " + key.Revoked.Local().Format(time.DateTime)
	case key.Expires.IsZero():
		return "active"
	case key.Expires.Before(time.Now()):
		return "expired " + key.Expires.Local().Format(time.DateTime)
	}
	return "active until " + key.Expires.Local().Format(time.DateTime)
}

func (a *app) revokeKey() *cobra.Command {
	var release bool
	cmd := &cobra.Command{
		Use: "revoke NAME", Short: "Stop a key within 2 s, open streams included", Example: "  kctl keys revoke ann", Args: cobra.ExactArgs(1),
		RunE: a.connected(func(ctx context.Context, client *keel.Client, args []string) error {
			revoke := client.RevokeKey
			if release {
				revoke = client.RemoveKey
			}
			err := revoke(ctx, args[0])
			if errors.Is(err, keel.ErrUnknownKey) {
				return fmt.Errorf("%w; kctl keys list lists them", err)
			}
			if err == nil {
				a.confirm("revoked", receipt{Name: args[0]})
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&release, "release", false, "also let an identity provider's user of this name in, to the key's sessions")
	return cmd
}
