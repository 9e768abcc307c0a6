package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

type order struct {
	Item    string
	Dollars int
}

// orders has each customer's latest. Both shops have a customer named ann.
var orders = map[events.Owner]order{
	{Tenant: "acme", User: "ann"}:   {"anvil", 120},
	{Tenant: "acme", User: "bob"}:   {"rocket", 900},
	{Tenant: "globex", User: "ann"}: {"hammock", 45},
}

// shopTool returns a tool on the caller's order. It takes no arguments: whose order
// it is comes from the key, so nothing that a customer writes can change that.
func shopTool(name, description string, do func(order) string) tools.Tool {
	return tools.Func(name, description, func(_ context.Context, call tools.Call, _ struct{}) (string, error) {
		found, ok := orders[call.Owner]
		if !ok {
			return "", errors.New("this customer has no order")
		}
		return do(found), nil
	})
}

func shopTools() []tools.Tool {
	return []tools.Tool{
		shopTool("find_order", "Finds the customer's order.", func(o order) string { return fmt.Sprintf("You ordered one %s, for $%d.", o.Item, o.Dollars) }),
		shopTool("cancel_order", "Cancels the customer's order.", func(o order) string { return fmt.Sprintf("Your %s is cancelled.", o.Item) }),
		shopTool("refund", "Refunds the customer's order.", func(o order) string { return fmt.Sprintf("You get $%d back.", o.Dollars) }),
	}
}
