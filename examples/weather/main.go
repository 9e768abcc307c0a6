// Weather is an agent with a typed Go tool, and a skill that a word in the prompt brings in.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
)

// place is the tool's arguments. Its tags become the JSON Schema that the model sees.
type place struct {
	City string `json:"city" jsonschema:"the city's name, in English"`
}

type forecast struct {
	Celsius     int `json:"celsius"`
	RainPercent int `json:"rain_percent"`
}

func weather(_ context.Context, _ tools.Call, in place) (forecast, error) {
	found, ok := map[string]forecast{"bergen": {9, 85}, "cairo": {31, 0}, "paris": {17, 40}}[strings.ToLower(in.City)]
	if !ok {
		return forecast{}, fmt.Errorf("no forecast for %q; there is one for Bergen, Cairo and Paris", in.City)
	}
	return found, nil
}

func main() { demo.Main(run) }

func run(ctx context.Context, dir string) error {
	everything := agents.Rule{Allow: []string{"*"}}
	h, err := host.Start(ctx, host.Options{
		Data: dir, Logger: demo.Logger(), Providers: demo.Providers(scripted.React(offline)),
		Tools: []tools.Tool{tools.Func("weather", "Gives today's forecast for a city.", weather, tools.Idempotent())},
		Skills: []skills.Skill{{
			ID: "umbrella", Description: "Says whether to take an umbrella.",
			Trigger: skills.Trigger{Type: skills.TriggerIntent, Patterns: []string{"umbrella"}},
			Body:    "Look up the weather. Advise an umbrella if the chance of rain is 50% or more.",
		}},
		Agents: []agents.Agent{{
			Name: "forecaster", Model: demo.Model(), System: "You tell the weather, in one sentence.",
			Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"weather"}}, Skills: everything},
		}},
	})
	if err != nil {
		return err
	}
	defer h.Close()

	questions := os.Args[1:]
	if len(questions) == 0 {
		questions = []string{"Do I need an umbrella in Bergen?", "And an umbrella in Cairo?", "How warm is it in Paris?"}
	}
	for _, question := range questions {
		demo.Say("%s", question)
		if err := demo.Follow(h.Client().Stream(ctx, "forecaster", keel.Prompt{Text: question, Session: "ann"})); err != nil {
			return err
		}
	}
	return nil
}

// offline stands in for a model. It takes the prompt's last word for the city.
func offline(turn scripted.Turn) scripted.Step {
	result := turn.Last()
	var today forecast
	err := json.Unmarshal([]byte(result.Text), &today)
	switch {
	case result.Name == "":
		question := strings.TrimRight(turn.Prompt, "?!. ")
		return scripted.CallWith("weather", place{City: question[strings.LastIndex(question, " ")+1:]})
	case result.Failed || err != nil:
		return scripted.Say("I cannot tell: {{result}}")
	case !strings.Contains(strings.ToLower(turn.Prompt), "umbrella"):
		return scripted.Say(fmt.Sprintf("It is %d °C.", today.Celsius))
	case today.RainPercent >= 50:
		return scripted.Say(fmt.Sprintf("Take one: the chance of rain is %d%%.", today.RainPercent))
	}
	return scripted.Say(fmt.Sprintf("Leave it at home: the chance of rain is %d%%.", today.RainPercent))
}
