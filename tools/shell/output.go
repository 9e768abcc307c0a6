package shell

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/keel-agents/keel/tools"
)

// outputLimit is how many bytes of a command's output fit in a result, beside the tool's own status text.
func outputLimit(call tools.Call) int {
	const defaultLimit, overhead, least = 16000, 200, 32
	return max(cmp.Or(call.Spec.MaxToolOutput, defaultLimit)-overhead, least)
}

// output keeps the start and the end of what is written to it, in bounded memory.
type output struct {
	maxHead, maxTail int

	mu         sync.Mutex
	size       int64
	head, tail []byte
}

func newOutput(maxHead, maxTail int) *output { return &output{maxHead: maxHead, maxTail: maxTail} }

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.size += int64(len(p))
	n := min(len(p), o.maxHead-len(o.head))
	o.head = append(o.head, p[:n]...)
	// The tail may grow to twice its size, so that each byte is moved at most once.
	o.tail = append(o.tail, last(p[n:], o.maxTail)...)
	if len(o.tail) > 2*o.maxTail {
		o.tail = append(o.tail[:0], last(o.tail, o.maxTail)...)
	}
	return len(p), nil
}

func (o *output) written() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.size
}

func (o *output) kept() excerpt {
	o.mu.Lock()
	defer o.mu.Unlock()
	tail := last(o.tail, o.maxTail)
	if int64(len(o.head)+len(tail)) == o.size {
		return excerpt{size: o.size, head: slices.Concat(o.head, tail)}
	}
	return excerpt{size: o.size, head: slices.Clone(trimPartialEnd(o.head)), tail: slices.Clone(trimPartialStart(tail))}
}

// excerpt is the two ends of some output. If nothing is missing, head is all of it.
type excerpt struct {
	size       int64
	head, tail []byte
}

func (e excerpt) tailStart() int64 { return e.size - int64(len(e.tail)) }

// ends returns all that was kept.
func (e excerpt) ends() string {
	return readable(e.head) + gap(e.tailStart()-int64(len(e.head))) + readable(e.tail)
}

// page returns up to n bytes from an offset, and the offset that follows them. If
// the output is still growing, a character of which only part has come is held back.
func (e excerpt) page(offset int64, n int, growing bool) (page string, next int64) {
	offset = min(offset, e.size)
	var rest []byte
	if offset < int64(len(e.head)) {
		rest = e.head[offset:]
	} else {
		from := max(offset, e.tailStart())
		page, rest, offset = gap(from-offset), e.tail[from-e.tailStart():], from
	}
	if len(rest) > n || growing && offset+int64(len(rest)) == e.size {
		rest = trimPartialEnd(rest[:min(len(rest), n)])
	}
	return page + readable(rest), offset + int64(len(rest))
}

func gap(n int64) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprintf("\n[cut: %d bytes are left out here]\n", n)
}

// readable replaces invalid UTF-8 with "?". U+FFFD has three bytes, and could push the text over its limit.
func readable(b []byte) string { return strings.ToValidUTF8(string(b), "?") }

func last(b []byte, n int) []byte { return b[max(0, len(b)-n):] }

// trimPartialEnd drops the start of a character whose rest is missing.
func trimPartialEnd(b []byte) []byte {
	for i := len(b) - 1; i >= 0 && i > len(b)-utf8.UTFMax; i-- {
		if !utf8.FullRune(b[i:]) {
			return b[:i]
		}
	}
	return b
}

// trimPartialStart drops the rest of a character whose start is missing.
func trimPartialStart(b []byte) []byte {
	for i := 0; i < utf8.UTFMax-1 && len(b) > 0 && !utf8.RuneStart(b[0]); i++ {
		b = b[1:]
	}
	return b
}
