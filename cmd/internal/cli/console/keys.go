package console

import (
	"bufio"
	"bytes"
	"cmp"
	"strings"
)

const (
	ctrlC                = "\x03"
	escape               = '\x1b'
	pasteStart, pasteEnd = "\x1b[200~", "\x1b[201~"
)

// key is one keystroke, or all of a paste.
type key struct {
	text   string
	pasted bool
}

// editorKeys gives the line editor's own sequence for keys that terminals send in other ways.
var editorKeys = map[string]string{
	"\x1b[1;5C": "\x1b[1;3C", "\x1b[1;5D": "\x1b[1;3D", // Ctrl with an arrow moves by a word, as Alt does.
	"\x1b[1~": "\x1b[H", "\x1b[4~": "\x1b[F", // Home and End.
}

func readKeys(r *bufio.Reader, keys chan<- key) {
	defer close(keys)
	var last key
	for {
		k, err := readKey(r)
		if err != nil {
			return
		}
		if oneEnter := last.text == "\r" && k.text == "\n"; !oneEnter {
			keys <- k
		}
		last = k
	}
}

func readKey(r *bufio.Reader) (key, error) {
	char, _, err := r.ReadRune()
	for char == escape {
		// Escape alone does nothing, and must not swallow the key after it.
		if char, _, err = r.ReadRune(); char == '[' || char == 'O' {
			return readSequence(r)
		}
	}
	return key{text: string(char)}, err
}

// readSequence reads the rest of an escape sequence, whose parameters all come before '@'.
func readSequence(r *bufio.Reader) (key, error) {
	sequence := "\x1b["
	for final := false; !final; {
		b, err := r.ReadByte()
		if err != nil {
			return key{}, err
		}
		if b < ' ' { // Enter or Ctrl-C: it was no sequence after all.
			return key{text: string(b)}, nil
		}
		sequence, final = sequence+string(b), b >= '@'
	}
	if sequence == pasteStart {
		return readPaste(r)
	}
	return key{text: cmp.Or(editorKeys[sequence], sequence)}, nil
}

func readPaste(r *bufio.Reader) (key, error) {
	var paste []byte
	for !bytes.HasSuffix(paste, []byte(pasteEnd)) {
		more, err := r.ReadBytes('~')
		if err != nil {
			return key{}, err
		}
		paste = append(paste, more...)
	}
	lines := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimSuffix(string(paste), pasteEnd))
	return key{text: strings.ToValidUTF8(lines, "\uFFFD"), pasted: true}, nil
}
