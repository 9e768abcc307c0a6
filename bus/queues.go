package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// Queues gives workers their work. Each [Queue] is a durable consumer that all workers share,
// so a message goes to one worker at a time, and to another if that one dies.
//
// There are six kinds: [Prompts], [Handoffs], [ToolCalls], [Timers], [JobResults] and [Tickets].
type Queues struct {
	streams *Streams
	runs    *Runs
	damage  *Damage
}

// Queue describes a durable consumer. [Queues.Consumer] joins it.
type Queue struct {
	stream  string
	name    string
	filters []string
	// limit is how many of its messages one process handles at a time.
	limit int
	// maxPending, unless it is 0, is how many all processes do.
	maxPending int
	// joinOnly leaves an existing consumer's settings as they are.
	joinOnly bool
	// readable, if set, is false for a message that Keel did not write.
	readable func(Msg) bool
}

// HandoffQueue is the name of the consumer of [Handoffs].
const HandoffQueue = "keel-agents"

const (
	toolQueuePrefix   = "keel-tool-"
	promptQueuePrefix = "keel-prompts-"
	ticketQueuePrefix = "keel-tickets-"
)

// Prompts returns the queue of an agent's prompts, which [ReadPrompt] interprets. Each agent
// has its own, so that one's backlog holds up no other.
func Prompts(agent string) Queue {
	subject := promptPrefix + naming.Escape(agent)
	return Queue{stream: PromptStream, name: promptQueuePrefix + safeToken(agent), filters: []string{subject, subject + ".>"}, limit: 32}
}

// AllPrompts returns the queue of every prompt, so that those for unknown agents are seen too.
func AllPrompts() Queue {
	return Queue{stream: PromptStream, name: "keel-prompts", filters: []string{promptPrefix + ">"}, limit: 64}
}

// AgentOf returns the agent in the subject of a prompt's message, still escaped.
func AgentOf(msg Msg) string {
	agent, _, _ := strings.Cut(strings.TrimPrefix(msg.Subject, promptPrefix), ".")
	return agent
}

// Handoffs returns the queue of the events that give a run to the agent loop.
func Handoffs() Queue {
	var filters []string
	for _, kind := range events.HandoffTypes() {
		filter := typeFilter(kind)
		if endsWithTool(kind) {
			filter += ".*"
		}
		filters = append(filters, filter)
	}
	return Queue{stream: RunStream, name: HandoffQueue, limit: 2048, filters: filters}
}

// ToolCalls returns the queue of one tool's tool.call events.
func ToolCalls(tool string) Queue {
	filter := typeFilter(events.TypeToolCall) + "." + safeToken(tool)
	return Queue{stream: RunStream, name: toolQueuePrefix + tool, filters: []string{filter}, limit: 1024}
}

// ToolOfQueue returns the tool whose [ToolCalls] a consumer is, if it is one of those.
func ToolOfQueue(consumer string) (tool string, ok bool) {
	return strings.CutPrefix(consumer, toolQueuePrefix)
}

// JoinOnly returns the queue for a worker that does not know its limit, and so must not change it.
func (q Queue) JoinOnly() Queue {
	q.joinOnly = true
	return q
}

// String names the queue and its limit. Two queues with the same string are the same.
func (q Queue) String() string { return fmt.Sprint(q.name, "/", q.maxPending, "/", q.joinOnly) }

func (q Queue) config() jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{
		Durable:           q.name,
		FilterSubjects:    q.filters,
		AckWait:           AckWait,
		MaxAckPending:     cmp.Or(q.maxPending, -1),
		InactiveThreshold: unusedFor,
	}
}

