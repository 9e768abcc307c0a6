package skills

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strings"
	"unicode/utf8"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// The names of the tools that [Index.CallListTool] and [Index.CallLoadTool] carry out.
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
	}
	if err != nil {
		return args, errors.New("the arguments must be a JSON object")
	}
	return args, nil
}

// CallListTool carries out a call of list_skills, with an output of about maxBytes at most. Its errors are
// written for the model.
func (ix *Index) CallListTool(arguments json.RawMessage, maxBytes int) (string, error) {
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
	lines, shown := joinFitting(next, room, (*entry).result)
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

type loadArguments struct {
	ID     string `json:"id"`
	Path   string `json:"path,omitempty"`
	Offset int    `json:"offset,omitempty"`
}

// call returns the words that ask a model to make this call.
func (args loadArguments) call() string {
	encoded, _ := json.Marshal(args) // Strings and a number always encode.
	return "call " + LoadToolName + " with " + string(encoded)
}

// CallLoadTool carries out a call of load_skill, and returns the id of the skill that it read. An output over
// maxBytes is cut, and says how to read the rest. Its errors are written for the model.
func (ix *Index) CallLoadTool(arguments json.RawMessage, access Access, maxBytes int) (id, output string, err error) {
	args, err := decodeArguments[loadArguments](arguments)
	if err != nil {
		return "", "", err
	}
	if args.ID == "" {
		return "", "", errors.New("id is required; " + ListToolName + " gives the ids")
	}
	e := ix.entry(args.ID)
	if e == nil {
		return "", "", fmt.Errorf("%w; %s searches those that are", ix.unknown(args.ID), ListToolName)
	}
	files := ix.resourcesOf(e)
	defer files.close()
	if args.Path == "" && args.Offset == 0 {
		output, err = overview(e, ix.notes(e, access), files, maxBytes)
	} else {
		output, err = loadFile(e, files, args, maxBytes)
	}
	if err != nil {
		return "", "", err
	}
	return e.ID, output, nil
}

func loadFile(e *entry, files resources, args loadArguments, maxBytes int) (content string, err error) {
	if args.Path == "" {
		args.Path = skillFile
	}
	args.Path = path.Clean(strings.ReplaceAll(args.Path, `\`, "/"))
	if isSkillFile(args.Path) {
		content, err = e.instructions()
	} else {
		content, err = files.read(args.Path)
	}
	switch {
	case err != nil:
		return "", err
	case content == "":
		return "[The file is empty.]", nil
	case args.Offset < 0 || args.Offset >= len(content):
		return "", fmt.Errorf("the offset must be from 0 to %d", len(content)-1)
	}
	return page(content, args, maxBytes), nil
}

// page returns content from the offset, and says how to get what does not fit. It
// exceeds maxBytes only if that leaves no room for a character.
func page(content string, at loadArguments, maxBytes int) string {
	start := len(text.Prefix(content, at.Offset))
	rest := content[start:]
	if len(rest) <= maxBytes {
		return rest
	}
	footer := func(end int) string {
		at.Offset = end
		return fmt.Sprintf("\n\n[%d bytes remain. To read on, %s.]", len(content)-end, at.call())
	}
	const digits = 10 // By which the longest footer may exceed the last.
	shown := text.Prefix(rest, max(maxBytes-len(footer(len(content)))-digits, utf8.UTFMax))
	if len(shown) == len(rest) {
		return rest
	}
	if lineEnd := strings.LastIndexByte(shown, '\n'); lineEnd > len(shown)/2 {
		shown = shown[:lineEnd+1]
	}
	return shown + footer(start+len(shown))
}

// overview is a skill's instructions, or a summary if they do not fit, and then the notes and its files.
func overview(e *entry, notes string, files resources, maxBytes int) (string, error) {
	head, err := e.instructions()
	if err != nil {
		return "", err
	}
	list, more := files.list("."), ""
	if len(list) > 0 {
		more = fmt.Sprintf("\n[For all its files, %s.]", loadArguments{ID: e.ID, Path: "."}.call())
	}
	if len(head)+len(notes)+len(more) > maxBytes {
		head = e.outline(head, maxBytes/2)
	}
	out := head + notes
	if len(list) > 0 {
		const title = "\n\n## Files\nRead one with " + LoadToolName + " and its path."
		room := maxBytes - len(out) - len(title) - len(more)
		lines, shown := joinFitting(list, room, func(f file) string { return "\n- " + f.String() + files.fileSummary(f) })
		if shown < len(list) { // Names matter more than summaries.
			lines, shown = joinFitting(list, room, func(f file) string { return "\n- " + f.String() })
		}
		if shown > 0 {
			out += title + lines
		}
		if shown < len(list) {
			out += more
		}
	}
	return text.Prefix(out, maxBytes), nil
}

func (ix *Index) notes(e *entry, access Access) (notes string) {
	if len(e.Dependencies) > 0 {
		notes += "\n\nIt depends on these skills; load any that you have not read: " + text.Line(strings.Join(e.Dependencies, ", "), 500)
	}
	return notes + ix.permissionReport(e.Permissions, access)
}

// outline replaces instructions that are too long. It has how to read them, the description, and the headings
// that fit, each with the offset at which it begins.
func (e *entry) outline(instructions string, room int) string {
	out := fmt.Sprintf("The instructions have %d bytes, too many to load at once. To read them page by page, %s.\n\nSummary: ",
		len(instructions), loadArguments{ID: e.ID, Path: skillFile}.call())
	out += text.Prefix(text.Line(e.Description, maxDescription), max(room-len(out), room/2))
	var headings []string
	offset, inCode := 0, false
	for line := range strings.Lines(instructions) {
		if strings.HasPrefix(line, "```") {
			inCode = !inCode
		} else if !inCode && (strings.HasPrefix(line, "# ") || strings.HasPrefix(line, "## ")) {
			headings = append(headings, fmt.Sprintf("\n- %s (offset %d)", text.Line(strings.TrimLeft(line, "#"), 80), offset))
		}
		offset += len(line)
	}
	const title = "\n\nSections:"
	if lines, shown := joinFitting(headings, room-len(out)-len(title), func(s string) string { return s }); shown > 0 {
		out += title + lines
	}
	return out
}
