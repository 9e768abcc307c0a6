package bus

import (
	"context"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

const ticketPrefix = "keel.ticket."

// Tickets delivers an agent's tickets in order, with at most limit unacknowledged
// over all workers. A worker holds a ticket while its run works, so the server
// keeps the count, and a crash can lose no place. A limit of 0 is none.
func Tickets(agent string, limit int) Queue {
	return Queue{
		stream: ticketStream, name: ticketQueuePrefix + agent, filters: []string{ticketPrefix + Escape(agent) + ".>"},
		limit: max(limit, 1024), maxPending: limit,
		readable: func(msg Msg) bool { return ReadTicket(msg).Run != "" },
	}
}

// TakeTicket queues a run for one of its agent's places. Taking one again on
// the same occasion, soon after, adds none.
func (qs Queues) TakeTicket(ctx context.Context, ref events.Ref, occasion string) error {
	msg := &nats.Msg{Subject: ticketPrefix + Escape(ref.Agent) + "." + Escape(ref.Session) + "." + ref.Run}
	_, err := qs.bus.publish(ctx, msg, jetstream.WithMsgID(ref.Run+"-"+occasion))
	if err != nil {
		return fmt.Errorf("queue for a place: %w", err)
	}
	return nil
}

// ReadTicket interprets a message from [Tickets].
func ReadTicket(msg Msg) events.Ref {
	agent, rest, _ := strings.Cut(strings.TrimPrefix(msg.Subject, ticketPrefix), ".")
	session, run, _ := strings.Cut(rest, ".")
	return events.Ref{Agent: Unescape(agent), Session: Unescape(session), Run: run}
}
