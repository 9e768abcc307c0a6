package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// callerFlags adds --tenant and --user. Their help begins with usage, and ends with "this tenant" or "this user".
func callerFlags(flags *pflag.FlagSet, caller *events.Caller, usage string) {
	flags.Var((*callerName)(&caller.Tenant), "tenant", usage+" this tenant")
	flags.Var((*callerName)(&caller.User), "user", usage+" this user")
}

// takeLoginUser keeps kctl's own --user, which is for NATS, working in the commands that have one for
// a caller. The flag is the NATS user beside --password, or if KEEL_PASSWORD would otherwise have none.
// With --tenant and KEEL_USER, it is always the caller.
func (a *app) takeLoginUser(cmd *cobra.Command, _ []string) error {
	flag := cmd.Flags().Lookup("user")
	if flag == nil {
		return nil // Completion parses no flags.
	}
	name, forCaller := flag.Value.(*callerName)
	if !forCaller || !flag.Changed {
		return nil
	}
	passwordFlag, tenantFlag := cmd.Flags().Changed("password"), cmd.Flags().Changed("tenant")
	isLogin := passwordFlag || os.Getenv("KEEL_PASSWORD") != ""
	if os.Getenv("KEEL_USER") != "" {
		isLogin = passwordFlag && !tenantFlag // The two flags replace the environment's, as on every other command.
	}
	if !isLogin {
		return nil
	}
	if tenantFlag {
		return cli.Usage(errors.New("with --tenant, --user names a caller, and the NATS password has no user; put that one in KEEL_USER"))
	}
	login := string(*name)
	*name, flag.Changed = "", false
	return a.envFlags.Set("user", login)
}

// callerName is a flag that cannot be empty. Otherwise a script's unset variable would act as
// the operator, and could delete the wrong session.
type callerName string

func (n *callerName) Set(name string) error {
	if name == "" {
		return errors.New("the name is empty; give one, or leave the flag out")
	}
	*n = callerName(name)
	return nil
}

func (n *callerName) String() string { return string(*n) }

func (*callerName) Type() string { return "name" }

// parseLabels reads the values of --label. It returns nil if there are none.
func parseLabels(pairs []string) (map[string]string, error) {
	if len(pairs) == 0 {
		return nil, nil
	}
	labels := map[string]string{}
	for _, pair := range pairs {
		name, value, paired := strings.Cut(pair, "=")
		if _, twice := labels[name]; twice || !paired {
			return nil, cli.Usage(fmt.Errorf("--label %q: write each label once, as name=value", text.Line(pair, 80)))
		}
		labels[name] = value
	}
	if err := events.CheckLabels(labels); err != nil {
		return nil, cli.Usage(fmt.Errorf("--label: %w", err))
	}
	return labels, nil
}
