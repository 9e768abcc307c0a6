package llm

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

// The forms that suit every vendor.
var (
	portableName      = regexp.MustCompile(`^[a-zA-Z_][\w-]{0,63}$`)
	portableParameter = regexp.MustCompile(`^[\w.-]{1,64}$`)
	unportable        = regexp.MustCompile(`[^\w-]`)
)

// PortableParameter reports whether every vendor takes a property's name.
func PortableParameter(name string) bool { return portableParameter.MatchString(name) }

// alias returns a portable name that is like the given one and not taken, and takes it.
func alias(name string, taken map[string]bool) string {
	base := unportable.ReplaceAllString(name, "_")
	if !portableName.MatchString(text.Prefix(base, 64)) {
		base = "_" + base
	}
	free := text.Prefix(base, 64)
	for n := 2; taken[free]; n++ {
		free = fmt.Sprintf("%s_%d", text.Prefix(base, 56), n)
	}
	taken[free] = true
	return free
}

// renamedTool is a tool that the service knows by other names than its own.
type renamedTool struct {
	name, alias string
	parameters  renamedSchema
}

// renamedTools is those of a request's tools that need it, which is usually none.
type renamedTools []renamedTool

// renameTools finds aliases for the tools' names that a service would refuse and, if asked,
// for their parameters'. They depend on nothing but the tools, so every step has the same.
func renameTools(tools []events.ToolSpec, parameters bool) renamedTools {
	taken := map[string]bool{}
	for _, tool := range tools {
		taken[tool.Name] = true
	}
	var renamed renamedTools
	for _, tool := range tools {
		r := renamedTool{name: tool.Name, alias: tool.Name}
		if !portableName.MatchString(tool.Name) {
			r.alias = alias(tool.Name, taken)
		}
		if parameters {
			r.parameters = renameParameters(tool.Parameters)
		}
		if r.alias != r.name || r.parameters.aliases != nil {
			renamed = append(renamed, r)
		}
	}
	return renamed
}

func (tools renamedTools) named(name string) (renamedTool, bool) {
	i := slices.IndexFunc(tools, func(t renamedTool) bool { return t.name == name || t.alias == name })
	if i < 0 {
		return renamedTool{}, false
	}
	return tools[i], true
}

// apply returns a request with the aliases in its tools and in its history's calls.
func (tools renamedTools) apply(req providers.Request) providers.Request {
	if len(tools) == 0 {
		return req
	}
	req.Tools, req.Messages = slices.Clone(req.Tools), slices.Clone(req.Messages)
	for i, spec := range req.Tools {
		if t, ok := tools.named(spec.Name); ok {
			req.Tools[i].Name = t.alias
			if t.parameters.aliases != nil {
				req.Tools[i].Parameters = t.parameters.sent
			}
		}
	}
	for i, m := range req.Messages {
		calls := slices.Clone(m.ToolCalls)
		for j, call := range calls {
			if t, ok := tools.named(call.Name); ok {
				calls[j].Name, calls[j].Arguments = t.alias, renameKeys(call.Arguments, t.parameters.own, t.parameters.aliases)
			}
		}
		req.Messages[i].ToolCalls = calls
	}
	if onDelta := req.OnDelta; onDelta != nil {
		req.OnDelta = func(d providers.Delta) {
			if d.ToolCall != nil {
				t, _ := tools.named(d.ToolCall.Name)
				d.ToolCall.Name = cmp.Or(t.name, d.ToolCall.Name)
			}
			onDelta(d)
		}
	}
	return req
}

// restore puts the tools' own names back in the model's calls.
func (tools renamedTools) restore(calls []events.ToolCall) {
	for i, call := range calls {
		if t, ok := tools.named(call.Name); ok {
			calls[i].Name, calls[i].Arguments = t.name, renameKeys(call.Arguments, t.parameters.sent, t.parameters.names)
		}
	}
}

// renamedSchema is a schema before and after its properties got aliases. It is zero if none needed one.
type renamedSchema struct {
	own, sent json.RawMessage
	// aliases is by a property's own name, and names is its inverse.
	aliases, names map[string]string
}

// renamedCache has what [renameParameters] made of each schema, since every request sends them all.
var renamedCache = cache.New[string, renamedSchema](8 << 20)

func renameParameters(schema json.RawMessage) renamedSchema {
	if r, known := renamedCache.Get(string(schema)); known {
		return r
	}
	taken := map[string]bool{}
	var refused []string
	own, _ := Rewrite(schema, func(node Object) bool {
		normalize(node)
		for _, property := range members(node["properties"]) {
			taken[property.key] = true
			if !PortableParameter(property.key) {
				refused = append(refused, property.key)
			}
		}
		return true
	})
	var r renamedSchema
	if len(refused) > 0 {
		r = renamedSchema{own: own, aliases: map[string]string{}, names: map[string]string{}}
		slices.Sort(refused) // Rewrite visits in no fixed order.
		for _, name := range slices.Compact(refused) {
			other := alias(name, taken)
			r.aliases[name], r.names[other] = other, name
		}
		r.sent, _ = Rewrite(own, r.renameNode)
	}
	renamedCache.Add(string(schema), r)
	return r
}

