package responses

import (
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/openai"
)

// A client resumes a stream by the number of the last event that it has, so every replay must number
// alike, even once the chunks have expired. So a number is a position, with gaps: the logged event
// that it comes from, and then a slot within that. A delta's slot is where it ends in its text.
const (
	// Each of these three ranges of slots has room for [events.MaxContent] bytes and more.
	slotRange      = 1 << 26
	reasoningSlots = 0
	textSlots      = slotRange
	callSlots      = 2 * slotRange
	slotsPerEvent  = 4 * slotRange
)

func number(at, slot int) int64 { return int64(at)*slotsPerEvent + int64(slot) }

// output makes a response from a run's updates, and sends its events if it is streamed.
type output struct {
	run      string
	response *response
	// over says that the response has ended.
	over bool

	// send is nil unless it is streamed. after is the number of the last event that the client has.
	send  func(event)
	after int64
	// splitLogged sends text from the log a character at a time. The npm SDK resumes by reading from the start and
	// dropping events by their numbers, so a longer delta could repeat the end of what its chunks gave that client.
	splitLogged bool

	// open is the message or reasoning that is being written, which is the last item, and written its text.
	open    *item
	written strings.Builder
	// lastCall is the number of the latest event about a call.
	lastCall int64
}

func newOutput(run string, r *response) *output { return &output{run: run, response: r} }

// gather adds updates until the response has ended, or they have.
func (o *output) gather(updates iter.Seq2[doors.Update, error]) error {
	for u, err := range updates {
		if err != nil {
			return err
		}
		o.response.Status = inProgress
		o.add(u)
		if o.over {
			return nil
		}
	}
	o.closeText(inProgress)
	return nil
}

func (o *output) emit(n int64, e event) {
	if o.send != nil && n > o.after {
		e.Sequence, o.after = n, n
		o.send(e)
	}
}

func (o *output) begin() {
	o.emit(0, event{Type: "response.created", Response: o.response})
	o.emit(1, event{Type: "response.in_progress", Response: o.response})
}

// breakOff ends a stream with an error. That has the last event's number, so a client that resumes from it misses nothing.
func (o *output) breakOff(e openai.Error) {
	o.send(event{Type: "error", Sequence: o.after, Code: e.Code, Message: e.Message, Error: &e})
}

// clientHas reports whether the client has any of what an update makes void, from this stream or the one that it resumes.
func (o *output) clientHas(void doors.Update) bool {
	return void.Of > 0 && o.after/slotsPerEvent == int64(void.Of)
}

func (o *output) add(u doors.Update) {
	switch u.Kind {
	case doors.Text:
		o.addText(u)
	case doors.Reasoning:
		// Items follow one another, so there is no place for reasoning once the attempt's text has begun.
		if o.open == nil || o.open.attempt != u.At || o.open.Type == "reasoning" {
			o.addText(u)
		}
	case doors.Void:
		if o.open != nil && o.open.attempt == u.Of {
			o.open = nil
		}
		o.response.Output = slices.DeleteFunc(o.response.Output, func(it *item) bool { return it.attempt != 0 && it.attempt == u.Of })
	case doors.Called:
		o.closeText(completed)
	case doors.Returned:
		o.addReturned(u)
	case doors.Paused:
		o.closeText(completed)
		for _, wait := range u.Waits {
			o.addWait(u.At, wait)
		}
		o.end(u, completed)
	case doors.Ended:
		o.endRun(u)
	}
}

// textKind is how a message or reasoning is streamed.
type textKind struct {
	firstSlot int
	// partEvent and textEvent begin the types of the events about its one part, and that part's text.
	partEvent, textEvent string
	part                 part
}

var textKinds = map[string]textKind{
	"message":   {textSlots, "response.content_part", "response.output_text", part{Type: "output_text", Annotations: []struct{}{}, Logprobs: []struct{}{}}},
	"reasoning": {reasoningSlots, "response.reasoning_summary_part", "response.reasoning_summary_text", part{Type: "summary_text"}},
}

func (o *output) addText(u doors.Update) {
	it := &item{Type: "message", ID: "msg_", Status: inProgress, Role: "assistant", Content: []part{}, attempt: u.At}
	if u.Kind == doors.Reasoning {
		it = &item{Type: "reasoning", ID: "rs_", Summary: []part{}, attempt: u.At}
	}
	kind := textKinds[it.Type]
	if o.open == nil || o.open.attempt != u.At || o.open.Type != it.Type {
		o.closeText(completed)
		it.ID += fmt.Sprint(o.run, "_", u.At)
		o.open, o.response.Output = it, append(o.response.Output, it)
		o.written.Reset()
		o.emit(number(u.At, kind.firstSlot), o.itemEvent("added"))
		o.emit(number(u.At, kind.firstSlot+1), o.partEvent(event{Type: kind.partEvent + ".added", Part: &kind.part}))
	}
	o.written.WriteString(u.Text)
	start, rest := number(u.At, kind.firstSlot+1+u.Offset), u.Text
	if had := o.after - start; had > 0 { // The client resumes from within this piece, or after it.
		had = min(had, int64(len(rest)))
		start, rest = start+had, rest[had:]
	}
	for rest != "" && o.send != nil {
		size := len(rest)
		if u.Logged && o.splitLogged {
			_, size = utf8.DecodeRuneInString(rest)
		}
		start += int64(size)
		o.emit(start, o.partEvent(event{Type: kind.textEvent + ".delta", Delta: rest[:size]}))
		rest = rest[size:]
	}
}

