package main

import (
	"context"
	"errors"

	"github.com/keel-agents/keel/host"
)

// serve runs until a signal, or until the host fails.
func serve(ctx context.Context, h *host.Host, f *flags, opts host.Options) error {
	printSummary(h, f, opts)

	<-ctx.Done()
	if failed, ok := errors.AsType[failure](context.Cause(ctx)); ok {
		return failed
	}
	opts.Logger.Info("stopping once the tools that cannot run twice have finished; signal again to stop now")
	return nil
}