// renameNode puts the aliases wherever one schema names a property.
func (r renamedSchema) renameNode(node Object) bool {
	for _, keyword := range []string{"properties", "dependentRequired", "dependentSchemas", "dependencies"} {
		if node[keyword] == nil {
			continue
		}
		named := members(node[keyword])
		for i, m := range named {
			named[i] = member{cmp.Or(r.aliases[m.key], m.key), r.renameList(m.value)}
			property, ok := AsObject(m.value)
			if ok && keyword == "properties" && named[i].key != m.key {
				// The tool's description may use the name, and the alias may have lost its meaning.
				describe(property, "This is the parameter "+m.key+".")
				named[i].value = JSON(property)
			}
		}
		node[keyword] = object(named)
	}
	if node["required"] != nil {
		node["required"] = r.renameList(node["required"])
	}
	if ref := node.String("$ref"); ref != "" {
		steps := strings.Split(ref, "/")
		for i := 1; i < len(steps); i++ {
			if steps[i-1] == "properties" {
				steps[i] = cmp.Or(r.aliases[unescapeStep(steps[i])], steps[i])
			}
		}
		node["$ref"] = JSON(strings.Join(steps, "/"))
	}
	return true
}

// renameList renames those in a list of names, and returns any other value as it is.
func (r renamedSchema) renameList(value json.RawMessage) json.RawMessage {
	var names []string
	if err := json.Unmarshal(value, &names); err != nil {
		return value
	}
	for i, name := range names {
		names[i] = cmp.Or(r.aliases[name], name)
	}
	return JSON(names)
}

// renameKeys renames the keys of a value that its schema declares. Those of a free-form
// object are data, and stay as they are.
func renameKeys(value, schema json.RawMessage, to map[string]string) json.RawMessage {
	if len(to) == 0 || !json.Valid(value) {
		return value
	}
	return keyRenamer{schema, to}.rename(bytes.TrimSpace(value), []json.RawMessage{schema})
}

type keyRenamer struct {
	root json.RawMessage
	to   map[string]string
}

// rename takes a value, and all the schemas that may describe it.
func (k keyRenamer) rename(value json.RawMessage, schemas []json.RawMessage) json.RawMessage {
	switch {
	case len(schemas) > 0 && value[0] == '[':
		items, nodes := elements(value), k.alternatives(schemas)
		for i, item := range items {
			items[i] = k.rename(item, itemSchemas(nodes, i))
		}
		return array(items)
	case len(schemas) > 0 && value[0] == '{':
		fields, nodes := members(value), k.alternatives(schemas)
		for i, field := range fields {
			inner, declared := propertySchemas(nodes, field.key)
			fields[i].value = k.rename(field.value, inner)
			if declared {
				fields[i].key = cmp.Or(k.to[field.key], field.key)
			}
		}
		return object(fields)
	}
	return value
}

// alternatives returns some schemas, and all that they refer to or are composed of.
func (k keyRenamer) alternatives(schemas []json.RawMessage) []Object {
	var nodes []Object
	seen, queue := map[string]bool{}, slices.Clone(schemas)
	for i := 0; i < len(queue); i++ {
		node, ok := AsObject(queue[i])
		if !ok || seen[string(queue[i])] {
			continue
		}
		seen[string(queue[i])], nodes = true, append(nodes, node)
		queue = append(queue, lookUp(k.root, node.String("$ref")))
		for _, keyword := range []string{"allOf", "anyOf", "oneOf", "if", "then", "else"} {
			queue = append(queue, elements(node[keyword])...)
		}
		for _, m := range slices.Concat(members(node["dependentSchemas"]), members(node["dependencies"])) {
			queue = append(queue, m.value)
		}
	}
	return nodes
}

func itemSchemas(nodes []Object, index int) []json.RawMessage {
	var schemas []json.RawMessage
	for _, node := range nodes {
		if tuple := elements(node["prefixItems"]); node["prefixItems"] != nil && index < len(tuple) {
			schemas = append(schemas, tuple[index])
		} else {
			schemas = append(schemas, node["items"], node["contains"])
		}
	}
	return schemas
}

func propertySchemas(nodes []Object, key string) (schemas []json.RawMessage, declared bool) {
	for _, node := range nodes {
		properties, _ := AsObject(node["properties"])
		if schema, ok := properties[key]; ok {
			schemas, declared = append(schemas, schema), true
			continue
		}
		schemas = append(schemas, node["additionalProperties"])
		for _, m := range members(node["patternProperties"]) {
			schemas = append(schemas, m.value)
		}
	}
	return schemas, declared
}

// unescapeStep decodes one step of a JSON pointer in a URL's fragment.
func unescapeStep(step string) string {
	if decoded, err := url.PathUnescape(step); err == nil {
		step = decoded
	}
	return strings.NewReplacer("~1", "/", "~0", "~").Replace(step)
}
