package files

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"

	"golang.org/x/text/encoding"

	"github.com/keel-agents/keel/internal/text"
)

const (
	utf8BOM = "\uFEFF"
	// sniffSize is how far into a file a zero byte marks it as binary, as for git.
	sniffSize = 8000
)

func (e entry) mustBeText(decoded []byte) error {
	if bytes.IndexByte(decoded[:min(len(decoded), sniffSize)], 0) >= 0 {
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
	if err := e.mustBeText(head); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// readAll reads a whole file, if it has at most limit bytes.
func (e entry) readAll(ctx context.Context, limit int) ([]byte, error) {
	file, err := e.open()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(contextReader{ctx, &cappedReader{r: file, limit: int64(limit)}})
	return data, describe(e.name, err)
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

// cappedReader fails past its limit, where an [io.LimitedReader] would seem to end.
type cappedReader struct {
	r           io.Reader
	limit, read int64
}

func (c *cappedReader) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	if c.read += int64(n); c.read > c.limit {
		return 0, errTooLarge(c.limit)
	}
	return n, err
}

func errTooLarge(limit int64) error { return fmt.Errorf("it is over the limit of %d bytes", limit) }
