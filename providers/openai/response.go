package openai

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/wire"
)

// event is an event of a stream. A whole response reads as one without a type.
type event struct {
	Type        string
	Delta       wire.Text
	Arguments   wire.Text
	ItemID      string `json:"item_id"`
	OutputIndex *int   `json:"output_index"`
	Item        wire.Object
	Response    json.RawMessage
}

type response struct {
	Status     string
	Output     []wire.Object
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
	fields    wire.Object
	index     *int
	arguments []byte
	done      bool
}

func (i *item) is(kind string) bool { return i.fields.String("type") == kind }

func (i *item) text(field string) string {
	var text wire.Text
	_ = json.Unmarshal(i.fields[field], &text)
	return string(text)
}

type decoder struct {
	answer wire.Answer
	items  []*item
	finish events.Finish
}

func (d *decoder) Complete() bool { return d.finish != "" }

func (d *decoder) Decode(frame []byte) error {
	var e event
	if err := json.Unmarshal(frame, &e); err != nil {
		return err
	}
	switch e.Type {
	case "response.output_text.delta", "response.refusal.delta":
		d.answer.Add(string(e.Delta), "")
	case "response.reasoning_summary_text.delta", "response.reasoning_text.delta":
		d.answer.Add("", string(e.Delta))
	case "response.output_item.added":
		d.items = append(d.items, &item{fields: e.Item, index: e.OutputIndex})
	case "response.function_call_arguments.delta":
		if call := d.open("function_call", e); call != nil {
			call.arguments = append(call.arguments, e.Delta...)
		}
	case "response.function_call_arguments.done":
		if call := d.open("function_call", e); call != nil {
			call.arguments = []byte(e.Arguments)
		}
	case "response.output_item.done":
		done := d.open(e.Item.String("type"), e)
		if done == nil {
			done = &item{}
			d.items = append(d.items, done)
		}
		done.fields, done.done = e.Item, true
	case "response.completed", "response.incomplete", "response.failed":
		return d.end(e.Response, strings.TrimPrefix(e.Type, "response."))
	case "":
		if bytes.Contains(frame, []byte(`"output"`)) {
			return d.end(frame, "completed")
		}
	}
	return nil
}

// open returns the unfinished item that an event most likely is about, or nil.
// Servers omit and repeat both ids and indexes.
func (d *decoder) open(kind string, e event) *item {
	var best *item
	most := -1
	for _, candidate := range d.items {
		if candidate.done || !candidate.is(kind) {
			continue
		}
		id, callID := candidate.fields.String("id"), candidate.fields.String("call_id")
		agreements := 0
		for _, agrees := range []bool{
			e.OutputIndex != nil && candidate.index != nil && *e.OutputIndex == *candidate.index,
			id != "" && id == cmp.Or(e.ItemID, e.Item.String("id")),
			callID != "" && callID == cmp.Or(e.ItemID, e.Item.String("call_id")),
		} {
			if agrees {
				agreements++
			}
		}
		// Among equals, items finish in order, and a delta is for the newest.
		if agreements > most || agreements == most && e.Item == nil {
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
	if failure := wire.Failure(body); failure != nil {
		return failure
	}
	switch status := cmp.Or(r.Status, impliedStatus); {
	case status == "completed":
		d.finish = events.FinishStop
	case status != "incomplete":
		return wire.Unavailable("the service left the response %s", status)
	case r.Incomplete.Reason == "content_filter":
		d.finish = events.FinishFiltered
	default:
		d.finish = events.FinishLength
	}
	return io.EOF
}

// completeItems takes from the final output only what the stream left out: the
// encrypted reasoning that can go back is the copy in output_item.done.
func (d *decoder) completeItems(output []wire.Object) {
	seen := 0
	for _, fields := range output {
		at := slices.IndexFunc(d.items[seen:], func(i *item) bool { return i.is(fields.String("type")) })
		if at < 0 {
			d.items = slices.Insert(d.items, seen, &item{fields: fields})
		} else if seen += at; !d.items[seen].done {
			d.items[seen].fields = fields
		}
		seen++
	}
	d.items = slices.DeleteFunc(d.items, func(i *item) bool { return i.fields == nil })
	var text, reasoning strings.Builder
	for _, i := range d.items {
		switch {
		case i.is("message"):
			text.WriteString(i.text("content"))
		case i.is("reasoning"):
			reasoning.WriteString(cmp.Or(i.text("summary"), i.text("content")))
		}
	}
	d.answer.CatchUp(text.String(), reasoning.String())
}

func (d *decoder) response(origin wire.Origin) events.LLMResponse {
	var calls []events.ToolCall
	var kept []*item
	var text strings.Builder
	for n, i := range d.items {
		switch {
		case i.is("function_call"):
			call := events.NewToolCall(i.fields.String("call_id"), i.fields.String("name"), cmp.Or(i.text("arguments"), string(i.arguments)))
			cut := i.fields.String("status") == "incomplete" || call.RawArguments != "" || wire.Unfinished(call) && n == len(d.items)-1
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
	for !wire.Silent(res.Message()) && len(kept) > 0 && kept[len(kept)-1].is("reasoning") {
		kept = kept[:len(kept)-1] // it led to nothing
	}
	if replay := replayable(kept); len(replay) > 0 && len(res.ToolCalls) == len(calls) && res.Text == text.String() {
		res.Opaque = wire.Seal(origin, res, replay)
	}
	return res
}

// replayable returns the items that a service which stored nothing takes back.
func replayable(items []*item) []wire.Object {
	isBare := func(i *item) bool {
		return i.is("reasoning") && i.fields.String("encrypted_content") == "" && i.text("content") == ""
	}
	// An id would make the service look for the reasoning that went with it.
	anonymous := slices.ContainsFunc(items, isBare)
	var replay []wire.Object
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
