// Support is one agent that serves the customers of two shops over HTTP, and keeps them apart.
package main

import (
	"context"
	_ "embed"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
)

//go:embed keel.yaml
var config []byte

func main() { demo.Main(run) }

// desk is who calls: each shop's web backend, and each shop's member of staff.
type desk struct{ acme, globex, pat, sam client }

func run(ctx context.Context, dir string) error {
	path := filepath.Join(dir, "keel.yaml")
	if err := os.WriteFile(path, config, 0o600); err != nil {
		return err
	}
	h, err := host.Start(ctx, host.Options{
		Config: path, Data: filepath.Join(dir, "store"), HTTP: "127.0.0.1:0",
		Logger: demo.Logger(), Providers: demo.Providers(scripted.React(offline)), Tools: shopTools(),
	})
	if err != nil {
		return err
	}
	defer h.Close()

	// As kctl keys add does.
	var d desk
	for who, key := range map[*client]keel.Key{
		&d.acme:   {Name: "acme", Tenant: "acme", Role: events.CallerUser, Agents: []string{"support"}, ForUsers: true},
		&d.globex: {Name: "globex", Tenant: "globex", Role: events.CallerUser, Agents: []string{"support"}, ForUsers: true},
		&d.pat:    {Name: "pat", Tenant: "acme", Role: events.CallerApprover},
		&d.sam:    {Name: "sam", Tenant: "globex", Role: events.CallerApprover},
	} {
		secret, err := h.Client().AddKey(ctx, key)
		if err != nil {
			return err
		}
		*who = client{name: key.Name, url: h.HTTPURL(), key: secret}
	}
	for _, scene := range []func(context.Context) error{d.keptApart, d.customerConfirms, d.staffApproves} {
		if err := scene(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (d *desk) keptApart(ctx context.Context) error {
	demo.Say(`Each shop has an ann, with a session named "main".`)
	ann := d.acme.forUser("ann")
	run, err := ann.ask(ctx, "What did I order?")
	if err != nil {
		return err
	}
	if _, err := d.globex.forUser("ann").ask(ctx, "What did I order?"); err != nil {
		return err
	}

	demo.Say("Who can read the run of acme's ann?")
	return errors.Join(
		ann.try(ctx, "reads the run", http.MethodGet, run),
		ann.try(ctx, "reads what the model was sent", http.MethodGet, run+"/steps/1/request"),
		d.acme.forUser("bob").try(ctx, "reads the run", http.MethodGet, run),
		d.globex.forUser("ann").try(ctx, "reads the run", http.MethodGet, run),
		d.pat.try(ctx, "reads what the model was sent", http.MethodGet, run+"/steps/1/request"),
	)
}

func (d *desk) customerConfirms(ctx context.Context) error {
	demo.Say("A customer confirms a cancellation.")
	bob := d.acme.forUser("bob")
	run, err := bob.ask(ctx, "Please cancel my order.")
	if err != nil {
		return err
	}
	return errors.Join(bob.try(ctx, "approves", http.MethodPost, run+"/approve"), bob.await(ctx, run, "run.ended"))
}

func (d *desk) staffApproves(ctx context.Context) error {
	demo.Say("A refund needs acme's own approver, who is pat. Sam is globex's.")
	ann := d.acme.forUser("ann")
	run, err := ann.ask(ctx, "I want a refund.")
	if err != nil {
		return err
	}
	for _, who := range []client{ann, d.sam, d.pat} {
		if err := who.try(ctx, "approves", http.MethodPost, run+"/approve"); err != nil {
			return err
		}
	}
	return ann.await(ctx, run, "run.ended")
}

// offline stands in for a model.
func offline(turn scripted.Turn) scripted.Step {
	switch {
	case turn.Last().Name != "":
		return scripted.Say("{{result}}")
	case strings.Contains(turn.Prompt, "cancel"):
		return scripted.Call("cancel_order", "{}")
	case strings.Contains(turn.Prompt, "refund"):
		return scripted.Call("refund", "{}")
	}
	return scripted.Call("find_order", "{}")
}
