package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel/providers/scripted"
)

const (
	checkout = `git init -q && git fetch -q "$ORIGIN" +main:base +pull/%d/head:pr && git checkout -qf --detach pr && git diff base...pr`
	noRisks  = "No risks."
)

var riskyLine = regexp.MustCompile(`(?m)^\+\s*(.*\b(?:eval|curl|sudo)\b.*)$`)

// offline stands in for the models of both agents.
func offline(turn scripted.Turn) scripted.Step {
	if slices.Contains(turn.Tools, "exec") {
		return reviewer(turn)
	}
	if risk := riskyLine.FindStringSubmatch(turn.Prompt); risk != nil {
		return scripted.Say("This line can run what its caller passes in: " + risk[1])
	}
	return scripted.Say(noRisks)
}

// reviewer does as the skill says.
func reviewer(turn scripted.Turn) scripted.Step {
	pr, err := demo.EventData[pullRequest](turn.Prompt)
	switch last := turn.Last(); {
	case err != nil:
		return scripted.Say("I cannot review this: " + err.Error())
	case last.Failed:
		return scripted.Say("I cannot review this: {{result}}")
	case last.Name == "":
		return scripted.CallWith("exec", map[string]string{"command": fmt.Sprintf(checkout, pr.Number)})
	case last.Name == "exec":
		return scripted.Call("exec_async", `{"command": "sh test.sh"}`)
	case last.Name == "exec_async":
		return scripted.CallWith("agent__security", map[string]string{"task": turn.Result("exec").Text})
	case last.Name != "task_output" || strings.HasPrefix(last.Text, "The task is running"):
		_, id, _ := strings.Cut(turn.Result("exec_async").Text, "task_id ")
		return scripted.Call("task_output", fmt.Sprintf(`{"task_id": %q, "wait_ms": 60000}`, id))
	}
	return conclude(turn.Result("task_output").Text, turn.Result("agent__security").Text)
}

func conclude(tests, security string) scripted.Step {
	var faults []string
	if state, output, _ := strings.Cut(tests, "\n"); !strings.Contains(state, "exit code 0") {
		faults = append(faults, "The tests say: "+strings.TrimSpace(output)+".")
	}
	if security != noRisks {
		faults = append(faults, security)
	}
	if faults == nil {
		return scripted.Say("Approve.")
	}
	return scripted.Say("Request changes. " + strings.Join(faults, " "))
}
