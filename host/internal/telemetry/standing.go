package telemetry

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// readLimit keeps a scrape within Prometheus's patience while NATS is away.
const readLimit = 3 * time.Second

// standing is the gauges that are read from NATS at each scrape, and so are alike in every process.
type standing struct {
	opts                                           Options
	up, prompts, handoffs, toolCalls, lag, running *prometheus.Desc
}

func newStanding(opts Options) *standing {
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, labels, nil)
	}
	return &standing{
		opts:      opts,
		up:        desc("keel_store_up", "Whether this scrape could read the backlog and the triggers from NATS."),
		prompts:   desc("keel_backlog_prompts", "Prompts whose runs are queued or under way, over all processes.", "agent"),
		handoffs:  desc("keel_backlog_handoffs", "Events that wait for the agent loop or are in it, over all processes."),
		toolCalls: desc("keel_backlog_tool_calls", "Tool calls that wait for a process or are running, over all processes.", "tool"),
		lag:       desc("keel_trigger_lag", "Events that a trigger has yet to look at.", "trigger"),
		running:   desc("keel_trigger_running", "Whether some process runs a trigger, and it is neither paused nor stuck.", "trigger"),
	}
}

func (s *standing) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{s.up, s.prompts, s.handoffs, s.toolCalls, s.lag, s.running} {
		out <- desc
	}
}

// Collect leaves out what it cannot read, which a zero would hide.
func (s *standing) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), readLimit)
	defer cancel()
	gauge := func(desc *prometheus.Desc, value uint64, labels ...string) {
		for i := range labels {
			labels[i] = strings.ToValidUTF8(labels[i], "\uFFFD")
		}
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}

	backlog, backlogErr := s.opts.Bus.Queues.Backlog(ctx)
	if backlogErr == nil {
		gauge(s.handoffs, backlog.Handoffs)
		for agent, count := range backlog.Prompts {
			gauge(s.prompts, count, label(agent, agent != ""))
		}
		for tool, count := range backlog.ToolCalls {
			gauge(s.toolCalls, count, tool)
		}
	}
	triggers, triggerErr := s.opts.Client.Triggers(ctx)
	for _, trigger := range triggers {
		gauge(s.lag, trigger.Lag, trigger.ID)
		gauge(s.running, oneIf(trigger.Running && !trigger.Paused && trigger.Problem == ""), trigger.ID)
	}
	err := errors.Join(backlogErr, triggerErr)
	if gauge(s.up, oneIf(err == nil)); err != nil {
		s.opts.Logger.Debug("a scrape could not read from NATS", "error", err)
	}
}

func oneIf(condition bool) uint64 {
	if condition {
		return 1
	}
	return 0
}
