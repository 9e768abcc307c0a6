// Review takes GitHub's signed webhooks, and reviews each pull request in a workspace of its own.
package main

import (
	"context"
	"crypto/rand"
	"embed"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
)

//go:embed project
var project embed.FS

func main() { demo.Main(run) }

func run(ctx context.Context, dir string) error {
	origin, secret := filepath.Join(dir, "origin"), rand.Text()
	err := errors.Join(os.CopyFS(dir, project), createOrigin(ctx, origin), os.Setenv("ORIGIN", origin), os.Setenv("HOOK_SECRET", secret))
	if err != nil {
		return err
	}
	h, err := host.Start(ctx, host.Options{
		Config: filepath.Join(dir, "project", "keel.yaml"), Data: filepath.Join(dir, "store"), HTTP: "127.0.0.1:0",
		Logger: demo.Logger(), Providers: demo.Providers(scripted.React(offline)),
	})
	if err != nil {
		return err
	}
	defer h.Close()
	feed, err := demo.Subscribe(h.Conn())
	if err != nil {
		return err
	}
	hook := h.HTTPURL() + "/v1/hooks/github"

	demo.Say("A delivery that is signed with the wrong secret starts nothing.")
	if err := deliver(ctx, hook, "wrong", 3, http.StatusUnauthorized); err != nil {
		return err
	}

	for _, number := range []int{1, 2} {
		demo.Say("Pull request %d is opened.", number)
		if err := deliver(ctx, hook, secret, number, http.StatusAccepted); err != nil {
			return err
		}
		if _, err := feed.Until(ctx, fmt.Sprint("pr-", number)); err != nil {
			return err
		}
	}

	demo.Say("The runs that are stored, and their workspaces:")
	for r, err := range h.Client().Runs(ctx, keel.Filter{Agent: "reviewer"}) {
		if err != nil {
			return err
		}
		files, err := os.ReadDir(filepath.Join(dir, "project", "work", r.Session))
		if err != nil && !errors.Is(err, os.ErrNotExist) { // A workspace is created when it is first used.
			return err
		}
		fmt.Printf("%-10s %s in work/%s:", r.Session, r.Status, r.Session)
		for _, file := range files {
			fmt.Print(" ", file.Name())
		}
		fmt.Println()
	}
	return nil
}
