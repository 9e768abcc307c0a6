package openai

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/openai/openai-go/v3/responses"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// event is an event of a stream. A whole response reads as one without a type.
type event = responses.ResponseStreamEventUnion

// response is decoded from the raw JSON, because its items must go back to the
// service exactly as they came.
type response struct {
	Status     string
	Output     []llm.Object
	Incomplete struct{ Reason string } `json:"incomplete_details"`
	Usage      struct {
		Input   int `json:"input_tokens"`
		Output  int `json:"output_tokens"`
		Details struct {
			Cached     int `json:"cached_tokens"`
			CacheWrite int `json:"cache_write_tokens"`
		} `json:"input_tokens_details"`
	}
}

// item is one item of output, which may still be arriving.
type item struct {
	fields llm.Object
	// index is -1 if the server gave none.
	index     int64
	arguments []byte
	done      bool
	progress  llm.CallProgress
}

func (i *item) is(kind string) bool { return i.fields.String("type") == kind }

func (i *item) text(field string) string { return textOf(string(i.fields[field])) }

// textOf reads a string that a compatible server may send in another form.
func textOf(value string) string {
	var text llm.Text
	_ = json.Unmarshal([]byte(value), &text)
	return string(text)
}

func outputIndex(e *event) int64 {
	if !e.JSON.OutputIndex.Valid() {
		return -1
	}
	return e.OutputIndex
}

// decoder assembles an answer from its events.
type decoder struct {
	answer llm.Answer
	items  []*item
	// finish is empty until the answer is complete.
	finish events.Finish
}

// read decodes a stream, and returns the error that ended it.
func (d *decoder) read(stream *eventStream) error {
	stream = stream.WithEventsMode() // or "error": null would end it
	for stream.Next() {
		e := stream.Current()
		if err := d.answer.Receive(func() error { return d.decode(&e) }); err != nil {
			return cmp.Or(llm.ReportedError([]byte(e.RawJSON())), err)
		}
	}
	if errors.Is(stream.Err(), bufio.ErrTooLong) {
		return llm.Rejected("an event of the answer is too large to read; set max_output_tokens")
	}
	return stream.Err()
}

// decode returns io.EOF after the last event.
func (d *decoder) decode(e *event) error {
	switch e.Type {
	case "response.output_text.delta", "response.refusal.delta":
		d.answer.Add(textOf(e.JSON.Delta.Raw()), "")
	case "response.reasoning_summary_text.delta", "response.reasoning_text.delta":
		d.answer.Add("", textOf(e.JSON.Delta.Raw()))
	case "response.output_item.added":
		fields, _ := llm.AsObject([]byte(e.JSON.Item.Raw()))
		added := &item{fields: fields, index: outputIndex(e)}
		d.items = append(d.items, added)
		d.streamCall(added, nil)
	case "response.function_call_arguments.delta":
		if call := d.open("function_call", e); call != nil {
			call.arguments = append(call.arguments, textOf(e.JSON.Delta.Raw())...)
			d.streamCall(call, call.arguments)
		}
	case "response.function_call_arguments.done":
		if call := d.open("function_call", e); call != nil {
			call.arguments = []byte(textOf(e.JSON.Arguments.Raw()))
			d.streamCall(call, call.arguments)
		}
	case "response.output_item.done":
		done := d.open(e.Item.Type, e)
		if done == nil {
			done = &item{}
			d.items = append(d.items, done)
		}
		done.fields, _ = llm.AsObject([]byte(e.JSON.Item.Raw()))
		done.done = true
		d.streamCall(done, []byte(done.text("arguments")))
	case "response.completed", "response.incomplete", "response.failed":
		return d.end([]byte(e.JSON.Response.Raw()), strings.TrimPrefix(e.Type, "response."))
	case "":
		if strings.Contains(e.RawJSON(), `"output"`) {
			return d.end([]byte(e.RawJSON()), "completed")
		}
	}
	return nil
}

// streamCall streams what is new in an item's arguments, if it is a call.
func (d *decoder) streamCall(i *item, arguments []byte) {
	if i.is("function_call") {
		d.answer.StreamCall(&i.progress, i.fields.String("call_id"), i.fields.String("name"), arguments)
	}
}

// open returns the unfinished item that an event most likely is about, or nil.
// Servers omit and repeat both ids and indexes.
func (d *decoder) open(kind string, e *event) *item {
	var best *item
	most := -1
	for _, candidate := range d.items {
		if candidate.done || !candidate.is(kind) {
			continue
		}
		id, callID := candidate.fields.String("id"), candidate.fields.String("call_id")
		agreements := 0
		for _, agrees := range []bool{
			candidate.index >= 0 && candidate.index == outputIndex(e),
			id != "" && id == cmp.Or(e.ItemID, e.Item.ID),
			callID != "" && callID == cmp.Or(e.ItemID, e.Item.CallID),
		} {
			if agrees {
				agreements++
			}
		}
		// Among equals, items finish in order, and a delta is for the newest.
		if agreements > most || agreements == most && !e.JSON.Item.Valid() {
			best, most = candidate, agreements
		}
	}
	return best
}

