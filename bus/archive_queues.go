package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// Trimming waits for consumers, but a queue of Keel's can have work and no consumer: it was deleted,
// it has expired, or no worker has had its tool yet. A queue cannot deliver from the archive, so the
// sealer creates such a consumer before it trims. Workers end the calls of a tool that nobody has.

// noteCalls adds the tool calls among the messages of a run that has not ended. Only those can be
// open, so a trim need not search the log for any other tool.
func (c *checkpoint) noteCalls(msgs []Msg) {
	for _, msg := range msgs {
		if !naming.Within(msg.Subject, typeFilter(events.TypeToolCall)+".*") {
			continue
		}
		tool := msg.Subject[strings.LastIndex(msg.Subject, ".")+1:]
		if c.OpenCalls == nil {
			c.OpenCalls = map[string]uint64{}
		}
		c.OpenCalls[tool] = max(c.OpenCalls[tool], msg.Seq)
	}
}

// createMissingQueues creates the queues that are not among the log's consumers, and would lose
// work to the next trim. first is the log's first sequence.
func (s *Sealer) createMissingQueues(ctx context.Context, consumers []*jetstream.ConsumerInfo, first uint64, policy SealPolicy) (created bool, _ error) {
	exists := func(q Queue) bool {
		return slices.ContainsFunc(consumers, func(c *jetstream.ConsumerInfo) bool { return c.Name == q.name })
	}
	var missing []Queue
	if q := Handoffs(); !exists(q) {
		existed, err := s.archive.streams.has(ctx, ProgressStream, q.checkpointSubject())
		if err != nil && !errors.Is(err, ErrNoStreams) {
			return false, err
		}
		if existed {
			missing = append(missing, q)
		}
	}
	for tool, last := range s.settled.OpenCalls {
		inLoop := slices.Contains(policy.LoopTools, tool) || strings.HasPrefix(tool, events.SubagentPrefix)
		if last < first || inLoop || exists(ToolCalls(tool)) {
			continue
		}
		open, err := s.archive.runs.hasOpenCall(ctx, tool, first-1, last)
		if err != nil {
			return false, err
		}
		if open {
			missing = append(missing, ToolCalls(tool))
		}
	}
	for _, q := range missing {
		if _, err := s.queues.create(ctx, q); err != nil {
			return false, fmt.Errorf("create the consumer %s: %w", q.name, err)
		}
	}
	return len(missing) > 0, nil
}

// hasOpenCall reports whether a call of a tool, with a sequence in (after, upTo], has no result yet.
func (r *Runs) hasOpenCall(ctx context.Context, tool string, after, upTo uint64) (bool, error) {
	for call, err := range r.streams.Walk(ctx, RunStream, ToolCalls(tool).filters[0], after) {
		if err != nil || call.Seq > upTo {
			return false, err
		}
		open, err := r.isOpen(ctx, call)
		if open || err != nil {
			return open, err
		}
	}
	return false, nil
}

func (r *Runs) isOpen(ctx context.Context, call Msg) (bool, error) {
	var id string
	for rec, err := range r.Log(ctx, runOf(call.Subject), Record{}) {
		if err != nil {
			return false, err
		}
		switch d := rec.Event.Data.(type) {
		case events.ToolCall:
			if rec.Seq == call.Seq {
				id = d.CallID
			}
		case events.ToolResult:
			if d.CallID == id {
				return false, nil
			}
		case events.RunEnded:
			return false, nil
		}
	}
	return id != "", nil
}
