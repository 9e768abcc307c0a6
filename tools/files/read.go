package files

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// noteRoom is kept free on a page, for the note that says how to go on.
const noteRoom = 100

type readArgs struct {
	Path   string `json:"path" jsonschema:"the file, relative to the workspace"`
	Offset int    `json:"offset,omitempty" jsonschema:"the first line to read, from 1"`
	Limit  int    `json:"limit,omitempty" jsonschema:"the most lines to read"`
}

func (g guard) readFile(ctx context.Context, call tools.Call, args readArgs) (string, error) {
	file, info, err := g.open(call.Workspace, args.Path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	if info.IsDir() {
		return "", fmt.Errorf("%s is a folder; list it with ls", args.Path)
	}
	r := bufio.NewReaderSize(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), 8<<10)
	if head, _ := r.Peek(r.Size()); strings.ContainsRune(string(head), 0) {
		return "", fmt.Errorf("%s is a binary file of %d bytes", args.Path, info.Size())
	}
	page, err := readPage(ctx, r, max(args.Offset, 1), args.Limit, max(call.Spec.MaxToolOutput-noteRoom, noteRoom))
	if err != nil {
		return "", describe(args.Path, err)
	}
	return page, nil
}

// readPage returns whole lines from the first, within limit lines and room bytes.
func readPage(ctx context.Context, r *bufio.Reader, first, limit, room int) (string, error) {
	var page strings.Builder
	for number := 1; ctx.Err() == nil; number++ {
		line, err := readLine(r, room+1)
		switch {
		case err != nil:
			return "", err
		case line == "" && number == 1:
			return "(the file is empty)", nil
		case line == "" && number <= first:
			return "", fmt.Errorf("the file has only %d lines", number-1)
		case line == "":
			return page.String(), nil
		case number < first:
		case number == first && len(line) > room:
			return fmt.Sprintf("%s\n[line %d is cut; read on with offset %d]", text.Prefix(line, room), number, number+1), nil
		case page.Len()+len(line) > room, limit > 0 && number-first == limit:
			return fmt.Sprintf("%s[there is more; read on with offset %d]", page.String(), number), nil
		default:
			page.WriteString(line)
		}
	}
	return "", ctx.Err()
}

// readLine reads a line with its ending, and keeps only its start if it is long.
// It returns "" at the end of the file.
func readLine(r *bufio.Reader, keep int) (string, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		if len(line) < keep {
			line = append(line, part...)
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return string(line), err
		}
	}
}
