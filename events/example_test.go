package events_test

import (
	"fmt"
	"log"

	"github.com/keel-agents/keel/events"
)

func ExampleEvent_CloudEvent() {
	e := events.Event{
		Ref:      events.Ref{Agent: "support", Session: "order-7", Run: "r_1"},
		Sequence: events.Sequence{Number: 5},
		Data:     events.RunEnded{Status: events.StatusCompleted, Output: "Refunded."},
	}

	ce, err := e.CloudEvent() // Any of the SDK's clients can send this.
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(ce.Type(), ce.Source(), ce.Extensions()["session"])

	received, err := events.FromCloudEvent(ce)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(received.Data.(events.RunEnded).Output)
	// Output:
	// run.ended /keel/runs/r_1 order-7
	// Refunded.
}