func (d *decoder) end(body []byte, impliedStatus string) error {
	var r response
	if err := json.Unmarshal(body, &r); err != nil {
		return err
	}
	u := r.Usage
	d.answer.Usage = events.Usage{Input: u.Input, Output: u.Output, Cached: u.Details.Cached, CacheWrite: u.Details.CacheWrite}
	d.completeItems(r.Output)
	if err := llm.ReportedError(body); err != nil {
		return err
	}
	status := cmp.Or(r.Status, impliedStatus)
	switch {
	case status == "completed":
		d.finish = events.FinishStop
	case status != "incomplete":
		return llm.Unavailable("the service left the response %s", status)
	case r.Incomplete.Reason == "content_filter":
		d.finish = events.FinishFiltered
	case r.Incomplete.Reason == "" || strings.HasPrefix(r.Incomplete.Reason, "max_") && strings.HasSuffix(r.Incomplete.Reason, "tokens"):
		d.finish = events.FinishLength
	default:
		return llm.Incomplete("the service left the response incomplete: %s", r.Incomplete.Reason)
	}
	return io.EOF
}

// completeItems takes from the final output only what the stream left out: the
// encrypted reasoning that can go back is the copy in output_item.done.
func (d *decoder) completeItems(output []llm.Object) {
	seen := 0
	for _, fields := range output {
		at := slices.IndexFunc(d.items[seen:], func(i *item) bool { return i.is(fields.String("type")) })
		if at < 0 {
			d.items = slices.Insert(d.items, seen, &item{fields: fields})
			seen++
			continue
		}
		if streamed := d.items[seen+at]; !streamed.done {
			streamed.fields = fields
		}
		seen += at + 1
	}
	d.items = slices.DeleteFunc(d.items, func(i *item) bool { return i.fields == nil })
	var text, reasoning strings.Builder
	for _, i := range d.items {
		switch {
		case i.is("message"):
			text.WriteString(i.text("content"))
		case i.is("reasoning"):
			reasoning.WriteString(cmp.Or(i.text("summary"), i.text("content")))
		default:
			d.streamCall(i, []byte(i.text("arguments")))
		}
	}
	d.answer.CatchUp(text.String(), reasoning.String())
}

func (d *decoder) response(origin llm.Origin) events.LLMResponse {
	var calls []events.ToolCall
	var kept []*item
	var text strings.Builder
	for n, i := range d.items {
		switch {
		case i.is("function_call"):
			call := events.NewToolCall(i.fields.String("call_id"), i.fields.String("name"), cmp.Or(i.text("arguments"), string(i.arguments)))
			cut := i.fields.String("status") == "incomplete" || call.RawArguments != "" || llm.Unfinished(call) && n == len(d.items)-1
			if cut && d.finish == events.FinishLength {
				continue
			}
			calls = append(calls, call)
			delete(i.fields, "arguments") // the message holds them
		case i.is("message"):
			text.WriteString(i.text("content"))
			var parts []struct{ Type string }
			_ = json.Unmarshal(i.fields["content"], &parts)
			if slices.Contains(parts, struct{ Type string }{"refusal"}) {
				d.finish = events.FinishFiltered
			}
		}
		kept = append(kept, i)
	}
	res := d.answer.Response(d.finish, calls)
	for !llm.Silent(res.Message()) && len(kept) > 0 && kept[len(kept)-1].is("reasoning") {
		kept = kept[:len(kept)-1] // it led to nothing
	}
	replay := replayable(kept)
	if len(replay) > 0 && len(res.ToolCalls) == len(calls) && res.Text == text.String() {
		res.Opaque = llm.SaveState(origin, res, replay)
	}
	return res
}

// replayable returns the items that a service which stored nothing takes back.
func replayable(items []*item) []llm.Object {
	isBare := func(i *item) bool {
		return i.is("reasoning") && i.fields.String("encrypted_content") == "" && i.text("content") == ""
	}
	// An id would make the service look for the reasoning that went with it.
	anonymous := slices.ContainsFunc(items, isBare)
	var replay []llm.Object
	for _, i := range items {
		switch {
		case !i.is("message") && !i.is("function_call") && anonymous:
			continue
		case anonymous || i.fields.String("id") == "":
			delete(i.fields, "id")
		}
		if i.is("reasoning") {
			delete(i.fields, "status")
		}
		replay = append(replay, i.fields)
	}
	return replay
}
