// Package demo is what the examples share: a temporary folder, the choice of a
// model, and printing. A program of your own needs none of it.
package demo

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/openaichat"
)

// Main runs an example in a temporary folder, which it then removes, after Ctrl-C too.
func Main(example func(ctx context.Context, dir string) error) {
	Exit(inTempDir(example))
}

func inTempDir(example func(ctx context.Context, dir string) error) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	dir, err := os.MkdirTemp("", "keel-example-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	return example(ctx, dir)
}

// Exit ends the program, with 1 if there is an error.
func Exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Logger shows only warnings and errors.
func Logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

// Model is $MODEL, or else the example's offline one.
func Model() string { return cmp.Or(os.Getenv("MODEL"), "demo/offline") }

// Providers returns the provider "demo", and "local" if $MODEL_URL names a server.
// Keel itself adds each vendor whose key is in the environment.
func Providers(offline providers.Provider) []providers.Service {
	services := []providers.Service{{Name: "demo", Provider: offline}}
	if url := os.Getenv("MODEL_URL"); url != "" {
		services = append(services, providers.Service{Name: "local", Provider: openaichat.New(providers.Endpoint{BaseURL: url})})
	}
	return services
}
