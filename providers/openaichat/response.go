package openaichat

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers/internal/llm"
)

// state is what goes back to the service with an assistant message.
type state struct {
	// ReasoningField is the name under which this server sends reasoning.
	ReasoningField string `json:"reasoning_field,omitempty"`
	// Details is OpenRouter's signed or encrypted reasoning.
	Details []llm.Object `json:"details,omitempty"`
	// CallExtras holds Gemini's signatures, by the position of their call.
	CallExtras map[int]json.RawMessage `json:"call_extras,omitempty"`
}

// chunk is an event of a stream, or a whole completion.
type chunk struct {
	Choices []struct {
		Index          int
		Delta, Message *delta
		FinishReason   string `json:"finish_reason"`
		Error          json.RawMessage
	}
	Usage struct {
		Prompt     int `json:"prompt_tokens"`
		Completion int `json:"completion_tokens"`
		CacheHit   int `json:"prompt_cache_hit_tokens"`
		Details    struct {
			Cached        int `json:"cached_tokens"`
			CacheWrite    int `json:"cache_write_tokens"`
			CacheCreation int `json:"cache_creation_input_tokens"`
		} `json:"prompt_tokens_details"`
	}
}

// delta is a piece of the answer, or all of it.
type delta struct {
	Content, Refusal, Reasoning llm.Text
	ReasoningContent            llm.Text       `json:"reasoning_content"`
	ReasoningDetails            []llm.Object   `json:"reasoning_details"`
	ToolCalls                   []callFragment `json:"tool_calls"`
}

type decoder struct {
	answer llm.Answer
	calls  calls
	state  state
	// reason is the service's finish reason, and is empty until the answer is complete.
	reason  string
	refused bool
}

func (d *decoder) Complete() bool { return d.reason != "" }

func (d *decoder) Decode(event []byte) error {
	if string(event) == llm.Done {
		// Some servers give no finish reason; others end a broken stream like this too.
		if d.reason == "" && d.looksWhole() {
			d.reason = "stop"
		}
		return io.EOF
	}
	var c chunk
	if err := json.Unmarshal(event, &c); err != nil {
		return err
	}
	if u := c.Usage; u.Prompt+u.Completion > 0 {
		d.answer.Usage = events.Usage{
			Input:      u.Prompt,
			Output:     u.Completion,
			Cached:     max(u.Details.Cached, u.CacheHit),
			CacheWrite: max(u.Details.CacheWrite, u.Details.CacheCreation),
		}
	}
	for _, choice := range c.Choices {
		if choice.Index != 0 {
			continue
		}
		switch {
		case choice.Delta != nil:
			d.add(choice.Delta, d.calls.add)
		case choice.Message != nil:
			d.add(choice.Message, d.calls.start)
			d.reason = cmp.Or(d.reason, "stop")
		}
		if choice.Error != nil {
			if err := llm.ReportedError(llm.JSON(llm.Object{"error": choice.Error})); err != nil {
				return err
			}
		}
		if err := d.stop(choice.FinishReason); err != nil {
			return err
		}
	}
	return nil
}

// stop takes a finish reason. A later plain stop does not undo one that cut the answer short.
func (d *decoder) stop(reason string) error {
	if reason == "" || reason == "null" {
		return nil
	}
	finish, err := llm.Finish(reason, true) // The calls may still come.
	if finish != events.FinishStop || d.reason == "" {
		d.reason = reason
	}
	return err
}

func (d *decoder) looksWhole() bool {
	if len(d.calls) == 0 {
		return d.answer.Partial().Text != ""
	}
	return !slices.ContainsFunc(d.calls, func(c *call) bool { return !c.closed() })
}

func (d *decoder) add(m *delta, addCall func(callFragment)) {
	switch {
	case m.ReasoningContent != "":
		d.state.ReasoningField = "reasoning_content"
	case m.Reasoning != "":
		d.state.ReasoningField = "reasoning"
	}
	d.answer.Add("", string(cmp.Or(m.ReasoningContent, m.Reasoning)))
	d.answer.Add(string(m.Content+m.Refusal), "")
	d.refused = d.refused || m.Refusal != ""
	for _, detail := range m.ReasoningDetails {
		d.addDetail(detail)
	}
	for _, fragment := range m.ToolCalls {
		addCall(fragment)
	}
	for _, c := range d.calls {
		arguments := c.arguments
		if string(arguments) == "{}" { // It may be a placeholder for what follows.
			arguments = nil
		}
		d.answer.StreamCall(&c.progress, c.id, c.name, arguments)
	}
}

