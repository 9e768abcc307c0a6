package demo

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
)

// Feed is a plain NATS subscription to the events of all runs.
type Feed struct{ sub *nats.Subscription }

// Subscribe begins a feed, which lasts as long as the connection.
func Subscribe(nc *nats.Conn) (Feed, error) {
	sub, err := nc.SubscribeSync("keel.run.>")
	if err != nil {
		return Feed{}, err
	}
	return Feed{sub}, nc.Flush()
}

// Until prints events until a session's run ends or waits for approval, and returns that event.
func (f Feed) Until(ctx context.Context, session string) (events.Event, error) {
	for {
		msg, err := f.sub.NextMsgWithContext(ctx)
		if err != nil {
			return events.Event{}, err
		}
		var e events.Event
		if err := json.Unmarshal(msg.Data, &e); err != nil {
			return e, err
		}
		if err := show(e); err != nil && e.ParentRun == "" {
			return e, err
		}
		if e.Session == session && (e.Type() == events.TypeRunEnded || e.Type() == events.TypeApprovalRequested) {
			return e, nil
		}
	}
}

// EventData reads an event's data from the last line of a triggered run's prompt, as a real model would.
func EventData[T any](prompt string) (T, error) {
	var event struct {
		Data T `json:"data"`
	}
	if err := json.Unmarshal([]byte(prompt[strings.LastIndex(prompt, "\n")+1:]), &event); err != nil {
		return event.Data, fmt.Errorf("the prompt ends with no event: %w", err)
	}
	return event.Data, nil
}
