package bus

import (
	"context"
	"errors"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// Backlog is the work that is stored and not done, whether it waits or is under way.
type Backlog struct {
	// Prompts is by agent. Those for agents that no worker has had are under "".
	Prompts map[string]uint64
	// ToolCalls is by tool.
	ToolCalls map[string]uint64
	// Handoffs is the runs that are the loop's to move on.
	Handoffs uint64
}

// Backlog counts the work of all workers.
func (qs Queues) Backlog(ctx context.Context) (Backlog, error) {
	backlog := Backlog{Prompts: map[string]uint64{"": 0}, ToolCalls: map[string]uint64{}}
	runs, runErr := qs.bus.js.Stream(ctx, runStream)
	prompts, promptErr := qs.bus.js.Stream(ctx, promptStream)
	if err := errors.Join(runErr, promptErr); err != nil {
		return backlog, err
	}

	queues := runs.ListConsumers(ctx)
	for queue := range queues.Info() {
		pending := queue.NumPending + uint64(queue.NumAckPending)
		if tool, ok := strings.CutPrefix(queue.Name, toolQueuePrefix); ok {
			backlog.ToolCalls[tool] = pending
		} else if queue.Name == Handoffs().name {
			backlog.Handoffs = pending
		}
	}
	names := prompts.ConsumerNames(ctx)
	for name := range names.Name() {
		if agent, ok := strings.CutPrefix(name, promptQueuePrefix); ok {
			backlog.Prompts[agent] = 0
		}
	}
	// A queue acknowledges a prompt that must wait its turn, so only the stream can count those.
	info, err := prompts.Info(ctx, jetstream.WithSubjectFilter(promptPrefix+">"))
	if err := errors.Join(queues.Err(), names.Err(), err); err != nil {
		return backlog, err
	}
	for subject, count := range info.State.Subjects {
		agent := AgentOf(Msg{Subject: subject})
		if _, known := backlog.Prompts[agent]; !known {
			agent = ""
		}
		backlog.Prompts[agent] += count
	}
	return backlog, nil
}
