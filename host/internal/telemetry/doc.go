// Package telemetry turns the events that a worker stores into Prometheus metrics
// and OpenTelemetry spans. Only one worker stores each, so nothing is counted twice,
// and nothing is held between events, so a run may move or its worker die.
//
// Begin at [Telemetry.Stored], which the worker calls for each event.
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
