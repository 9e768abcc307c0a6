package files

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/keel-agents/keel/internal/text"
)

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
	page, err := readPage(r, args, w.room())
	return page, describe(args.Path, err)
}

// readPage returns as many of the lines asked for as fit whole in room bytes.
func readPage(r *bufio.Reader, args readArgs, room int) (string, error) {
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
		line, err := readLine(r, skip, room+1)
		switch {
		case err != nil:
			return "", err
		case number < first:
		case number == first && len(line) > room:
			line = text.Prefix(line, room)
			return fmt.Sprintf("%s\n[line %d is cut; read on with offset %d and skip %d]", masked(line), number, number, skip+len(line)), nil
		case page.Len()+len(line) > room, args.Limit > 0 && number-first == args.Limit:
			return fmt.Sprintf("%s[there is more; read on with offset %d]", page.String(), number), nil
		default:
			page.WriteString(masked(line))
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

// masked hides bytes that are not UTF-8. U+FFFD would make a full page overflow.
func masked(line string) string { return strings.ToValidUTF8(line, "?") }

// readLine reads a line with its ending. It drops the first skip bytes, and keeps
// little more than keep of the rest.
func readLine(r *bufio.Reader, skip, keep int) (string, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		if dropped := min(skip, len(part)); len(line) < keep {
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
