// Chat is a web chat on the AI SDK's useChat. It serves the page, and passes the page's requests on to Keel.
package main

import (
	"context"
	_ "embed"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

//go:embed keel.yaml
var config []byte

func main() { demo.Main(run) }

func run(ctx context.Context, dir string) error {
	if _, err := os.Stat("public/app.js"); err != nil {
		return fmt.Errorf("the page is not built; in the example's folder, run npm install && npm start: %w", err)
	}
	path := filepath.Join(dir, "keel.yaml")
	if err := os.WriteFile(path, config, 0o600); err != nil {
		return err
	}
	h, err := host.Start(ctx, host.Options{
		Config: path, Data: filepath.Join(dir, "store"), HTTP: "127.0.0.1:0",
		Logger: demo.Logger(), Providers: demo.Providers(scripted.React(offline)),
		Tools: []tools.Tool{tools.Func("order_hammock", "Orders a hammock.", orderHammock)},
	})
	if err != nil {
		return err
	}
	defer h.Close()

	// As kctl keys add web --role user --agents shop --for-users does.
	key, err := h.Client().AddKey(ctx, keel.Key{Name: "web", Role: events.CallerUser, Agents: []string{"shop"}, ForUsers: true})
	if err != nil {
		return err
	}
	site, err := newSite(h.HTTPURL(), key)
	if err != nil {
		return err
	}
	return serve(ctx, site)
}

// serve runs until Ctrl-C.
func serve(ctx context.Context, site http.Handler) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Printf("Open http://%s, and ask for a hammock. Ctrl-C ends it.\n", listener.Addr())
	server := &http.Server{Handler: site, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

type hammock struct {
	Colour string `json:"colour"`
}

func orderHammock(_ context.Context, _ tools.Call, h hammock) (string, error) {
	fmt.Printf("ordered a hammock in %q\n", h.Colour)
	return "Your " + h.Colour + " hammock is on its way.", nil
}

// offline stands in for a model.
func offline(turn scripted.Turn) scripted.Step {
	switch last := turn.Last(); {
	case last.Failed:
		return scripted.Say("I have ordered nothing.")
	case last.Name == "order_hammock":
		return scripted.Say("{{result}}")
	case last.Name == "ask_user":
		return scripted.CallWith("order_hammock", hammock{Colour: last.Text})
	case strings.Contains(strings.ToLower(turn.Prompt), "hammock"):
		return scripted.Call("ask_user", `{"question": "Which colour?", "options": ["red", "blue"]}`)
	}
	return scripted.Say("I am a script, and only sell hammocks. Ask me for one.")
}
