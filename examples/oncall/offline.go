package main

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/providers/scripted"
)

// offline stands in for a model, and does as the skill says.
func offline(turn scripted.Turn) scripted.Step {
	diagnosis, rollback := turn.Result("diagnose"), turn.Result("roll_back")
	alerts := strings.Count(turn.Prompt, `"subject":"alerts.fired"`)
	var found struct {
		Cause    string `json:"cause"`
		LastGood string `json:"last_good_release"`
	}
	err := json.Unmarshal([]byte(diagnosis.Text), &found)
	switch {
	case diagnosis.Name == "":
		return scripted.Call("diagnose", "{}")
	case diagnosis.Failed || err != nil:
		return scripted.Say(fmt.Sprintf("%d alerts, and no diagnosis: %s", alerts, diagnosis.Text))
	case rollback.Name == "":
		return scripted.CallWith("roll_back", map[string]string{"release": found.LastGood})
	case rollback.Failed:
		return scripted.Say(fmt.Sprintf("%d alerts, because %s. It is not rolled back, so a person must take over.", alerts, found.Cause))
	}
	return scripted.Say(fmt.Sprintf("%d alerts, because %s. It is rolled back to %s.", alerts, found.Cause, found.LastGood))
}
