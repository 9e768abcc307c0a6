package main

import (
	"errors"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/keel-agents/keel/internal/bus"
	"github.com/keel-agents/keel/internal/format"
)

// refuseNewerStore stops a command that would misread the store. Any other fault is the command's to explain.
func refuseNewerStore(cmd *cobra.Command, nc *nats.Conn) error {
	// These only publish, which may be all that their user is allowed.
	if detach, _ := cmd.Flags().GetBool("detach"); cmd.Name() == "emit" || cmd.Name() == "ask" && detach {
		return nil
	}
	b, err := bus.New(nc)
	if err != nil {
		return err
	}
	if err := b.CheckFormat(cmd.Context()); errors.Is(err, format.ErrNewer) {
		return err
	}
	return nil
}
