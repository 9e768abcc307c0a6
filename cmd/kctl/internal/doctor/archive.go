package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// checkArchive shows how far sealing has got, and names the consumers that keep the log from being trimmed.
func (c *checker) checkArchive(ctx context.Context) error {
	status, err := c.bus.Archive.Status(ctx)
	if err != nil {
		return err
	}
	for _, holder := range status.Holders {
		if bus.IsHold(holder) {
			continue // A backup is under way.
		}
		fix, err := c.fixFor(ctx, holder)
		if err != nil {
			return err
		}
		c.add(Warn, fmt.Sprintf("the consumer %s holds back %s, which keeps %d sealed events in memory; it has %d to acknowledge%s",
			text.Line(holder.Name, 200), bus.RunStream, status.Logged-status.Unsealed, holder.NumPending+uint64(holder.NumAckPending), idleFor(holder)), fix)
	}
	// What is too young to have been flushed must wait, however many there are.
	if status.Unsealed > 2*bus.MaxUnsealed && status.UnsealedAge > 5*time.Minute {
		c.add(Warn, fmt.Sprintf("sealing is behind: %d events are not in the archive, the oldest from %s ago", status.Unsealed, status.UnsealedAge.Round(time.Second)),
			"after an upgrade, wait for it; otherwise see the log of the runtime that embeds the server, or of those with the agents role")
	}
	c.okIfNoFindings(fmt.Sprintf("%d records in %s; %d events in the log, %d of them not sealed yet",
		status.Records, text.Size(int64(status.Bytes)), status.Logged, status.Unsealed))
	return nil
}

func idleFor(c *jetstream.ConsumerInfo) string {
	if c.AckFloor.Last == nil {
		return ""
	}
	return fmt.Sprintf(", and last did %s ago", c.TimeStamp.Sub(*c.AckFloor.Last).Round(time.Second))
}

// fixFor says how to have a consumer of the log go on.
func (c *checker) fixFor(ctx context.Context, holder *jetstream.ConsumerInfo) (string, error) {
	remove := "nats consumer rm " + bus.RunStream + " " + text.Line(holder.Name, 200)
	if tool, ok := bus.ToolOfQueue(holder.Name); ok {
		return "wait for the calls of " + tool + " that are running; for those that are not, start a runtime with the tools role, or cancel their runs", nil
	}
	if holder.Name == bus.HandoffQueue {
		return "see that a runtime with the agents role has each agent whose runs are under way (kctl agents --live)", nil
	}
	if !strings.HasPrefix(holder.Name, "keel-trigger-") {
		return "have its reader go on, or delete it: " + remove + "; kctl runs --events prints what it then misses", nil
	}
	triggers, err := kv.New(c.bus).Triggers(ctx)
	if err != nil && !errors.Is(err, bus.ErrNoStreams) {
		return "", err
	}
	fix := "start a runtime with the triggers role that has its skill"
	for _, t := range triggers {
		if kv.TriggerName(t.ID) == holder.Name && t.Paused {
			fix = "kctl triggers resume " + t.ID
		}
	}
	return fix + ", or delete it, and the trigger later reads the archive: " + remove, nil
}
