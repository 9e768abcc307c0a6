package host_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"regexp"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

// An agent with a typed tool, on a NATS server inside the program.
func Example() {
	type place struct {
		City string `json:"city" jsonschema:"the city's name"`
	}
	weather := tools.Func("weather", "Tells the weather in a city.",
		func(_ context.Context, _ tools.Call, in place) (string, error) { return "sunny in " + in.City, nil })
	model := scripted.New(scripted.Call("weather", `{"city": "Paris"}`), scripted.Say("It is {{result}}."))
	may := agents.Permissions{Tools: agents.Rule{Allow: []string{"weather"}}}

	store, _ := os.MkdirTemp("", "keel")
	defer os.RemoveAll(store)
	h, err := host.Start(context.Background(), host.Options{
		Data:      store,
		Providers: []providers.Service{{Name: "demo", Provider: model}},
		Tools:     []tools.Tool{weather},
		Agents:    []agents.Agent{{Name: "forecaster", Model: "demo/script", Permissions: may}},
	})
	if err != nil {
		log.Panic(err)
	}
	defer h.Close()

	answer, err := h.Client().Ask(context.Background(), "forecaster", keel.Prompt{Text: "Do I need an umbrella?"})
	fmt.Println(answer.Status, answer.Output, err)
	// Output: completed It is sunny in Paris. <nil>
}

// One hook answers a common question with no model, and another keeps card numbers out of answers.
func Example_hooks() {
	faq := agents.Hook{Answer: func(_ context.Context, _ events.Ref, p events.Prompt) (string, error) {
		if p.Text == "When do you open?" {
			return "At nine.", nil
		}
		return "", nil // The model answers.
	}}
	card := regexp.MustCompile(`\d{16}`)
	guard := agents.Hook{Check: func(_ context.Context, _ events.Ref, answer *agents.Draft) error {
		answer.Text = card.ReplaceAllString(answer.Text, "[hidden]")
		return nil // An error would refuse it.
	}}

	store, _ := os.MkdirTemp("", "keel")
	defer os.RemoveAll(store)
	h, err := host.Start(context.Background(), host.Options{
		Data:      store,
		Providers: []providers.Service{{Name: "demo", Provider: scripted.New(scripted.Say("You paid with 4111111111111111."))}},
		Agents:    []agents.Agent{{Name: "shop", Model: "demo/script"}},
		Hooks:     []agents.Hook{guard, faq},
	})
	if err != nil {
		log.Panic(err)
	}
	defer h.Close()

	for _, question := range []string{"When do you open?", "How did I pay?"} {
		answer, err := h.Client().Ask(context.Background(), "shop", keel.Prompt{Text: question})
		fmt.Println(answer.Output, err)
	}
	// Output:
	// At nine. <nil>
	// You paid with [hidden]. <nil>
}
