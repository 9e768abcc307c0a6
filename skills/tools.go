package skills

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// The names of the tools that [Index.ListTool] and [Index.LoadTool] carry out.
const (
	ListToolName = "list_skills"
	LoadToolName = "load_skill"
)

const skillsPerPage = 25

// ToolSpecs describes list_skills and load_skill.
func ToolSpecs() []events.ToolSpec {
	return []events.ToolSpec{{
		Name:        ListToolName,
		Description: "Search the skills by keywords, best match first. With no arguments, list them all.",
		Parameters: json.RawMessage(`{"type":"object","properties":{` +
			`"query":{"type":"string","description":"Words that describe the task"},` +
			`"tag":{"type":"string"},"category":{"type":"string"},` +
			`"offset":{"type":"integer","minimum":0,"description":"How many results to skip"}}}`),
		InLoop: true, Idempotent: true,
	}, {
		Name:        LoadToolName,
		Description: "Read a skill's instructions and the list of its files or, with path, one of those files. It runs nothing.",
		Parameters: json.RawMessage(`{"type":"object","properties":{` +
			`"id":{"type":"string","description":"The skill's id"},` +
			`"path":{"type":"string","description":"A file in the skill's folder, such as references/style.md"},` +
			`"offset":{"type":"integer","minimum":0,"description":"Where to go on in a long file, as the last result said"}},` +
			`"required":["id"]}`),
		InLoop: true, Idempotent: true,
	}}
}

type listArguments struct {
	Query    string `json:"query"`
	Tag      string `json:"tag"`
	Category string `json:"category"`
	Offset   int    `json:"offset"`
}

func decodeArguments[T listArguments | loadArguments](arguments json.RawMessage) (args T, err error) {
	if len(bytes.TrimSpace(arguments)) == 0 {
		return args, nil
	}
	err = json.Unmarshal(arguments, &args)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return args, fmt.Errorf("%s must be of type %s, not %s", wrong.Field, wrong.Type, wrong.Value)
	} else if err != nil {
		return args, errors.New("the arguments must be a JSON object")
	}
	return args, nil
}

// ListTool carries out a call of list_skills.
func (ix *Index) ListTool(arguments json.RawMessage, maxBytes int) (string, error) {
	const more = "\n\nThese are %d to %d of %d. For more, call again with offset %[2]d, or narrow the query."
	args, err := decodeArguments[listArguments](arguments)
	if err != nil {
		return "", err
	}
	found := ix.find(Query{Text: args.Query, Tag: args.Tag, Category: args.Category})
	if len(found) == 0 {
		return fmt.Sprintf("No skill matches. Try other words, or no arguments to list all %d.", len(ix.entries)), nil
	}
	if args.Offset < 0 || args.Offset >= len(found) {
		return "", fmt.Errorf("the offset must be from 0 to %d", len(found)-1)
	}
	room := maxBytes - len(more) - 20
	next := found[args.Offset:min(args.Offset+skillsPerPage, len(found))]
	lines, shown := fill(next, room, (*entry).result)
	if shown == 0 {
		lines, shown = text.Prefix(next[0].result(), max(room, len("\n- ")+len(next[0].ID))), 1
	}
	if end := args.Offset + shown; end < len(found) {
		lines += fmt.Sprintf(more, args.Offset+1, end, len(found))
	}
	return strings.TrimPrefix(lines, "\n"), nil
}

func (e *entry) result() string {
	line := e.line(400)
	if e.Category != "" {
		line += " [category: " + text.Line(e.Category, 50) + "]"
	}
	if len(e.Tags) > 0 {
		line += " [tags: " + text.Line(strings.Join(e.Tags, ", "), 100) + "]"
	}
	return line
}
