package skills

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/walls"
)

const (
	// headBytes holds nearly any front matter.
	headBytes     = 4 << 10
	maxFrontBytes = 128 << 10
	maxFileBytes  = 16 << 20
)

var (
	errNoFront   = errors.New("no front matter: begin the file with a line of ---, a name and a description, and another line of ---")
	errUnclosed  = errors.New("the front matter is not closed by a line of ---")
	errLongFront = fmt.Errorf("the front matter is not closed within %d KiB, which is the limit", maxFrontBytes>>10)
	errTooLarge  = fmt.Errorf("the file is larger than %d MiB", maxFileBytes>>20)
)

// document is the start of a SKILL.md, or all of it.
type document struct {
	// front is padded so that its lines have the numbers that they have in the file.
	front string
	// body is set only if the whole file was read.
	body  string
	whole bool
}

// readFront reads little more of a file than its front matter.
func readFront(path string) (document, error) {
	doc, err := readDocument(path, headBytes)
	if errors.Is(err, errUnclosed) && !doc.whole {
		doc, err = readDocument(path, maxFrontBytes)
	}
	if errors.Is(err, errUnclosed) && !doc.whole {
		err = errLongFront
	}
	return doc, err
}

func readDocument(path string, limit int64) (document, error) {
	data, whole, err := readStart(wholeDisk{}, path, limit)
	if err != nil {
		return document{}, err
	}
	content := decode(data)
	if !whole {
		content = content[:strings.LastIndexByte(content, '\n')+1]
	}
	front, body, err := split(content)
	if !whole {
		return document{front: front}, err
	}
	return document{front: front, body: strings.ToValidUTF8(body, "\uFFFD"), whole: true}, err
}

// disk is [rootDisk] or [wholeDisk].
type disk interface {
	Stat(name string) (os.FileInfo, error)
	Open(name string) (*os.File, error)
}

type rootDisk struct{ walls.Root }

func (d rootDisk) Stat(name string) (os.FileInfo, error) { return d.Lstat(name) }

type wholeDisk struct{}

func (wholeDisk) Stat(name string) (os.FileInfo, error) { return os.Stat(name) }
func (wholeDisk) Open(name string) (*os.File, error)    { return os.Open(name) }

// readStart reads up to limit bytes. It looks before it opens, since a pipe would block.
func readStart(d disk, name string, limit int64) (data []byte, whole bool, err error) {
	info, err := d.Stat(name)
	if err != nil {
		return nil, false, err
	}
	if !info.Mode().IsRegular() {
		return nil, false, errors.New("not a regular file")
	}
	file, err := d.Open(name)
	if err != nil {
		return nil, false, err
	}
	defer file.Close()
	data = make([]byte, min(info.Size(), limit))
	_, err = io.ReadFull(file, data)
	return data, info.Size() <= limit, err
}

// decode gives UTF-8 with \n line ends. It leaves invalid bytes in place, since the
// data may end in the middle of a character.
func decode(data []byte) string {
	// UTF-16 shows by its mark, or by its first dash. These decoders replace what they cannot read.
	switch string(data[:min(len(data), 2)]) {
	case "\xFF\xFE", "-\x00":
		data, _ = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewDecoder().Bytes(data)
	case "\xFE\xFF", "\x00-":
		data, _ = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM).NewDecoder().Bytes(data)
	}
	return text.LF(strings.TrimLeft(string(data), "\uFEFF"))
}

// split returns all of the content as front matter if that is not closed.
func split(content string) (front, body string, err error) {
	var number, opened, start, end int
	for line := range strings.Lines(content) {
		number++
		end += len(line)
		switch trimmed := strings.TrimRight(line, " \t\n"+noBreakSpace); {
		case trimmed == "---" && opened > 0:
			return strings.Repeat("\n", opened) + content[start:end-len(line)], content[end:], nil
		case trimmed == "---":
			opened, start = number, end
		case trimmed != "" && opened == 0:
			return "", "", lineError{number, errNoFront}
		case !utf8.ValidString(line):
			return "", "", errorAt(number, "not UTF-8 or UTF-16 text: save the file as UTF-8")
		}
	}
	if opened == 0 {
		return "", "", errNoFront
	}
	return content, "", lineError{opened, errUnclosed}
}
