package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/aymanbagabas/go-udiff"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/text"
)

// maxDiffSize bounds the file that write_file's content is compared with.
const maxDiffSize = 4 << 20

// Preview shows all that a call will do if it is approved. The workspace is the
// agent's folder, or "" if this process cannot read it.
func Preview(a keel.Approval, workspace string, palette Palette) string {
	p := &preview{listing: listing{palette: palette}, workspace: workspace}
	shown := p.builtIn(a.Name, a.Arguments)
	if !shown {
		p.listing = listing{palette: palette}
		p.json(a.Arguments)
	}
	if len(a.Warnings) > 0 { // Last, so that a long call cannot push it off the screen.
		p.flushBlanks()
		p.line("├ ", palette.Red("It "+WarningLine(a.ApprovalRequested)))
	}
	who := visible(a.Agent)
	if a.ParentRun != "" {
		who = "the sub-agent " + who
	}
	title := fmt.Sprintf("┌ %s asks to run %s%s", who, visible(a.Name), approvalTerms(a.ApprovalRequested))
	return palette.Yellow(title) + "\n" + p.String()
}

type preview struct {
	listing
	workspace string
}

// builtIn shows a call of a built-in tool in the form that suits it. It and the methods that
// it calls report false if the arguments have another shape, and Preview then shows plain JSON.
func (p *preview) builtIn(tool string, raw json.RawMessage) bool {
	var args arguments
	if err := json.Unmarshal(raw, &args); err != nil {
		return false
	}
	switch tool {
	case "exec", "exec_async":
		return p.command(args)
	case "write_file":
		return p.write(args)
	case "edit":
		return p.edit(args)
	case "batch_edit":
		return p.batchEdit(args)
	}
	return false
}

func (p *preview) command(args arguments) bool {
	command, ok := field[string](args, "command")
	if !ok {
		return false
	}
	p.text("", command)
	p.rest(args, "command")
	return true
}

func (p *preview) batchEdit(args arguments) bool {
	edits, ok := field[[]arguments](args, "edits")
	if !ok {
		return false
	}
	for _, edit := range edits {
		shown := p.edit(edit)
		if !shown {
			return false
		}
	}
	p.rest(args, "edits")
	return true
}

func (p *preview) edit(args arguments) bool {
	path, hasPath := field[string](args, "path")
	before, hasOld := field[string](args, "old_text")
	after, hasNew := field[string](args, "new_text")
	if !hasPath || !hasOld || !hasNew {
		return false
	}
	p.heading(path, "")
	// These are pieces of a file, so a missing newline matters only if the other has it.
	if !strings.HasSuffix(before, "\n") || !strings.HasSuffix(after, "\n") {
		before, after = before+"\n", after+"\n"
	}
	ok := p.diff(before, after, false)
	p.rest(args, "path", "old_text", "new_text")
	return ok
}

func (p *preview) write(args arguments) bool {
	path, hasPath := field[string](args, "path")
	content, hasContent := field[string](args, "content")
	if !hasPath || !hasContent {
		return false
	}
	before, err := p.read(path)
	switch size := text.Count(len(content), "byte"); {
	case err == nil:
		p.heading(path, "replaces the file")
		ok := p.diff(before, content, true)
		p.rest(args, "path", "content")
		return ok
	case errors.Is(err, fs.ErrNotExist):
		p.heading(path, "a new file of "+size)
	default:
		p.heading(path, size+", in place of any file there")
	}
	p.text("+", content)
	p.rest(args, "path", "content")
	return true
}

// read returns a text file from inside the workspace.
func (p *preview) read(path string) (string, error) {
	if p.workspace == "" {
		return "", errors.ErrUnsupported
	}
	root, err := os.OpenRoot(p.workspace)
	if err != nil {
		return "", err
	}
	defer root.Close()
	if relative, err := filepath.Rel(p.workspace, path); err == nil {
		path = relative
	}
	info, err := root.Stat(path)
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() || info.Size() > maxDiffSize || strings.EqualFold(info.Name(), ".env") {
		return "", errors.ErrUnsupported
	}
	data, err := root.ReadFile(path)
	if err == nil && !utf8.Valid(data) {
		err = errors.ErrUnsupported
	}
	return string(data), err
}

