package main

import (
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
)

func (a *app) deny() *cobra.Command {
	return a.verdict("denied", (*keel.Client).Deny, &cobra.Command{
		Use:     "deny RUN [CALL]",
		Short:   "Refuse a waiting call, and let its run go on",
		Example: `  kctl deny --reason "over the limit" r_c3tmqeuzrkmy5s6bbbhvwfxo call_2`,
	})
}
