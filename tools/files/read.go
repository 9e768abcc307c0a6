package files

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"syscall"

	"golang.org/x/text/encoding"

	"github.com/keel-agents/keel/internal/text"
)

type pathArgs struct {
	Path string `json:"path" jsonschema:"relative to the workspace"`
}

type lsArgs struct {
	Path string `json:"path,omitempty" jsonschema:"the folder, relative to the workspace; by default the workspace itself"`
}

func (w *workspace) cwd(context.Context, struct{}) (string, error) { return w.given, nil }

func (w *workspace) exists(_ context.Context, args pathArgs) (string, error) {
	e, err := w.find(args.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return "false", nil
	case err != nil:
		return "", err
	case e.info.IsDir():
		return "true: a folder", nil
	}
	return fmt.Sprintf("true: a file of %d bytes", e.info.Size()), nil
}

func (w *workspace) ls(ctx context.Context, args lsArgs) (string, error) {
	folder, err := w.find(args.Path)
	if err != nil {
		return "", err
	}
	if !folder.info.IsDir() {
		return "", fmt.Errorf("%s is a file; read it with read_file", args.Path)
	}
	out := listing{limit: w.outputLimit()}
	for e, err := range folder.children(ctx) {
		if err != nil {
			return "", err
		}
		if w.isSecret(e) {
			continue
		}
		e.name = e.local
		out.add(e.String())
		if out.full {
			break
		}
	}
	return out.result("(the folder is empty)", "there are more; pick some with glob"), nil
}

type readArgs struct {
	Path   string `json:"path" jsonschema:"the file, relative to the workspace"`
	Offset int    `json:"offset,omitempty" jsonschema:"the first line to read, from 1"`
	Limit  int    `json:"limit,omitempty" jsonschema:"the most lines to read"`
	Skip   int    `json:"skip,omitempty" jsonschema:"bytes to skip in the first line, to read on in one that was cut"`
}

func (w *workspace) readFile(ctx context.Context, args readArgs) (string, error) {
	e, err := w.find(args.Path)
	if err != nil {
		return "", err
	}
	if e.info.IsDir() {
		return "", fmt.Errorf("%s is a folder; list it with ls", args.Path)
	}
	r := bufio.NewReaderSize(nil, 32<<10)
	file, err := e.openText(ctx, r)
	if err != nil {
		return "", err
	}
	defer file.Close()
	page, err := readPage(r, args, w.outputLimit())
	return page, pathError(args.Path, err)
}

// readPage returns as many of the lines asked for as fit whole in limit bytes.
func readPage(r *bufio.Reader, args readArgs, limit int) (string, error) {
	first := max(args.Offset, 1)
	var page strings.Builder
	for number := 1; ; number++ {
		if _, err := r.Peek(1); errors.Is(err, io.EOF) {
			return lastPage(page.String(), number-1, first)
		}
		skip := 0
		if number == first {
			skip = max(args.Skip, 0)
		}
		line, err := readLine(r, skip, limit+1)
		switch {
		case err != nil:
			return "", err
		case number < first:
		case number == first && len(line) > limit:
			line = text.Prefix(line, limit)
			return fmt.Sprintf("%s\n[line %d is cut; read on with offset %d and skip %d]", replaceInvalid(line), number, number, skip+len(line)), nil
		case page.Len()+len(line) > limit, args.Limit > 0 && number-first == args.Limit:
			return fmt.Sprintf("%s[there is more; read on with offset %d]", page.String(), number), nil
		default:
			page.WriteString(replaceInvalid(line))
		}
	}
}

func lastPage(page string, lines, first int) (string, error) {
	switch {
	case lines == 0:
		return "(the file is empty)", nil
	case lines < first:
		return "", fmt.Errorf("the file has only %s", text.Count(lines, "line"))
	}
	return page, nil
}

// replaceInvalid replaces invalid UTF-8 with "?". U+FFFD has three bytes, and would make a full page
// overflow.
func replaceInvalid(line string) string { return strings.ToValidUTF8(line, "?") }

// readLine reads a line with its ending. It drops the first skip bytes, and keeps
// little more than keep of the rest.
func readLine(r *bufio.Reader, skip, keep int) (string, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		dropped := min(skip, len(part))
		if len(line) < keep {
			line, skip = append(line, part[dropped:]...), skip-dropped
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return string(line), err
		}
	}
}

const (
	utf8BOM = "\uFEFF"
	// sniffSize is how far into a file a zero byte marks it as binary, as for git.
	sniffSize = 8000
)

func isBinary(decoded []byte) bool {
	return bytes.IndexByte(decoded[:min(len(decoded), sniffSize)], 0) >= 0
}

func (e entry) checkText(decoded []byte) error {
	if isBinary(decoded) {
		return fmt.Errorf("%s is a binary file of %d bytes", e.name, e.info.Size())
	}
	return nil
}

// openText points r at the text of a file, decoded, until ctx ends.
func (e entry) openText(ctx context.Context, r *bufio.Reader) (io.Closer, error) {
	file, err := e.open()
	if err != nil {
		return nil, err
	}
	// If a Peek fails, so will the caller's first read.
	r.Reset(contextReader{ctx, file})
	head, _ := r.Peek(sniffSize)
	if enc := text.EncodingOf(head); enc != encoding.Nop {
		r.Reset(enc.NewDecoder().Reader(contextReader{ctx, io.NewSectionReader(file, 0, e.info.Size())}))
		head, _ = r.Peek(sniffSize)
	}
	if err := e.checkText(head); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// readAll reads a whole file, if it has at most limit bytes.
func (e entry) readAll(ctx context.Context, limit int) ([]byte, error) {
	data, err := e.readStart(ctx, limit+1)
	if len(data) > limit {
		return nil, pathError(e.name, errTooLarge(int64(limit)))
	}
	return data, err
}

// readStart reads up to n bytes of a file.
func (e entry) readStart(ctx context.Context, n int) ([]byte, error) {
	file, err := e.open()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(contextReader{ctx, io.LimitReader(file, int64(n))})
	return data, pathError(e.name, err)
}

// contextReader fails once its context has ended.
type contextReader struct {
	ctx context.Context
	r   io.Reader
}

func (c contextReader) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}

func errTooLarge(limit int64) error { return fmt.Errorf("it is over the limit of %d bytes", limit) }

const (
	defaultMaxOutput = 16000
	// noteBytes is kept free in an output, for the note that says how to get the rest.
	noteBytes = 100
)

// outputLimit is how many bytes an output may have before its closing note.
func (w *workspace) outputLimit() int {
	total := cmp.Or(w.agent.MaxToolOutput, defaultMaxOutput)
	return max(total-noteBytes, total/2, 4)
}

// listing collects lines until there is no room for more.
type listing struct {
	limit int
	lines strings.Builder
	full  bool
}

// add appends a line, or sets full if it does not fit. A first line that is too long is cut.
func (l *listing) add(line string) {
	line = strings.ToValidUTF8(line, "\uFFFD")
	if l.lines.Len() > 0 {
		line = "\n" + line
	}
	l.full = l.full || l.lines.Len()+len(line) > l.limit
	if !l.full || l.lines.Len() == 0 {
		l.lines.WriteString(text.Prefix(line, l.limit))
	}
}

// result returns the lines, or ifEmpty. If some were left out, it ends with ifFull.
func (l *listing) result(ifEmpty, ifFull string) string {
	if l.full {
		return l.lines.String() + "\n[cut: " + ifFull + "]"
	}
	return cmp.Or(l.lines.String(), ifEmpty)
}
