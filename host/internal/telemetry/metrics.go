package telemetry

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

const (
	// No agent, tool or model can have these names.
	unknown = "(unknown)"
	other   = "(other)"
	// These bound the model label, since a fork may name any model.
	maxModels    = 100
	maxModelName = 256
)

type metrics struct {
	started, ended, modelCalls, retries, tokens, dollars, compactions, toolCalls *prometheus.CounterVec
	queued, runTime, stepTime, modelTime, toolTime, approvalTime                 *prometheus.HistogramVec

	mu     sync.Mutex
	models map[string]bool
}

func newMetrics(registry prometheus.Registerer) *metrics {
	with := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	seconds := func(name, help string, labels ...string) *prometheus.HistogramVec {
		buckets := []float64{.005, .025, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 3 * 3600, 24 * 3600}
		return with.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	}
	with.NewGauge(prometheus.GaugeOpts{
		Name: "keel_build_info", Help: "The version of Keel.", ConstLabels: prometheus.Labels{"version": keel.Version},
	}).Set(1)
	return &metrics{
		started:      counter("keel_runs_started_total", "Runs that started.", "agent"),
		ended:        counter("keel_runs_total", "Runs that ended.", "agent", "status"),
		modelCalls:   counter("keel_model_calls_total", "Attempts at a model call.", "agent", "model", "outcome"),
		retries:      counter("keel_model_retries_total", "Attempts after a step's first.", "agent", "model"),
		tokens:       counter("keel_tokens_total", "Tokens used. Those that are cached are also input.", "agent", "model", "kind"),
		dollars:      counter("keel_dollars_total", "The cost of the models whose price is known.", "agent", "model"),
		compactions:  counter("keel_compactions_total", "Conversations compacted.", "agent", "strategy"),
		toolCalls:    counter("keel_tool_calls_total", "Tool calls, once their step has ended.", "agent", "tool", "status"),
		queued:       seconds("keel_prompt_wait_seconds", "From storing a prompt to starting its run.", "agent"),
		runTime:      seconds("keel_run_duration_seconds", "From a run's start to its end.", "agent"),
		stepTime:     seconds("keel_step_duration_seconds", "From a step's start to its end, tools and waits included.", "agent"),
		modelTime:    seconds("keel_model_call_duration_seconds", "The time of a model call that was answered.", "model"),
		toolTime:     seconds("keel_tool_call_duration_seconds", "From when a call may run to its result.", "tool"),
		approvalTime: seconds("keel_approval_wait_seconds", "From asking a person to the answer.", "agent"),
		models:       map[string]bool{},
	}
}

func (m *metrics) count(p loop.Progress) {
	agent, now := label(p.Event.Agent, p.Known), p.Event.Time
	if p.Attempt != nil {
		m.countAttempt(agent, p)
	}
	switch d := p.Event.Data.(type) {
	case events.RunStarted:
		m.started.WithLabelValues(agent).Inc()
		observe(m.queued, agent, d.PromptTime, now)
	case events.LLMRetry:
		m.retries.WithLabelValues(agent, m.model(d.Model)).Inc()
	case events.ContextCompacted:
		m.compactions.WithLabelValues(agent, string(d.Strategy)).Inc()
	case events.StepEnd:
		observe(m.stepTime, agent, p.StepBegan, now)
		for _, call := range p.Calls {
			tool := label(call.Name, call.Known)
			m.toolCalls.WithLabelValues(agent, tool, string(call.Result.Status)).Inc()
			observe(m.toolTime, tool, call.Dispatched, call.Ended)
			observe(m.approvalTime, agent, call.Asked, call.Answered)
		}
	case events.RunEnded:
		m.ended.WithLabelValues(agent, string(d.Status)).Inc()
		observe(m.runTime, agent, p.First.Time, now)
	}
}