// closeText finishes the open message or reasoning, if there is one.
func (o *output) closeText(status string) {
	if o.open == nil {
		return
	}
	kind := textKinds[o.open.Type]
	kind.part.Text = o.written.String()
	if o.open.Type == "message" {
		o.open.Content, o.open.Status = []part{kind.part}, status
	} else {
		o.open.Summary = []part{kind.part}
	}
	end := number(o.open.attempt, kind.firstSlot+slotRange)
	o.emit(end-3, o.partEvent(event{Type: kind.textEvent + ".done", Text: kind.part.Text}))
	o.emit(end-2, o.partEvent(event{Type: kind.partEvent + ".done", Part: &kind.part}))
	o.emit(end-1, o.itemEvent("done"))
	o.open = nil
}

// itemEvent says that the last item is "added" or "done".
func (o *output) itemEvent(what string) event {
	last := len(o.response.Output) - 1
	return event{Type: "response.output_item." + what, OutputIndex: &last, Item: o.response.Output[last]}
}

// partEvent completes an event about the open item's one part.
func (o *output) partEvent(e event) event {
	e.OutputIndex, e.ItemID = new(len(o.response.Output)-1), o.open.ID
	if o.open.Type == "reasoning" {
		e.SummaryIndex = new(0)
		return e
	}
	e.ContentIndex = new(0)
	if e.Part == nil {
		e.Logprobs = []struct{}{}
	}
	return e
}

// serverLabel names the server of the agent's own calls, which the API only knows as MCP's.
const serverLabel = "keel"

// addReturned shows one of the agent's own calls. That is only once it has returned, since a pause may
// come before that, and a response must finish each of its items.
func (o *output) addReturned(u doors.Update) {
	call := u.Call
	if call.ByCaller() {
		return
	}
	it := &item{Type: "mcp_call", ID: "mcp_" + call.ID, Status: completed, Name: call.Name, Arguments: new(string(call.Arguments)), ServerLabel: serverLabel, Output: call.Output}
	if call.Status != events.ToolOK {
		it.Status, it.Output, it.Error = "failed", "", strings.TrimSuffix(string(call.Status)+": "+call.Output, ": ")
	}
	o.addCall(u.At, it)
}

func (o *output) addWait(at int, w doors.Wait) {
	if w.Kind == doors.Approval {
		o.addCall(at, &item{Type: "mcp_approval_request", ID: approvalPrefix + w.ID, Name: w.Name, Arguments: new(string(w.Arguments)), ServerLabel: serverLabel})
		return
	}
	name, input := w.AsCall()
	arguments := string(input)
	it := &item{Type: "function_call", ID: "fc_" + w.ID, Status: inProgress, CallID: w.ID, Name: name, Arguments: new("")}
	index := len(o.response.Output)
	o.response.Output = append(o.response.Output, it)
	o.emitCall(at, o.itemEvent("added"))
	o.emitCall(at, event{Type: "response.function_call_arguments.delta", OutputIndex: &index, ItemID: it.ID, Delta: arguments})
	o.emitCall(at, event{Type: "response.function_call_arguments.done", OutputIndex: &index, ItemID: it.ID, Name: name, Arguments: arguments})
	it.Status, it.Arguments = completed, &arguments
	o.emitCall(at, o.itemEvent("done"))
}

func (o *output) addCall(at int, it *item) {
	o.response.Output = append(o.response.Output, it)
	o.emitCall(at, o.itemEvent("added"))
	o.emitCall(at, o.itemEvent("done"))
}

func (o *output) emitCall(at int, e event) {
	o.lastCall = max(o.lastCall+1, number(at, callSlots))
	o.emit(o.lastCall, e)
}

func (o *output) endRun(u doors.Update) {
	if u.End.Status == events.StatusCompleted {
		if u.End.Result != nil && o.open != nil && o.open.Type == "message" {
			o.written.Reset() // The model may have put its JSON in a code fence.
			o.written.Write(u.End.Result)
		}
		o.closeText(completed)
		o.end(u, completed)
		return
	}
	o.closeText("incomplete")
	switch {
	case u.End.Status == events.StatusCancelled:
		o.end(u, "cancelled")
	case u.Cut() == events.FinishLength:
		o.response.IncompleteDetails = &incomplete{"max_output_tokens"}
		o.end(u, "incomplete")
	case u.Cut() == events.FinishFiltered:
		o.response.IncompleteDetails = &incomplete{"content_filter"}
		o.end(u, "incomplete")
	default:
		o.response.Error = new(openai.Failure(u.End))
		o.end(u, "failed")
	}
}

func (o *output) end(u doors.Update, status string) {
	o.over, o.response.Status, o.response.Usage = true, status, usageOf(u.Usage)
	switch status {
	case completed:
		o.response.CompletedAt = new(u.Time.Unix())
	case "cancelled":
		status = "incomplete" // The API has no event for it.
	}
	o.emit(number(u.At, slotsPerEvent-1), event{Type: "response." + status, Response: o.response})
}
