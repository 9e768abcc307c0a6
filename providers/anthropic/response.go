package anthropic

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// state is what goes back to the service with an assistant message.
type state struct {
	// Prefix is the digest of the request that the blocks answer. Newer models
	// refuse their own thinking after any other.
	Prefix string       `json:"prefix"`
	Blocks []llm.Object `json:"blocks"`
}

func isThinking(block llm.Object) bool {
	kind := block.String("type")
	return kind == "thinking" || kind == "redacted_thinking"
}

// event is an event of a stream, or a whole message.
type event struct {
	Type  string
	Index int
	Block llm.Object `json:"content_block"`
	Delta struct {
		Text, Thinking, Signature string
		PartialJSON               string `json:"partial_json"`
		Citation                  json.RawMessage
		StopReason                string     `json:"stop_reason"`
		StopDetails               llm.Object `json:"stop_details"`
	}
	Message     *event
	Content     []llm.Object
	StopReason  string     `json:"stop_reason"`
	StopDetails llm.Object `json:"stop_details"`
	Usage       usage
}

type usage struct {
	Input      int `json:"input_tokens"`
	Output     int `json:"output_tokens"`
	CacheRead  int `json:"cache_read_input_tokens"`
	CacheWrite int `json:"cache_creation_input_tokens"`
}

// block is a block of content, and the deltas to it.
type block struct {
	index                            int
	start                            llm.Object
	text, thinking, signature, input []byte
	citations                        []json.RawMessage
	progress                         llm.CallProgress
}

func (b *block) is(kind string) bool { return b.start.String("type") == kind }

func (b *block) call() events.ToolCall {
	return events.NewToolCall(b.start.String("id"), b.start.String("name"), cmp.Or(string(b.input), string(b.start["input"])))
}

// whole returns the block as it would be in an answer that was not streamed.
func (b *block) whole() llm.Object {
	whole := maps.Clone(b.start)
	for field, deltas := range map[string][]byte{"text": b.text, "thinking": b.thinking, "signature": b.signature} {
		if len(deltas) > 0 {
			whole.Append(field, string(deltas))
		}
	}
	if len(b.input) > 0 {
		whole["input"] = b.call().Arguments
	}
	if len(b.citations) > 0 {
		whole["citations"] = llm.JSON(b.citations)
	}
	return whole
}

// decoder reads one turn, which takes several messages if the service pauses it.
type decoder struct {
	answer  llm.Answer
	blocks  []*block
	stop    string
	details *events.StopDetails
	usage   usage
	earlier events.Usage
	// hasNotes is set if the model introduces a call in a thinking block.
	hasNotes bool
}

func (d *decoder) Complete() bool { return d.stop != "" }

func (d *decoder) Decode(data []byte) error {
	if string(data) == llm.Done { // a proxy may add it
		return io.EOF
	}
	var e event
	if err := json.Unmarshal(data, &e); err != nil {
		return err
	}
	if e.Message != nil {
		e.Usage, e.Content = e.Message.Usage, e.Message.Content
	}
	d.count(e.Usage)
	for i, content := range e.Content {
		d.start(i, content)
	}
	d.stop = cmp.Or(e.Delta.StopReason, e.StopReason, d.stop)
	for _, details := range []llm.Object{e.StopDetails, e.Delta.StopDetails} {
		if details != nil {
			d.details = &events.StopDetails{Category: details.String("category"), Explanation: details.String("explanation")}
		}
	}
	switch e.Type {
	case "content_block_start":
		d.start(e.Index, e.Block)
	case "content_block_delta":
		return d.extend(e)
	case "message":
		d.stop = cmp.Or(d.stop, "end_turn")
		return io.EOF
	case "message_stop":
		return io.EOF
	}
	return nil
}

// count takes each figure's latest value: they are totals, and not all are repeated.
func (d *decoder) count(u usage) {
	d.usage.Input = cmp.Or(u.Input, d.usage.Input)
	d.usage.Output = cmp.Or(u.Output, d.usage.Output)
	d.usage.CacheRead = cmp.Or(u.CacheRead, d.usage.CacheRead)
	d.usage.CacheWrite = cmp.Or(u.CacheWrite, d.usage.CacheWrite)
	d.answer.Usage = d.earlier.Plus(events.Usage{
		Input:      d.usage.Input + d.usage.CacheRead + d.usage.CacheWrite,
		Output:     d.usage.Output,
		Cached:     d.usage.CacheRead,
		CacheWrite: d.usage.CacheWrite,
	})
}

