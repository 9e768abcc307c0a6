package files

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"

	"github.com/keel-agents/keel/internal/text"
)

// maxEditBytes bounds the files of one call together, as they are all held in memory.
const maxEditBytes = 16 << 20

type editArgs struct {
	Path       string `json:"path" jsonschema:"the file, relative to the workspace"`
	OldText    string `json:"old_text" jsonschema:"the text to replace, exactly as in the file, with enough around it to be unique"`
	NewText    string `json:"new_text" jsonschema:"the text to put in its place"`
	ReplaceAll bool   `json:"replace_all,omitempty" jsonschema:"replace every match"`
}

type batchArgs struct {
	Edits []editArgs `json:"edits" jsonschema:"each edit sees the result of those before it"`
}

func (w *workspace) edit(ctx context.Context, args editArgs) (string, error) {
	return w.batchEdit(ctx, batchArgs{Edits: []editArgs{args}})
}

func (w *workspace) batchEdit(ctx context.Context, args batchArgs) (string, error) {
	if len(args.Edits) == 0 {
		return "", errors.New("give at least one edit")
	}
	unlock, err := w.lock(ctx)
	if err != nil {
		return "", err
	}
	defer unlock()

	b := batch{w: w, remaining: maxEditBytes}
	for i, edit := range args.Edits {
		if err := b.apply(ctx, edit); err != nil {
			if len(args.Edits) > 1 {
				err = fmt.Errorf("no file was changed, because edit %d of %d failed: %w", i+1, len(args.Edits), err)
			}
			return "", err
		}
	}
	if err := b.commit(ctx); err != nil {
		return "", err
	}
	out := listing{limit: w.outputLimit()}
	for _, doc := range b.docs {
		out.add(fmt.Sprintf("Made %s in %s.", text.Count(doc.replacements, "replacement"), doc.name))
	}
	return out.result("", "the other edits were made too"), nil
}

// batch is edits that are made in memory, and then saved together.
type batch struct {
	w         *workspace
	docs      []*document
	remaining int // How many more bytes it may hold.
}

type document struct {
	entry
	original     []byte
	text         string
	replacements int
}

func (b *batch) apply(ctx context.Context, edit editArgs) error {
	doc, err := b.load(ctx, edit.Path)
	if err != nil {
		return err
	}
	if hasOnlyCR(doc.text) {
		edit.OldText, edit.NewText = withCR(edit.OldText), withCR(edit.NewText)
	}
	edited, n, err := replace(doc.text, edit, b.remaining)
	if err == nil && text.EncodingOf(doc.original) == encoding.Nop && isLegacy(doc.text, edited) {
		err = checkLegacyEdit(doc.text, edit)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", edit.Path, err)
	}
	b.remaining -= len(edited) - len(doc.text)
	doc.text, doc.replacements = edited, doc.replacements+n
	return ctx.Err()
}

func (b *batch) load(ctx context.Context, path string) (*document, error) {
	e, err := b.w.find(path)
	if err != nil {
		return nil, err
	}
	if err := b.w.checkChange(e.name, b.w.checker.LevelOf(b.w.abs(e.name))); err != nil {
		return nil, err
	}
	// A file has several names if the file system ignores case, or if it has hard links. Where the save will
	// cut those links, each name needs its own document, or only the first would get the edits.
	isSame := func(doc *document) bool {
		return os.SameFile(doc.info, e.info) && (strings.EqualFold(doc.name, e.name) || b.w.keepsLinks(ctx, e))
	}
	if i := slices.IndexFunc(b.docs, isSame); i >= 0 {
		return b.docs[i], nil
	}
	original, err := e.readAll(ctx, max(b.remaining, 0))
	if err != nil {
		return nil, err
	}
	decoded, _ := text.EncodingOf(original).NewDecoder().Bytes(original) // Encoding it again, below, reveals any error.
	if err := e.checkText(decoded); err != nil {
		return nil, err
	}
	doc := &document{entry: e, original: original, text: string(decoded)}
	if !bytes.Equal(doc.encoded(), original) {
		return nil, fmt.Errorf("%s is not valid in the encoding that its byte order mark names, and an edit would damage it", path)
	}
	b.docs, b.remaining = append(b.docs, doc), b.remaining-len(original)
	return doc, nil
}

func (doc *document) encoded() []byte {
	data, _ := text.EncodingOf(doc.original).NewEncoder().Bytes([]byte(doc.text)) // These encode any text.
	return data
}

// commit saves every file. If that fails partway, it restores those that were saved.
func (b *batch) commit(ctx context.Context) error {
	saved, err := b.save(ctx, b.docs, (*document).encoded)
	if err == nil || saved == 0 {
		return err
	}
	for _, doc := range b.docs[:saved] {
		if now, err := b.w.root.Lstat(doc.name); err == nil {
			doc.info = now // The journal must know which version the rollback replaces.
		}
	}
	original := func(doc *document) []byte { return doc.original }
	if _, undoErr := b.save(context.WithoutCancel(ctx), b.docs[:saved], original); undoErr != nil {
		return errors.Join(err, fmt.Errorf("an edit could not be undone: %w", undoErr))
	}
	return err
}

func (b *batch) save(ctx context.Context, docs []*document, content func(*document) []byte) (saved int, err error) {
	var targets []entry
	for _, doc := range docs {
		targets = append(targets, doc.entry)
	}
	return b.w.replaceAtomically(targets, func(i int, temp string) error {
		_, err := b.w.writeDraft(ctx, temp, docs[i].entry, bytes.NewReader(content(docs[i])))
		return pathError(docs[i].name, err)
	})
}

