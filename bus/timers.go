package bus

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	timerSetPrefix = "keel.timer.set."
	timerDuePrefix = "keel.timer.due."
)

// Timer names the logged event that a run waits on.
type Timer struct {
	Run    string
	Number int
}

// Schedule has the server deliver t to [Timers] at a given time, whatever
// restarts meanwhile. Scheduling it again replaces it.
func (qs Queues) Schedule(ctx context.Context, t Timer, at time.Time) error {
	name := t.Run + "." + strconv.Itoa(t.Number)
	// By hand, because nats.go rounds the time down to a second.
	header := nats.Header{jetstream.ScheduleHeader: {"@at " + at.UTC().Format(time.RFC3339Nano)}}
	msg := &nats.Msg{Subject: timerSetPrefix + name, Header: header}
	if _, err := qs.bus.publish(ctx, msg, jetstream.WithScheduleTarget(timerDuePrefix+name)); err != nil {
		return fmt.Errorf("set a timer: %w", err)
	}
	return nil
}

// ReadTimer interprets a message from [Timers].
func ReadTimer(msg Msg) Timer {
	run, number, _ := strings.Cut(strings.TrimPrefix(msg.Subject, timerDuePrefix), ".")
	n, _ := strconv.Atoi(number) // No event has the number 0.
	return Timer{Run: run, Number: n}
}
