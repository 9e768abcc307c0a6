package openaichat

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/keel-agents/keel/providers/internal/llm"
)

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
