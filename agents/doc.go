// Package agents defines agents, and runs them.
//
// A program describes an agent with [Agent], and may watch and steer its runs with a [Hook]. It gives both
// to package host, which uses the rest of this package: a [Catalog] of the agents, and a [Worker].
//
// What a run does next is decided in package loop, from the run's log alone. The worker does the
// I/O that those decisions ask for. Every append is a compare-and-set, and a message is
// acknowledged only once what follows from it is stored. So a worker holds nothing that a crash
// could lose, and any other can go on from the log.
//
// Begin with onHandoff in handoff.go. In the order of a prompt's way:
//
//	worker.go      the worker, and the queues that it consumes
//	session.go     a session takes its next prompt; prompts.go makes that a run.started
//	handoff.go     the loop is driven, and an ended run is answered
//	run.go         a run's cached state, and the guarded append
//	steering.go    later prompts join a run
//	model.go       a model is called
//	hooks.go       hooks answer a prompt, or check the answer
//	toolcalls.go   a tool is called
//	signals.go     approvals, cancels, timers, awaited events, sub-agents and tickets
//	stop.go        a worker drains; recovery.go recovers from a store that lost writes
//
// # The system prompt
//
// System and Persona are filled in once for a run, so a tool's change to the state shows from the next run,
// and providers' prompt caches hit until a value changes. A missing key or a null gives no text, and
// state.?plan.orValue("free") gives a default. Only CEL that reads state, session, caller or run is filled
// in. So JSON, {{name}} and {{ user.name | upper }} are sent as written, as is a bare {{state}} among other
// such words, as in "{{city}}, {{state}}". To quote an expression, begin it with {{ "{{" }}.
//
// The default agent's prompt tells it to look before it changes anything, to take a denial as final, and to
// say what it did not check.
//
// # Workspaces
//
// A workspace is created when it is first used. Each {{ … }} in it becomes one folder name, escaped as in a
// subject. With no config, the runtime uses the current folder, and a Go program's agents have none unless it
// gives one. A call fails if no process has the agent's Host for a minute. A sub-agent has its own agent's
// workspace, in which session is the sub-agent's session.
//
// # What a model is sent
//
// Between compactions a request grows only at its end, so that prompt caches hit. Its parts are:
//
//  1. System, and then Persona.
//  2. The session's sections, by name. No compaction touches them.
//  3. The first 32 KiB of the workspace's AGENTS.md, which is read on the agent's host before a run's first
//     step. It may be a link only to another Markdown file in the workspace.
//  4. The skills' descriptions, the text of the leading skill, and the output schema.
//  5. The summary of what compaction has hidden.
//  6. The plan, the latest 50 files that built-in tools have read or written, and the ids of the loaded
//     skills whose text is hidden, all as of the last compaction.
//  7. The history, and then the prompt.
//
// Keel's own messages, such as a request to correct an answer, stay out of the visible history.
//
// # Compaction
//
// A compaction comes before the threshold if max_output_tokens needs the room. It comes later if the system
// prompt, tools and task take most of the window: at 1.5 times their size, or halfway from that to a full
// window. It leaves a quarter of the conversation's room free, never separates a call from its result, and
// keeps the run's prompt. The turn's latest five steering prompts also stay, if they fit in about 2,000
// tokens. Fewer than keep_messages are kept if they do not fit, or are over half of max_messages.
//
// A summary is a model call like any other. It passes through middleware with Request.Compaction set, and
// through retries, fallbacks and rate limits. It may take a quarter of the conversation's room, up to a sixth
// of the window and 4,000 tokens. If the model writes none, an excerpt is used. If the call fails, so does
// the run, and the next run tries again. Memory.Model has its own window, price, settings and rate limit. If
// it fails, the agent's own model writes the summary.
//
// A request that would fill more than 1.5 windows, with nothing left to compact, is not sent. Unless a
// fallback has the room, the run ends with an error, and the session goes on with its next prompt.
//
// # Repairs
//
// A request that may have been refused for its history is repaired before any fallback is tried. Each try is
// an llm.retry whose failure.repair.action is an [events.RepairAction]. A refusal for another cause, such as
// a bad tool schema, costs at most two requests. A probe's answer is discarded, but counts in usage. To
// shrink is to compact to 80% of the limit that the server names, or else by a quarter of what can be
// removed, and by half after 10 repairs.
//
// A plain 500 or 502 may be an outage, or a chat template that fails on the history. So from the fifth
// failure, or when retry_for is over, the retry is a probe. A retry_for of 0s sends none.
//
// The session remembers what helped for one model and one context_window. A size that was found by trial may
// be a quarter below the server's limit, or half for a history that was many times too large.
//
// # Approvals
//
// A correction passes through middleware, the tool's schema, bind and the permissions, and is refused if it
// would bring a new warning. A user can correct a call only to one that it could approve. The log has the
// original in approval.requested, and the correction in approval.resolved.
//
// A void_on reads events from a stream, and reads again just before the tool starts, so events that were
// stored while Keel was down count. Without a stream of the user's, a process with the triggers role must
// have the config. kctl triggers lists the subject as wait_on:SUBJECT. A corrected call is withdrawn by an
// event that matches either its original or its corrected arguments. A user is not shown the event. Waiting
// calls are indexed by the filter's first == between the event and the call, so with one, an event costs the
// same however many calls wait.
//
// A call that has both a warning and a rule is asked about once, and the rule's timeout applies. The tool's
// host gives the warning, and is asked again as the call begins. If it then has a warning that nobody
// approved, the call fails without running, and the model is told to make it again.
//
// # Calls that wait for an answer
//
// A question never times out. A client tool or a long job ends as unknown when it times out or its run is
// cancelled. To answer a sub-agent's call, name the sub-agent's run.
//
// A client tool's arguments are validated, and approved if a rule says so, before answer.requested is logged.
// It cannot have bind, since its caller sees every argument. Sub-agents do not get a prompt's client tools.
// In a fork, a call that is not idempotent waits for approval first.
//
// Keel keeps only the hash of a job's token, and shows it nowhere. A result that comes before the
// acknowledgement counts, and an acknowledgement that is an error ends the call. An idempotent job that is
// started again gets the same Idempotency-Key and a new token, and its earlier tokens stay valid. An async
// HTTP tool fails if the runtime has neither --public-url nor --http.
//
// # The explore preset
//
// It has cwd, ls, exists, glob, find_text and read_file, for at most 30 steps, and no setting adds to them. A
// user's tool with one of those names is denied to it. It takes its caller's models, folder and approve
// rules. A prompt that is sent to it directly takes those of the agent default, or else of the first agent
// that opts in. An agent named explore in the config replaces it.
//
// # Budgets and backlogs
//
// A budget is counted from the log, so a crash does not reset it. Parallel calls count once toward its time.
// The sub-agents of one step share equally the tokens and dollars that are left.
//
// A token count that is missing or 0 is estimated, at 3.5 bytes a token and 1,000 tokens an image. An attempt
// that fails after its answer has begun counts, and a cancelled one is estimated from the text that it had
// published. An attempt that a stop or a crash interrupts counts as nothing, as does reasoning that a
// provider neither shows nor counts.
//
// If processes disagree about MaxRunning, the lowest holds. A prompt past MaxBacklog ends at once with an
// error, and can be retried. Repeats, retries, forks and triggers' prompts neither count toward it nor are
// refused. Repeats and retries queue whatever WhenBusy says.
//
// # Steering
//
// A prompt that comes during the final answer makes the run take one more step. While the run waits for a
// tool or an approval, the prompt is queued. It passes through the Before hooks and counts against quotas as
// usual. It waits for a run of its own, as do those behind it, if its settings or its caller's role differ,
// if its state or sections would change something, or if an Answer hook would answer it.
//
// The run of a prompt that joined takes no step. It names the other run in joined, and ends with that run's
// status and answer. Following it gives the other run's events from its run.steered on. The other run has the
// usage, and is the one to retry or fork.
//
// # Histories and cut answers
//
// A prompt's history is compared by the text of the user's messages, with the session's current branch and up
// to 50 that it has left. The answers only choose between equal matches. So the session's own answers and calls
// are kept, and the oldest messages may be left out. With follows, all of the history is added after that run,
// which may be on any branch. A prompt whose history lacks the prompt of the run under way does not steer it.
//
// An answer that is cut off is partial in step.end, and output in run.ended. Its text is read from the
// attempt's chunks, which are stored for an hour. Reasoning and unfinished tool calls are not kept, nor is
// anything if Stream is false. A retry asks for the answer anew.
package agents
