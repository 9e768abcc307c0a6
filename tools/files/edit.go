package files

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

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

	b := batch{w: w, room: maxEditBytes}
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
	out := listing{room: w.room()}
	for _, doc := range b.docs {
		out.add(fmt.Sprintf("Made %s in %s.", text.Count(doc.replacements, "replacement"), doc.name))
	}
	return out.result("", "the other edits were made too"), nil
}

// batch is edits that are made in memory, and then saved together.
type batch struct {
	w    *workspace
	docs []*document
	room int // How many more bytes it may hold.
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
	edited, n, err := replace(doc.text, edit, b.room)
	if err != nil {
		return fmt.Errorf("%s: %w", edit.Path, err)
	}
	b.room -= len(edited) - len(doc.text)
	doc.text, doc.replacements = edited, doc.replacements+n
	return ctx.Err()
}

func (b *batch) load(ctx context.Context, path string) (*document, error) {
	e, err := b.w.find(path)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(b.docs, func(doc *document) bool { return doc.is(e) }); i >= 0 {
		return b.docs[i], nil
	}
	if err := b.w.mayChange(e.name, b.w.walls.Of(b.w.abs(e.name))); err != nil {
		return nil, err
	}
	original, err := e.readAll(ctx, max(b.room, 0))
	if err != nil {
		return nil, err
	}
	decoded, _ := text.EncodingOf(original).NewDecoder().Bytes(original) // The round trip shows any fault.
	if err := e.mustBeText(decoded); err != nil {
		return nil, err
	}
	doc := &document{entry: e, original: original, text: string(decoded)}
	if !bytes.Equal(doc.encoded(), original) {
		return nil, fmt.Errorf("%s is not valid in the encoding that its byte order mark names, and an edit would damage it", path)
	}
	b.docs, b.room = append(b.docs, doc), b.room-len(original)
	return doc, nil
}

// is reports whether two entries are one, as they can be where case does not count.
func (e entry) is(other entry) bool {
	return strings.EqualFold(e.name, other.name) && (e.name == other.name || os.SameFile(e.info, other.info))
}

func (doc *document) encoded() []byte {
	data, _ := text.EncodingOf(doc.original).NewEncoder().Bytes([]byte(doc.text)) // These encode any text.
	return data
}

// commit saves every file, or puts back those that it has.
func (b *batch) commit(ctx context.Context) error {
	saved, err := b.save(ctx, b.docs, (*document).encoded)
	if err == nil || saved == 0 {
		return err
	}
	for _, doc := range b.docs[:saved] {
		if now, err := b.w.root.Lstat(doc.name); err == nil {
			doc.info = now // The journal must know which version the undoing replaces.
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
	return b.w.put(targets, func(i int, temp string) error {
		_, err := b.w.create(ctx, temp, docs[i].info, bytes.NewReader(content(docs[i])))
		return describe(docs[i].name, err)
	})
}