const (
	maxLinesNamed = 10
	maxQuote      = 2000
)

// replace makes an edit in content, which may grow by remaining bytes, and counts the
// replacements. CRLF and LF match each other, and each line keeps its own.
func replace(content string, edit editArgs, remaining int) (string, int, error) {
	plain, before, after := withLF(content), withLF(edit.OldText), withLF(edit.NewText)
	n := strings.Count(plain, before)
	switch {
	case before == "":
		return "", 0, errors.New("old_text is empty; to fill a new or empty file, use write_file")
	case before == after:
		return "", 0, errors.New("old_text and new_text are the same")
	case n == 0 && !utf8.ValidString(plain) && strings.Contains(replaceInvalid(plain), before):
		return "", 0, errors.New("the file is not in UTF-8, and a ? in old_text stands for characters that cannot be matched; " +
			"match only the text beside it, or convert the file first, as with iconv")
	case n == 0:
		return "", 0, errNoMatch(plain, before)
	case !edit.ReplaceAll && strings.Index(plain, before) != strings.LastIndex(plain, before):
		return "", 0, errManyMatches(plain, before)
	case len(after)-len(before) > remaining/n:
		return "", 0, errTooLarge(maxEditBytes)
	}

	// What the two texts share at either end is not touched.
	head, tail := sharedEnds(before, after)
	removed, inserted := len(before)-head-tail, after[head:len(after)-tail]
	s := splicer{rest: content, ending: "\n"}
	for range n {
		gap, rest, _ := strings.Cut(plain, before)
		plain = rest
		s.keep(len(gap) + head)
		s.swap(removed, inserted)
		s.keep(tail)
	}
	return s.out.String() + s.rest, n, nil
}

func withLF(s string) string { return strings.ReplaceAll(s, "\r\n", "\n") }

func sharedEnds(a, b string) (head, tail int) {
	shorter := min(len(a), len(b))
	for head < shorter && a[head] == b[head] {
		head++
	}
	for head+tail < shorter && a[len(a)-1-tail] == b[len(b)-1-tail] {
		tail++
	}
	return head, tail
}

// splicer copies a text with changes. Its lengths count a CRLF as one byte.
type splicer struct {
	out    strings.Builder
	rest   string
	ending string // Of the last line that was passed.
}

func (s *splicer) take(n int) string {
	end := 0
	for range n {
		if strings.HasPrefix(s.rest[end:], "\r\n") {
			s.ending = "\r\n"
			end++
		} else if s.rest[end] == '\n' {
			s.ending = "\n"
		}
		end++
	}
	taken := s.rest[:end]
	s.rest = s.rest[end:]
	return taken
}

func (s *splicer) keep(n int) { s.out.WriteString(s.take(n)) }

// swap puts text in the place of n bytes. Its lines end as those that it replaces
// did, one for one, and any more end as the line that it lands in does.
func (s *splicer) swap(n int, text string) {
	old := s.take(n)
	for line := range strings.Lines(text) {
		line, ends := strings.CutSuffix(line, "\n")
		s.out.WriteString(line)
		if !ends {
			return
		}
		model, rest, found := strings.Cut(old, "\n")
		old = rest
		if !found {
			model, _, found = strings.Cut(s.rest, "\n")
		}
		switch {
		case !found:
			s.out.WriteString(s.ending)
		case strings.HasSuffix(model, "\r"):
			s.out.WriteString("\r\n")
		default:
			s.out.WriteString("\n")
		}
	}
}

func errManyMatches(content, wanted string) error {
	var lines []string
	for from := 0; len(lines) <= maxLinesNamed; from++ {
		at := strings.Index(content[from:], wanted)
		if at < 0 {
			break
		}
		from += at
		lines = append(lines, strconv.Itoa(strings.Count(content[:from], "\n")+1))
	}
	n := max(strings.Count(content, wanted), len(lines)) // Count overlooks matches that overlap.
	if len(lines) > maxLinesNamed {
		lines[maxLinesNamed] = "…"
	}
	return fmt.Errorf("old_text matches %d times, at lines %s; add the lines around the one you mean, or set replace_all",
		n, strings.Join(lines, ", "))
}

// errNoMatch quotes the part of the file that has most of the wanted lines, ignoring white space.
func errNoMatch(content, wanted string) error {
	squeeze := func(line string) string { return strings.Join(strings.Fields(line), "") }
	wantedLines := strings.Split(strings.TrimSuffix(wanted, "\n"), "\n")
	offsets := map[string]int{}
	for i, line := range wantedLines {
		offsets[squeeze(line)] = i
	}
	delete(offsets, "")

	lines := strings.SplitAfter(content, "\n")
	scores, best := make([]int, len(lines)), 0
	for i, line := range lines {
		line = squeeze(line)
		if offset, ok := offsets[line]; ok {
			start := max(i-offset, 0)
			scores[start] += len(line)
			if scores[start] > scores[best] {
				best = start
			}
		}
	}
	if scores[best] == 0 {
		return errors.New("old_text matches 0 times; read the file again, and copy the text exactly")
	}
	quote := strings.Join(lines[best:min(best+len(wantedLines), len(lines))], "")
	return fmt.Errorf("old_text matches 0 times; it must be exact, white space included. The nearest text is at line %d:\n%s",
		best+1, text.Cut(replaceInvalid(quote), maxQuote))
}