func (d *decoder) start(index int, content llm.Object) {
	if content == nil {
		return
	}
	b := &block{index: index, start: content}
	if last := len(d.blocks) - 1; last >= 0 && b.is("thinking") && d.blocks[last].whole().String("thinking") != "" {
		d.answer.Add("", "\n\n") // or a note would run on from the reasoning before it
	}
	d.blocks = append(d.blocks, b)
	d.answer.Add(content.String("text"), content.String("thinking"))
	if input := content["input"]; string(input) == "{}" { // A stream begins each call so.
		d.streamCall(b, nil)
	} else {
		d.streamCall(b, input)
	}
}

func (d *decoder) streamCall(b *block, input []byte) {
	if b.is("tool_use") {
		d.answer.StreamCall(&b.progress, b.start.String("id"), b.start.String("name"), input)
	}
}

func (d *decoder) extend(e event) error {
	for _, b := range slices.Backward(d.blocks) {
		if b.index != e.Index {
			continue
		}
		b.text = append(b.text, e.Delta.Text...)
		b.thinking = append(b.thinking, e.Delta.Thinking...)
		b.signature = append(b.signature, e.Delta.Signature...)
		b.input = append(b.input, e.Delta.PartialJSON...)
		if e.Delta.Citation != nil {
			b.citations = append(b.citations, e.Delta.Citation)
		}
		d.answer.Add(e.Delta.Text, e.Delta.Thinking)
		if e.Delta.PartialJSON != "" {
			d.streamCall(b, b.input)
		}
		return nil
	}
	return errors.New("a delta is for a block that has not begun")
}

// resume resets the decoder for the turn's next message, and returns the turn so far.
func (d *decoder) resume() []llm.Object {
	d.stop, d.usage, d.earlier = "", usage{}, d.answer.Usage
	return d.content()
}

func (d *decoder) content() []llm.Object {
	content := make([]llm.Object, len(d.blocks))
	for i, b := range d.blocks {
		content[i] = b.whole()
	}
	return content
}

// notes returns the text of the thinking blocks that directly precede a call.
func (d *decoder) notes() string {
	var notes []string
	for i := 1; d.hasNotes && i < len(d.blocks); i++ {
		if !d.blocks[i].is("tool_use") && !d.blocks[i].is("server_tool_use") {
			continue
		}
		if note := d.blocks[i-1].whole().String("thinking"); !llm.Blank(note) {
			notes = append(notes, note)
		}
	}
	return strings.Join(notes, "\n\n")
}

func (d *decoder) response(origin llm.Origin, prefix string) (events.LLMResponse, error) {
	finish, err := llm.Finish(d.stop, slices.ContainsFunc(d.blocks, func(b *block) bool { return b.is("tool_use") }))
	switch {
	case err != nil:
		return d.answer.Partial(), err
	case finish == events.FinishFiltered:
		res := d.answer.Response(finish, nil)
		res.StopDetails = d.details
		return res, nil
	case finish == events.FinishLength:
		d.dropCutCall()
	}
	var calls []events.ToolCall
	for _, b := range d.blocks {
		if b.is("tool_use") {
			calls = append(calls, b.call())
		}
	}
	res := d.answer.Response(finish, calls)
	res.Notes = d.notes()

	content := d.content()
	for _, last := range slices.Backward(content) {
		signed := last.String("signature")+last.String("data") != ""
		if !isThinking(last) || signed && llm.Silent(res.Message()) {
			break
		}
		content = content[:len(content)-1] // it was cut short, or led to nothing
	}
	plain := true
	for _, block := range content {
		switch block.String("type") {
		case "text":
		case "tool_use":
			delete(block, "input") // the message holds it
		default:
			plain = false
		}
	}
	if !plain {
		res.Opaque = llm.SaveState(origin, res, state{Prefix: prefix, Blocks: content})
	}
	return res, nil
}

// dropCutCall drops a last block that is a call, unless its streamed input is
// seen to be whole. Without a stream, the service closes what it has cut.
func (d *decoder) dropCutCall() {
	if len(d.blocks) == 0 {
		return
	}
	last := d.blocks[len(d.blocks)-1]
	if last.is("server_tool_use") || last.is("tool_use") && (len(last.input) == 0 || llm.Unfinished(last.call())) {
		d.blocks = d.blocks[:len(d.blocks)-1]
	}
}
