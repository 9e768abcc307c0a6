package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

const (
	toolQueuePrefix   = "keel-tool-"
	promptQueuePrefix = "keel-prompts-"
	ticketQueuePrefix = "keel-tickets-"
)

// Queue is a durable consumer that all workers share.
type Queue struct {
	stream  string
	name    string
	filters []string
	// limit is how many of its messages one process handles at a time.
	limit int
	// maxPending, unless it is 0, is how many all processes do.
	maxPending int
	// asItIs joins the queue without changing it.
	asItIs bool
	// readable, if set, tells the queue's own messages from others.
	readable func(Msg) bool
}

func (q Queue) config() jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{
		Durable:           q.name,
		FilterSubjects:    q.filters,
		AckWait:           AckWait,
		MaxAckPending:     cmp.Or(q.maxPending, -1),
		InactiveThreshold: unusedFor,
	}
}

// adapt changes only what Keel decides: the subjects, and max_running. The rest is the operator's.
func (q Queue) adapt(found jetstream.ConsumerConfig) (config jetstream.ConsumerConfig, changed bool) {
	if q.asItIs {
		return found, false
	}
	config = found
	if !slices.Equal(found.FilterSubjects, q.filters) && !slices.Equal([]string{found.FilterSubject}, q.filters) {
		config.FilterSubject, config.FilterSubjects, changed = "", q.filters, true
	}
	if q.stream == ticketStream {
		config.MaxAckPending = q.config().MaxAckPending
	}
	return config, changed || config.MaxAckPending != found.MaxAckPending
}

// String names the queue and its limit.
func (q Queue) String() string { return fmt.Sprint(q.name, "/", q.maxPending, "/", q.asItIs) }

// AsItIs returns the queue for a worker that has no say in its limit.
func (q Queue) AsItIs() Queue {
	q.asItIs = true
	return q
}

// Exists reports whether any worker has joined a queue.
func (qs Queues) Exists(ctx context.Context, q Queue) (bool, error) {
	_, err := qs.bus.js.Consumer(ctx, q.stream, q.name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Prompts delivers each stored prompt of an agent. Each has its own, so that one's
// backlog holds up no other.
func Prompts(agent string) Queue {
	subject := promptPrefix + Escape(agent)
	return Queue{stream: promptStream, name: promptQueuePrefix + safeToken(agent), filters: []string{subject, subject + ".>"}, limit: 32}
}

// AllPrompts delivers every stored prompt, so that those for no agent are seen too.
func AllPrompts() Queue {
	return Queue{stream: promptStream, name: "keel-prompts", filters: []string{promptPrefix + ">"}, limit: 64}
}

// AgentOf returns the agent whose [Prompts] also delivers a message from [AllPrompts], if it has one.
func AgentOf(msg Msg) string {
	agent, _, _ := strings.Cut(strings.TrimPrefix(msg.Subject, promptPrefix), ".")
	return agent
}

// Handoffs delivers each event that gives a run to the agent loop.
func Handoffs() Queue {
	const anyRun = "keel.log.*.*.*."
	return Queue{stream: runStream, name: "keel-agents", limit: 2048, filters: []string{
		anyRun + string(events.TypeRunStarted),
		anyRun + string(events.TypeRunResumed),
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

// Awaited returns the tools and the agents whose queues have a message that nobody has acknowledged.
func (qs Queues) Awaited(ctx context.Context) (tools, agents []string, err error) {
	tools, toolErr := qs.awaited(ctx, runStream, toolQueuePrefix)
	prompted, promptErr := qs.awaited(ctx, promptStream, promptQueuePrefix)
	ticketed, ticketErr := qs.awaited(ctx, ticketStream, ticketQueuePrefix)
	return tools, append(prompted, ticketed...), cmp.Or(toolErr, promptErr, ticketErr)
}

func (qs Queues) awaited(ctx context.Context, streamName, prefix string) ([]string, error) {
	stream, err := qs.bus.js.Stream(ctx, streamName)
	if err != nil {
		return nil, err
	}
	var names []string
	consumers := stream.ListConsumers(ctx)
	for info := range consumers.Info() {
		if name, ok := strings.CutPrefix(info.Name, prefix); ok && (info.NumPending > 0 || info.NumAckPending > 0) {
			names = append(names, name)
		}
	}
	return names, consumers.Err()
}

// Timers delivers each timer when it is due.
func Timers() Queue {
	return Queue{
		stream: timerStream, name: "keel-timers", filters: []string{timerDuePrefix + ">"}, limit: 64,
		readable: func(msg Msg) bool { return ReadTimer(msg).Number > 0 },
	}
}

// Delivery is a message from a [Queue].
type Delivery struct {
	Msg
	// Count is how often the message has been delivered, this time included.
	Count uint64
}
