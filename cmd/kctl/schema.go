package main

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/config"
)

// schemaFile is the name by which the starter's keel.yaml knows its schema.
const schemaFile = "keel.schema.json"

func (a *app) schema() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the JSON Schema of keel.yaml, for editors",
		Long: `Prints the JSON Schema of keel.yaml. Save it beside the config, and make this the config's first line:

  # yaml-language-server: $schema=` + schemaFile,
		Example: "  kctl schema > " + schemaFile,
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) (err error) {
			if a.json {
				cli.PrintJSON(os.Stdout, json.RawMessage(config.Schema))
			} else {
				_, err = fmt.Print(config.Schema)
			}
			return err
		},
	}
}
