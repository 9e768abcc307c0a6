// Package telemetry turns the events that a worker stores into Prometheus metrics
// and OpenTelemetry spans. Only one worker stores each, so nothing is counted twice,
// and nothing is held between events, so a run may move or its worker die.
//
// Begin at [Telemetry.Stored], which the worker calls for each event.
//
// # Metrics
//
// Tokens and dollars include estimates, and attempts that failed in mid-answer.
//
// These are counters:
//
//   - keel_runs_started_total (agent): runs that started, sub-agents' included.
//   - keel_runs_total (agent, status): runs that ended.
//   - keel_model_calls_total (agent, model, outcome): attempts: ok, the provider's fault, probe for a repair's
//     test that was accepted, failed, cancelled, or interrupted by a stop or kill.
//   - keel_model_retries_total (agent, model): attempts after a step's first.
//   - keel_tokens_total (agent, model, kind): input, output, and the part of the input that was cached.
//   - keel_dollars_total (agent, model): cost, where the price is known. A sub-agent's is under its own name only.
//   - keel_compactions_total (agent, strategy): conversations compacted.
//   - keel_tool_calls_total (agent, tool, status): calls, once their step has ended.
//
// Each histogram is the time from the first thing named to the second:
//
//   - keel_prompt_wait_seconds (agent): storing a prompt, starting its run.
//   - keel_run_duration_seconds, keel_step_duration_seconds (agent): start, end. Waits are included.
//   - keel_model_call_duration_seconds (model): an attempt's start, its answer.
//   - keel_tool_call_duration_seconds (tool): tool.call, tool.result.
//   - keel_approval_wait_seconds (agent): the question, the answer.
//
// These are read from NATS at each scrape. Every process gives the same, so take their max:
//
//   - keel_backlog_prompts (agent): prompts whose runs are queued or under way.
//   - keel_backlog_handoffs: events that wait for the agent loop, or are in it.
//   - keel_backlog_tool_calls (tool): calls that wait for a process, or are running.
//   - keel_trigger_lag (trigger): events that it has yet to look at.
//   - keel_trigger_running (trigger): 0 if it is paused, stuck, or run by no process.
//   - keel_log_events: events in KEEL_RUNS, sealed or not. The server's memory follows this.
//   - keel_log_unsealed_events: those that are not in the archive yet.
//   - keel_log_unsealed_age_seconds: the age of the oldest of those. Sealing is behind by as much as this is over
//     seal_after.
//   - keel_log_holders: consumers that keep sealed events from being trimmed.
//   - keel_archive_bytes: the size of the archive, for one replica.
//
// keel_store_up is 0 if a scrape could not read those, which are then left out. keel_build_info has the version,
// and the usual go_ and process_ metrics are there too.
//
// No label holds a run, a session or any text. An agent that no config has, or a tool that a model made up, is
// (unknown). Models after a process's hundredth, or with a name of over 256 bytes, are (other). Direct model
// calls, as by kctl llm, are not counted.
//
// # Spans
//
// Names and attributes follow OpenTelemetry's conventions for generative AI, which are not stable yet. Every span
// has gen_ai.agent.name, the session's name as gen_ai.conversation.id, and keel.run.id. A caller's session has a
// hash of its tenant and user before its name. Tokens are on chat spans, whose gen_ai.provider.name is the
// provider's name in the config. One that failed has error.type. No span holds a model's whole request; kctl
// replay prints that.
//
// A run joins the trace of the traceparent header or CloudEvent attribute of its prompt, or of the event that
// triggered it. In Go that is Prompt.TraceParent. Without one it begins a trace. Service and HTTP tools get a
// traceparent header, MCP tools get it in _meta, and Go tools in Call.TraceParent and their context. A process
// whose traces are off, and a toolserver, pass on the publisher's.
//
// A span is sent once it is over: a tool's when its step ends, and a run's last. Until then a viewer shows a
// missing parent.
//
// To learn the sampler's decision, Keel also starts spans named invoke_agent that it never ends. They are not
// exported, but a span processor's OnStart sees them.
package telemetry
