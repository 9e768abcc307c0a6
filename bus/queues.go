package bus

import (
	"context"
	"strings"

	"github.com/keel-agents/keel/events"
)

const toolQueuePrefix = "keel-tool-"

// Queue is a durable consumer that all workers share.
type Queue struct {
	stream  string
	name    string
	filters []string
	// limit is how many of its messages one process handles at a time.
	limit int
	// maxPending, unless it is 0, is how many all processes do.
	maxPending int
}

// Prompts delivers each stored prompt.
func Prompts() Queue {
	return Queue{stream: promptStream, name: "keel-prompts", filters: []string{promptPrefix + ">"}, limit: 64}
}

// Handoffs delivers each event that gives a run to the agent loop.
func Handoffs() Queue {
	const anyRun = "keel.log.*.*.*."
	return Queue{stream: runStream, name: "keel-agents", limit: 2048, filters: []string{
		anyRun + string(events.TypeRunStarted),
		anyRun + string(events.TypeToolResult) + ".*",
		anyRun + string(events.TypeApprovalResolved),
		anyRun + string(events.TypeTimerFired),
		anyRun + string(events.TypeCancelRequested),
	}}
}

// ToolCalls delivers each tool.call of one tool.
func ToolCalls(tool string) Queue {
	filter := "keel.log.*.*.*." + string(events.TypeToolCall) + "." + safeToken(tool)
	return Queue{stream: runStream, name: toolQueuePrefix + tool, filters: []string{filter}, limit: 1024}
}

// AwaitedTools returns the tools that have a call which nobody has acknowledged.
func (b *Bus) AwaitedTools(ctx context.Context) ([]string, error) {
	stream, err := b.js.Stream(ctx, runStream)
	if err != nil {
		return nil, err
	}
	var names []string
	consumers := stream.ListConsumers(ctx)
	for info := range consumers.Info() {
		if name, ok := strings.CutPrefix(info.Name, toolQueuePrefix); ok && (info.NumPending > 0 || info.NumAckPending > 0) {
			names = append(names, name)
		}
	}
	return names, consumers.Err()
}

// Timers delivers each timer when it is due.
func Timers() Queue {
	return Queue{stream: timerStream, name: "keel-timers", filters: []string{timerDuePrefix + ">"}, limit: 64}
}

// Delivery is a message from a [Queue].
type Delivery struct {
	Msg
	// Count is how often the message has been delivered, this time included.
	Count uint64
}
