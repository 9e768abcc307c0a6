package keel_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
)

// Stream the answer to a prompt, and list the session's runs.
func Example() {
	url, token, stop := startRuntime()
	defer stop()

	nc, err := nats.Connect(url, nats.Token(token))
	if err != nil {
		log.Panic(err)
	}
	defer nc.Close()
	client, err := keel.New(nc)
	if err != nil {
		log.Panic(err)
	}

	ctx := context.Background()
	for event, err := range client.Stream(ctx, "support", keel.Prompt{Text: "Where is my parcel?", Session: "order-7"}) {
		if err != nil {
			log.Panic(err)
		}
		if chunk, ok := event.Data.(events.LLMChunk); ok {
			fmt.Print(chunk.Text)
		}
	}
	for run, err := range client.Runs(ctx, keel.Filter{Session: "order-7"}) {
		if err != nil {
			log.Panic(err)
		}
		fmt.Printf("\n%s: %s\n", run.Input, run.Status)
	}
	// Output:
	// It arrives on Tuesday.
	// Where is my parcel?: completed
}

// startRuntime stands in for a runtime that is already up.
func startRuntime() (url, token string, stop func()) {
	store, _ := os.MkdirTemp("", "keel")
	h, err := host.Start(context.Background(), host.Options{
		Data: store, Listen: "127.0.0.1:0",
		Providers: []providers.Service{{Name: "demo", Provider: scripted.New(scripted.Say("It arrives on Tuesday."))}},
		Agents:    []agents.Agent{{Name: "support", Model: "demo/script"}},
	})
	if err != nil {
		log.Panic(err)
	}
	return h.URL(), h.Token(), func() { _, _ = h.Close(), os.RemoveAll(store) }
}
