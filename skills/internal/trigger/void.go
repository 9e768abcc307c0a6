package trigger

import (
	"errors"
	"slices"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
)

func callVariables() []string { return []string{"args", "caller", "state", "session"} }

// CompileVoidOn is [CompileWait] for an approval's void_on, whose filter may also read the call's variables.
func CompileVoidOn(on events.VoidOn) (*expr.Expr, error) {
	if on.Event == "" {
		return nil, errors.New("it needs an event, which is a NATS subject such as shop.orders.changed")
	}
	if err := bus.CheckPattern(on.Event); err != nil || on.Filter == "" {
		return nil, err
	}
	return expr.CompileCondition(on.Filter, slices.Concat(eventVariables(), callVariables())...)
}

// JoinVoidOn returns the value of an event and that of a call which a filter requires to be equal, or nils.
func JoinVoidOn(on events.VoidOn) (ofEvent, ofCall *expr.Expr) {
	return expr.Join(on.Filter, eventVariables(), callVariables())
}