// adapt changes only what Keel decides, which is the subjects and max_running. The other
// settings of an existing consumer are the operator's.
func (q Queue) adapt(found jetstream.ConsumerConfig) (config jetstream.ConsumerConfig, changed bool) {
	if q.joinOnly {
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

// Exists reports whether any worker has joined a queue.
func (qs *Queues) Exists(ctx context.Context, q Queue) (bool, error) {
	_, err := qs.streams.js.Consumer(ctx, q.stream, q.name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Pending returns the tools and the agents whose queues have an unacknowledged message.
// An agent may be named twice.
func (qs *Queues) Pending(ctx context.Context) (tools, agents []string, err error) {
	tools, toolErr := qs.pending(ctx, RunStream, toolQueuePrefix)
	prompted, promptErr := qs.pending(ctx, PromptStream, promptQueuePrefix)
	ticketed, ticketErr := qs.pending(ctx, ticketStream, ticketQueuePrefix)
	return tools, append(prompted, ticketed...), cmp.Or(toolErr, promptErr, ticketErr)
}

func (qs *Queues) pending(ctx context.Context, streamName, prefix string) ([]string, error) {
	stream, err := qs.streams.js.Stream(ctx, streamName)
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

// Backlog counts the work that is stored and not done, whether it waits or is under way.
type Backlog struct {
	// Prompts is by agent. Those for agents that no worker has had are under "".
	Prompts map[string]uint64
	// ToolCalls is by tool.
	ToolCalls map[string]uint64
	// Handoffs counts the events that wait for the agent loop.
	Handoffs uint64
}

// Backlog counts the work of all workers. Its Prompts include those that have been passed and not yet purged.
func (qs *Queues) Backlog(ctx context.Context) (Backlog, error) {
	backlog := Backlog{Prompts: map[string]uint64{"": 0}, ToolCalls: map[string]uint64{}}
	runs, runErr := qs.streams.js.Stream(ctx, RunStream)
	prompts, promptErr := qs.streams.js.Stream(ctx, PromptStream)
	if err := errors.Join(runErr, promptErr); err != nil {
		return backlog, err
	}

	queues := runs.ListConsumers(ctx)
	for queue := range queues.Info() {
		pending := queue.NumPending + uint64(queue.NumAckPending)
		if tool, ok := ToolOfQueue(queue.Name); ok {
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
		backlog.Prompts[backlog.KeyOf(subject)] += count
	}
	long, err := qs.streams.call(ctx, "STREAM.INFO."+LongRunStream, []byte(`{"subjects_filter":">"}`))
	for subject, count := range long.State.Subjects {
		backlog.Prompts[backlog.KeyOf(promptPrefix+strings.TrimPrefix(subject, longRunPrefix))] += count
	}
	return backlog, err
}

// KeyOf returns the key in Prompts that counts the prompts on a subject.
func (b Backlog) KeyOf(subject string) string {
	agent := AgentOf(Msg{Subject: subject})
	if _, known := b.Prompts[agent]; !known {
		return ""
	}
	return agent
}

const (
	timerSetPrefix = "keel.timer.set."
	timerDuePrefix = "keel.timer.due."
)

// Timer names the logged event that a run waits on, by its number in the run's log.
type Timer struct {
	Run    string
	Number int
}

// Timers returns the queue of the timers that are due.
func Timers() Queue {
	return Queue{
		stream: timerStream, name: "keel-timers", filters: []string{timerDuePrefix + ">"}, limit: 64,
		readable: func(msg Msg) bool { return ReadTimer(msg).Number > 0 },
	}
}

// SetTimer has the server deliver t to [Timers] at a time, through any restarts. Setting it
// again replaces it.
func (qs *Queues) SetTimer(ctx context.Context, t Timer, at time.Time) error {
	name := t.Run + "." + strconv.Itoa(t.Number)
	// By hand, because nats.go rounds the time down to a second.
	header := nats.Header{jetstream.ScheduleHeader: {"@at " + at.UTC().Format(time.RFC3339Nano)}}
	msg := &nats.Msg{Subject: timerSetPrefix + name, Header: header}
	if _, err := qs.streams.publish(ctx, msg, jetstream.WithScheduleTarget(timerDuePrefix+name)); err != nil {
		return fmt.Errorf("set a timer: %w", err)
	}
	return nil
}

// HasTimer reports whether a timer is set, or is due and not yet acknowledged.
func (qs *Queues) HasTimer(ctx context.Context, t Timer) (bool, error) {
	return qs.streams.has(ctx, timerStream, fmt.Sprintf("keel.timer.*.%s.%d", t.Run, t.Number))
}

// ReadTimer returns the timer of a message from [Timers].
func ReadTimer(msg Msg) Timer {
	run, number, _ := strings.Cut(strings.TrimPrefix(msg.Subject, timerDuePrefix), ".")
	n, _ := strconv.Atoi(number) // No event has the number 0.
	return Timer{Run: run, Number: n}
}
