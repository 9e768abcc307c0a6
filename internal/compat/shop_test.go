package compat

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"testing"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

func TestMain(m *testing.M) {
	keeltest.ForgetKeys()
	m.Run()
	_ = os.RemoveAll(built.dir) // It is "" if no test needed the commands.
}

// shop is the program that writes the frozen stores, and opens them. Its agents
// have no workspace, whose path a run would pin.
func shop(data string) host.Options {
	type order struct {
		Amount int `json:"amount"`
	}
	refund := tools.Func("refund", "Refunds an order.", func(_ context.Context, _ tools.Call, o order) (string, error) {
		return fmt.Sprintf("refunded %d", o.Amount), nil
	})
	recite := func(req providers.Request) events.LLMResponse {
		heard := "heard:"
		for _, m := range req.Messages {
			if m.IsPrompt() {
				heard += " " + m.Text
			}
		}
		return scripted.Say(heard)(req)
	}
	return host.Options{
		Data: data, Logger: slog.New(slog.DiscardHandler), Tools: []tools.Tool{refund},
		Providers: []providers.Service{
			{Name: "refunds", Provider: scripted.New(scripted.Call("refund", `{"amount": 80}`), scripted.Say("Done: {{result}}"))},
			{Name: "recites", Provider: scripted.New(recite)},
		},
		Agents: []agents.Agent{{
			Name: "clerk", Model: "refunds/m", System: "You refund orders.", Approve: []events.Approval{{Tool: "refund", When: "args.amount > 50"}},
			Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"refund"}}},
		}, {
			Name: "default", Model: "recites/m", Memory: events.Memory{MaxMessages: 6, KeepMessages: 2},
		}},
	}
}
