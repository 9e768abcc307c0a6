package main

import (
	"encoding/json"
	"fmt"

	"github.com/keel-agents/keel/providers/scripted"
)

// offline stands in for a model, and does as the skill says.
func offline(turn scripted.Turn) scripted.Step {
	lookup, refund := turn.Result("lookup_order"), turn.Result("refund")
	var o order
	err := json.Unmarshal([]byte(lookup.Text), &o)
	switch {
	case lookup.Name == "":
		return scripted.Call("lookup_order", "{}")
	case turn.Last().Failed || err != nil:
		return verdict("escalate", "%s", turn.Last().Text)
	case o.Charged < o.Price:
		return verdict("retry", "Only $%g of $%g was paid.", o.Charged, o.Price)
	case o.Charged == o.Price:
		return verdict("none", "The order is paid.")
	case refund.Name == "":
		return scripted.CallWith("refund", map[string]float64{"amount": o.Charged - o.Price})
	}
	return verdict("refunded", "$%g was charged for an order of $%g.", o.Charged, o.Price)
}

func verdict(action, reason string, args ...any) scripted.Step {
	answer, _ := json.Marshal(map[string]string{"action": action, "reason": fmt.Sprintf(reason, args...)}) // Strings always encode.
	return scripted.Say(string(answer))
}