// countAttempt counts usage call by call, since a run's own sum has its sub-agents' in it.
func (m *metrics) countAttempt(agent string, p loop.Progress) {
	model := m.model(p.Attempt.Model)
	m.modelCalls.WithLabelValues(agent, model, cmp.Or(p.Attempt.Fault, "ok")).Inc()
	usage := p.Attempt.Usage
	if p.Attempt.Fault == "" {
		observe(m.modelTime, model, p.Attempt.Began, p.Event.Time)
	} else if usage == (events.Usage{}) {
		return
	}
	// A counter panics on what a faulty provider might report.
	m.tokens.WithLabelValues(agent, model, "input").Add(float64(max(usage.Input, 0)))
	m.tokens.WithLabelValues(agent, model, "output").Add(float64(max(usage.Output, 0)))
	m.tokens.WithLabelValues(agent, model, "cached").Add(float64(max(usage.Cached, 0)))
	m.dollars.WithLabelValues(agent, model).Add(max(usage.Dollars, 0))
}

func (m *metrics) model(name string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(name) > maxModelName || !m.models[name] && len(m.models) >= maxModels {
		return other
	}
	m.models[name] = true
	return strings.ToValidUTF8(name, "\uFFFD")
}

func label(name string, known bool) string {
	if !known {
		return unknown
	}
	return name
}

// observe skips what never began or ended. The two times may be from different clocks.
func observe(histogram *prometheus.HistogramVec, label string, from, to time.Time) {
	if !from.IsZero() && !to.IsZero() {
		histogram.WithLabelValues(label).Observe(max(to.Sub(from), 0).Seconds())
	}
}

// scrapeTimeout ends a scrape before Prometheus does, when NATS is unreachable.
const scrapeTimeout = 3 * time.Second

// storeCollector reads its gauges from NATS at each scrape, so every process reports the same values.
type storeCollector struct {
	opts                                                 Options
	up, prompts, handoffs, toolCalls, lag, running       *prometheus.Desc
	logged, unsealed, unsealedAge, holders, archiveBytes *prometheus.Desc
}

func newStoreCollector(opts Options) *storeCollector {
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, labels, nil)
	}
	return &storeCollector{
		opts:      opts,
		up:        desc("keel_store_up", "Whether this scrape could read the backlog, the triggers and the archive from NATS."),
		prompts:   desc("keel_backlog_prompts", "Prompts whose runs are queued or under way, over all processes.", "agent"),
		handoffs:  desc("keel_backlog_handoffs", "Events that wait for the agent loop or are in it, over all processes."),
		toolCalls: desc("keel_backlog_tool_calls", "Tool calls that wait for a process or are running, over all processes.", "tool"),
		lag:       desc("keel_trigger_lag", "Events that a trigger has yet to look at.", "trigger"),
		running:   desc("keel_trigger_running", "Whether some process runs a trigger, and it is neither paused nor stuck.", "trigger"),

		logged:       desc("keel_log_events", "Events in KEEL_RUNS, sealed or not."),
		unsealed:     desc("keel_log_unsealed_events", "Events in KEEL_RUNS that are not in the archive yet."),
		unsealedAge:  desc("keel_log_unsealed_age_seconds", "The age of the oldest event that is not in the archive yet."),
		holders:      desc("keel_log_holders", "Consumers that keep sealed events from being trimmed."),
		archiveBytes: desc("keel_archive_bytes", "The size of the archive, for one replica."),
	}
}

func (s *storeCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{s.up, s.prompts, s.handoffs, s.toolCalls, s.lag, s.running, s.logged, s.unsealed, s.unsealedAge, s.holders, s.archiveBytes} {
		out <- desc
	}
}

// Collect leaves out what it cannot read, which a zero would hide.
func (s *storeCollector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	gauge := func(desc *prometheus.Desc, value uint64, labels ...string) {
		for i := range labels {
			labels[i] = strings.ToValidUTF8(labels[i], "\uFFFD")
		}
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}

	backlog, backlogErr := kv.New(s.opts.Bus).Backlog(ctx)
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
	archive, archiveErr := s.opts.Bus.Archive.Status(ctx)
	if archiveErr == nil {
		gauge(s.logged, archive.Logged)
		gauge(s.unsealed, archive.Unsealed)
		gauge(s.unsealedAge, uint64(archive.UnsealedAge/time.Second))
		gauge(s.holders, uint64(len(archive.Holders)))
		gauge(s.archiveBytes, archive.Bytes)
	}
	err := errors.Join(backlogErr, triggerErr, archiveErr)
	gauge(s.up, oneIf(err == nil))
	if err != nil {
		s.opts.Logger.Debug("a scrape could not read from NATS", "error", err)
	}
}

func oneIf(condition bool) uint64 {
	if condition {
		return 1
	}
	return 0
}