// diff shows the changes to a whole file with their line numbers, and a piece of one entirely.
func (p *preview) diff(before, after string, wholeFile bool) bool {
	around := udiff.DefaultContextLines
	if !wholeFile {
		around = strings.Count(before, "\n")
	}
	diff, err := udiff.ToUnifiedDiff("", "", before, udiff.Lines(before, after), around)
	if len(diff.Hunks) == 0 {
		p.remark("no change")
	}
	marks := map[udiff.OpKind]string{udiff.Delete: "-", udiff.Insert: "+", udiff.Equal: " "}
	for _, hunk := range diff.Hunks {
		if wholeFile {
			p.remark(fmt.Sprint("at line ", hunk.FromLine))
		}
		for _, line := range hunk.Lines {
			p.text(marks[line.Kind], line.Content)
			if !strings.HasSuffix(line.Content, "\n") && line.Kind != udiff.Equal {
				p.remark("no newline at the end")
			}
		}
	}
	return err == nil
}

// rest lists the arguments other than those already shown, so that none goes unseen.
func (p *preview) rest(args arguments, shown ...string) {
	for _, name := range slices.Sorted(maps.Keys(args)) {
		if !slices.Contains(shown, name) {
			p.heading(name+": "+string(args[name]), "")
		}
	}
}

func (l *listing) json(raw json.RawMessage) {
	var indented bytes.Buffer
	if err := json.Indent(&indented, raw, "", "  "); err == nil {
		raw = indented.Bytes()
	}
	l.text("", string(raw))
}

// arguments holds a call's arguments by name.
type arguments map[string]json.RawMessage

// field decodes an argument, and reports whether it is present and of that type.
func field[T any](args arguments, name string) (value T, ok bool) {
	err := json.Unmarshal(args[name], &value)
	return value, err == nil
}

// maxBlankLines is the longest run of blank lines that is shown as it is.
const maxBlankLines = 2

// wideGap is enough white space to push what follows it out of sight.
var wideGap = regexp.MustCompile(`[ \t]{65,}|(?: *\t){13,}`)

// listing sets out text that a person must judge. It leaves nothing out, and lets
// nothing hide: not behind control characters, and not beyond white space.
type listing struct {
	palette Palette
	out     strings.Builder
	// blanks is the blank lines that are yet to be written. They share one mark.
	blanks    []string
	blankMark string
}

// text adds lines, each after a mark: "+", "-", " " or none.
func (l *listing) text(mark, lines string) {
	for line := range strings.Lines(lines) {
		line = strings.TrimSuffix(line, "\n")
		blank := strings.Trim(line, " \t\r") == ""
		if !blank || mark != l.blankMark {
			l.flushBlanks()
		}
		if blank {
			l.blanks, l.blankMark = append(l.blanks, line), mark
		} else {
			l.marked(mark, visible(line))
		}
	}
}

func (l *listing) heading(name, remark string) {
	l.flushBlanks()
	if remark != "" {
		remark = l.palette.Dim(" (" + remark + ")")
	}
	l.line("├ ", l.palette.Bold(visible(name))+remark)
}

func (l *listing) remark(words string) {
	l.flushBlanks()
	l.line("├ ", l.palette.Dim(words))
}

func (l *listing) String() string {
	l.flushBlanks()
	return l.out.String()
}

func (l *listing) flushBlanks() {
	if len(l.blanks) > maxBlankLines {
		l.blanks = []string{fmt.Sprintf("⟨%d blank lines⟩", len(l.blanks))}
	}
	for _, line := range l.blanks {
		l.marked(l.blankMark, visible(line))
	}
	l.blanks = nil
}

func (l *listing) marked(mark, line string) {
	line = mark + line
	switch mark {
	case "+":
		line = l.palette.Green(line)
	case "-":
		line = l.palette.Red(line)
	}
	l.line("│ ", line)
}

func (l *listing) line(gutter, line string) {
	l.out.WriteString(l.palette.Yellow(gutter) + line + "\n")
}

// visible spells out each character that a terminal would obey or not show.
func visible(line string) string {
	var out strings.Builder
	for _, r := range line {
		switch {
		case r == '\r':
			out.WriteString("⟨CR⟩")
		case r == '\t', unicode.IsPrint(r) && !unicode.Is(unicode.Other_Default_Ignorable_Code_Point, r):
			out.WriteRune(r)
		default:
			fmt.Fprintf(&out, "⟨%U⟩", r)
		}
	}
	return wideGap.ReplaceAllStringFunc(out.String(), func(gap string) string { return fmt.Sprintf("⟨%d blanks⟩", len(gap)) })
}