// addDetail joins the fragments of a block of reasoning, which its signature ends.
func (d *decoder) addDetail(detail llm.Object) {
	if detail == nil {
		return
	}
	var last llm.Object
	if n := len(d.state.Details); n > 0 {
		last = d.state.Details[n-1]
	}
	if last == nil || last.String("type") != detail.String("type") || !bytes.Equal(last["index"], detail["index"]) ||
		last["data"] != nil || last.String("signature") != "" && detail.String("text")+detail.String("signature") != "" {
		d.state.Details = append(d.state.Details, detail)
		return
	}
	for key, value := range detail {
		if key == "text" || key == "summary" {
			last.Append(key, detail.String(key))
		} else if string(value) != "null" && string(value) != `""` {
			last[key] = value
		}
	}
}

func (d *decoder) response(origin llm.Origin) (events.LLMResponse, error) {
	finish, err := llm.Finish(d.reason, len(d.calls) > 0)
	if err != nil {
		return d.answer.Partial(), err
	}
	if d.refused {
		finish = events.FinishFiltered
	}
	var calls []events.ToolCall
	d.state.CallExtras = map[int]json.RawMessage{}
	for i, c := range d.calls {
		call := events.NewToolCall(c.id, c.name, string(c.arguments))
		cut := llm.Unfinished(call) && i == len(d.calls)-1 || call.RawArguments != ""
		if cut && finish == events.FinishLength {
			continue
		}
		if c.extra != nil {
			d.state.CallExtras[len(calls)] = c.extra
		}
		calls = append(calls, call)
	}
	res := d.answer.Response(finish, calls)
	if d.state.ReasoningField != "" && !llm.Silent(res.Message()) || len(d.state.Details)+len(d.state.CallExtras) > 0 {
		res.Opaque = llm.SaveState(origin, res, d.state)
	}
	return res, nil
}

// callFragment is a piece of a tool call. Servers omit, empty and repeat its
// index, id and name, so no one of them says which call it belongs to.
type callFragment struct {
	Index    *int
	ID       llm.Text
	Function struct {
		Name      string
		Arguments llm.Text
	}
	Extra llm.Object `json:"extra_content"`
}

type call struct {
	index     *int
	id, name  string
	arguments []byte
	extra     json.RawMessage
	progress  llm.CallProgress
}

// closed reports whether the arguments are a whole object.
func (c *call) closed() bool {
	return bytes.HasSuffix(bytes.TrimSpace(c.arguments), []byte("}")) && json.Valid(c.arguments)
}

func (c *call) extend(f callFragment) {
	c.id = cmp.Or(c.id, string(f.ID))
	if f.Function.Name != c.name {
		c.name += f.Function.Name
	}
	c.arguments = append(c.arguments, f.Function.Arguments...)
	if len(f.Extra) > 0 {
		c.extra = llm.JSON(f.Extra)
	}
}

// calls assembles tool calls from their fragments.
type calls []*call

func (cs *calls) start(f callFragment) {
	c := &call{index: f.Index}
	c.extend(f)
	*cs = append(*cs, c)
}

func (cs *calls) add(f callFragment) {
	id, name := string(f.ID), f.Function.Name
	opens := strings.HasPrefix(strings.TrimSpace(string(f.Function.Arguments)), "{")
	c := cs.owner(f)
	switch {
	case c == nil && id == "" && name == "" && f.Function.Arguments == "":
	case c == nil:
		cs.start(f)
	case name != "" && c.name != "" && id != "" && c.id != "" && id != c.id:
		cs.start(f)
	case name != "" && c.name != "" && name != c.name && (id != "" || c.id == "" || len(c.arguments) > 0):
		cs.start(f)
	case opens && name == "" && string(c.arguments) == "{}":
		c.arguments = nil // that was a placeholder
		c.extend(f)
	case id != "" && id == c.id && c.closed() && string(f.Function.Arguments) == string(c.arguments):
		// Some servers end by repeating the whole call, which must not run twice.
	case opens && c.closed():
		f.Function.Name = cmp.Or(name, c.name)
		cs.start(f)
	default:
		c.extend(f)
	}
}

// owner returns the latest call that a fragment could continue, or nil.
func (cs calls) owner(f callFragment) *call {
	sameIndex := func(c *call) bool { return f.Index != nil && c.index != nil && *f.Index == *c.index }
	sameID := func(c *call) bool { return f.ID != "" && string(f.ID) == c.id }
	nameless := f.Function.Name == ""
	for _, matches := range []func(*call) bool{
		func(c *call) bool { return sameIndex(c) && sameID(c) },
		sameIndex,
		func(c *call) bool { return sameID(c) && (f.Index == nil || nameless) },
		func(c *call) bool { return f.Index == nil || nameless && f.ID == "" && !c.closed() },
	} {
		for _, c := range slices.Backward(cs) {
			if matches(c) {
				return c
			}
		}
	}
	return nil
}
