// Package triggers turns events and the ticks of schedules into prompts, and ends the waits of
// wait_for_event.
//
// Each trigger has one record, which all processes share: its definition, its position in its
// stream, and its counts. The process that holds its lease reads on from that position, stores
// each prompt before it looks at the next event, and then moves the position. A prompt's id comes
// from its event, and a session runs each id once. So reading the same events again, after a crash
// or in two processes at once, changes neither the runs nor their order.
//
// Begin with [Runner.Set], which starts a job for each trigger. job.go reads a trigger's events,
// and sinks.go says what becomes of each. batches.go is for a trigger that gathers them first,
// and [Backtest] says what a trigger would have done with past events.
//
// # Events
//
// In an expression, data is a CloudEvent's data, or else the message's body. JSON is a value, other text is a
// string, other bytes are a string of base64, and nothing is null. A whole number that is too large for 64
// bits is a string. headers has each header's first value, under its name as sent and in lower case. A string
// of state that is a single {{ … }} keeps its JSON type. An event for which a template of caller gives
// nothing starts no run.
//
// A message that is no CloudEvent is identified as STREAM:sequence. A reply has its event's id as
// causationid. An event runs once for each skill, for as long as its run is kept, provided that its repeats
// give the same session and caller. The count fired includes repeats.
//
// Processes with the triggers role run the triggers. One reads each trigger, and another takes over within 4
// s of a crash. If they have different versions of it, all run the one that was loaded last.
//
// # Edits
//
// A new subject that does not overlap the old one begins at the edit. Changing it back within 5 minutes
// brings back the old backlog. A trigger's consumer is deleted 5 minutes after its skill is removed from a
// running process, or after 7 days in which no process has had the skill. Its waiting batches stay for a week.
// A run that finds its skill missing waits up to 5 minutes for it. A trigger whose record is damaged comes
// back paused, with its counts at 0.
//
// A trigger that is saved while the runtime is up gets every later event that a stream stores, or that is
// sent through Keel. Where no stream holds the subject, Keel's senders first make a request on
// keel.triggers.refresh. A plain NATS publish is lost until Keel has read the file. It watches the first 256
// of the skills' folders, and looks once a second at the rest and for a new wait_on.
//
// # Batches
//
// Each event that passes the filter is in exactly one run. The times are those at which the stream stored the
// events, so a backlog makes the batches that it would have made live. quiet and max_wait are at most 7 days.
// The run has the state of the batch's last event, and is in the chain of its deepest. per_minute and fired
// count runs. A repeat of a CloudEvent is left out if it is among the last 10,000 events of its key, for a
// day after that key's last run.
//
// Events that wait are copied to KEEL_BATCHES, so they outlast their own stream's retention. No batch starts
// while the trigger is paused. An edit applies its new bounds to the batches that wait, and removing batch
// runs them at once.
//
// # Streams
//
// In a stream with interest retention, a trigger's consumer keeps messages until it has read them. A wait_on
// pattern has a second one, which keeps them for up to a week while a run may yet wait for them. A stream
// that is refused is tried again every second. If a stream is deleted, Keel waits a minute for it to return,
// and then stores the subject itself. A stream that only sources or mirrors a subject is not found as its
// holder.
//
// KEEL_EVENTS stores the subjects that no other stream holds:
//
//   - It acknowledges nothing, so a request/reply service on the subject keeps its replies. A request that
//     nobody serves times out instead of getting "no responders", so a service tool's call is then not
//     retried.
//   - Like any stream it obeys Nats-Expected headers, and drops such a message silently. A stream's
//     republished copies keep those headers.
//   - On a cluster, a new subject takes a moment to reach every server, and earlier messages are not stored.
//   - Patterns that overlap are stored as a wider one, such as a.*.> for a.*.new and a.eu.>.
//   - On a wait_on pattern, it keeps an event for up to a week while an earlier prompt or event is
//     unfinished.
//
// To move a subject to a stream of your own, stop the runtime once the lag is 0, delete KEEL_EVENTS, create
// the stream, and start again.
//
// A trigger on keel.run reads the log and the archive, so it misses nothing, but it never gets llm.chunk. No
// other subject under keel can be watched, nor can a pattern such as > that includes Keel's or NATS's own
// traffic.
//
// # Schedules
//
// A field of cron takes *, 5, 1-5, 1,15, */10 and 9-17/2 as a crontab does, and names of three or more
// letters. 5/10 runs from 5 to the field's end, ? is *, and Sunday is 0 or 7. A range may wrap, as in
// FRI-SUN. 0~30 is one value in the range, picked by the line's text so that every process agrees. @reboot,
// seconds, L, W and # are errors.
//
// The day and the weekday combine as in Vixie cron. If either begins with *, a day must match both, and
// otherwise one is enough. A time of day fires once on the days that clocks change.
//
// # Chains and rates
//
// A cause is an outside event, a tick or a prompt, and its chain is all the runs that follow from it. The
// ninth run in depth ends with an error, and its events start nothing. Past per_cause, which is at most
// 10,000, an event counts as its trigger's error, and a prompt is refused. The highest per_cause of a chain's
// triggers applies, and the count is kept for a day after the chain last grew. Sub-agents are in their
// parent's chain, and are not counted. To start a new cause on purpose, leave out the attributes and the
// header, or use another context.
//
// With per_minute, runs are spaced evenly across all processes, with at most a second's worth at once.
//
// # Waits
//
// An event must pass the filter of every wait_on entry whose subject it is on, and then the model's. A
// triggered run's wait looks back to its event. A wait takes no event up to the one that ended an earlier
// wait of the run on an overlapping subject, or any wait of an earlier sub-agent. A timeout is a result with
// the status error. Each event is tested against all the waits on its pattern, which kctl triggers lists as
// wait_on:PATTERN.
package triggers
