// Package tools defines what an agent can call.
//
// Begin with [Func], which makes a [Tool] of a Go function. A [Registry] holds the tools of a process, and
// [Middleware] watches or changes their calls. The other kinds of tool are in subpackages:
//
//   - httptool calls an HTTP endpoint.
//   - service calls a NATS request/reply service.
//   - mcp takes the tools of a Model Context Protocol server.
//   - files and shell are the built-in tools for files and commands.
//
// If a crash interrupts a call, the runtime repeats it only if the tool is [Idempotent]. A tool can say how
// far a failed call got by wrapping [ErrNotBegun] or [ErrOutcomeUnknown].
//
// # Arguments
//
// A schema cannot refer to another file. A key that comes twice is an error, since a condition and the tool
// might read different values. In a [Func], a number in an any is a float64, or a json.Number if it is whole
// and too long for one.
//
// Where the schema leaves one reading of a model's slip, the tool gets that reading, at any depth:
//
//   - "5", "true", "[1,2]" or "{…}" for a number, boolean, list or object, and 5 or true for a string.
//   - 5.0 or 1e3 for an integer.
//   - null for an optional field that cannot be null, which is left out.
//   - One value for a list.
//   - "Open" for the enum value open.
//   - All the arguments inside a string or a code fence, and none, "" or [] for {}.
//
// Whatever has two readings, such as "007" for an integer or "a, b" for a list, goes back to the model.
// Middleware, conditions and approvals see the corrected arguments. In the log, llm.response has what the
// model sent, and tool.call has what ran.
//
// # Failures
//
// A tool's panic goes back to the model as an error. An idempotent call that times out or is cancelled ends
// as an error, and any other ends as unknown once it has begun.
//
// The tools of a tool server appear to agents when it starts, and disappear when it stops, or 15 s after it
// dies. A call whose tool has gone waits at least 10 s for it to return, and then fails.
package tools
