// Package cli is what the runtime and kctl commands share: exit codes, flags,
// and the printing of runs.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"os/user"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

var (
	// ErrReported fails a command that has already said why.
	ErrReported = errors.New("failed")
	// ErrInterrupted is the cause of a command's context ending on Ctrl-C.
	ErrInterrupted = errors.New("interrupted")
	// ErrTerminated is the cause of a command's context ending on SIGTERM.
	ErrTerminated = errors.New("terminated")
)

type usageError struct{ error }

// Usage marks an error as a wrong call, which exits with 2.
func Usage(err error) error { return usageError{err} }

// Main runs a command and returns its exit code. The first SIGINT or SIGTERM ends
// the command's context; the second ends the process.
func Main(root *cobra.Command) int {
	ctx, stop := notify()
	defer stop()
	root.Version, root.SilenceErrors, root.SilenceUsage = keel.Version, true, true
	addHelpers(root)
	visit(root, explainArgs)
	visit(root, completeFlags)
	// Cobra checks the command, its flags and its arguments before this hook.
	parsed := false
	root.PersistentPreRun = func(*cobra.Command, []string) { parsed = true }

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if !errors.Is(err, ErrReported) {
		fmt.Fprintf(os.Stderr, "%s: %s\n", root.Name(), text.Printable(err.Error()))
	}
	if _, wrongCall := errors.AsType[usageError](err); wrongCall || !parsed {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
		return 2
	}
	return 1
}

// explainArgs has a command show how it is called, where cobra would only count the arguments.
func explainArgs(cmd *cobra.Command) {
	if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			err := check(cmd, args)
			if err != nil && strings.Contains(err.Error(), " arg(s), ") {
				return fmt.Errorf("expected %s, and got %s", strings.TrimSuffix(cmd.UseLine(), " [flags]"), text.Count(len(args), "argument"))
			}
			return err
		}
	}
}

func visit(cmd *cobra.Command, do func(*cobra.Command)) {
	do(cmd)
	for _, sub := range cmd.Commands() {
		visit(sub, do)
	}
}

// UserName says who is at the terminal.
func UserName() string {
	if u, err := user.Current(); err == nil {
		return u.Username
	}
	return ""
}

func notify() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			if sig == os.Interrupt {
				cancel(ErrInterrupted)
			}
			cancel(ErrTerminated)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}
