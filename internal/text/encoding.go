package text

import (
	"bytes"
	"errors"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

// ErrBinary is returned for bytes that are not text.
var ErrBinary = errors.New("is not UTF-8 or UTF-16 text")

// Decode returns data as UTF-8 without a byte order mark. It takes UTF-8, and
// UTF-16 that has a mark.
func Decode(data []byte) (string, error) {
	if enc := EncodingOf(data); enc != encoding.Nop && enc != unicode.UTF8BOM {
		if len(data)%2 != 0 {
			return "", ErrBinary
		}
		var err error
		if data, err = enc.NewDecoder().Bytes(data); err != nil {
			return "", ErrBinary
		}
	}
	if !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return "", ErrBinary
	}
	return strings.TrimPrefix(string(data), "\uFEFF"), nil
}

// LF gives every line the ending \n.
func LF(s string) string { return strings.ReplaceAll(strings.ReplaceAll(s, "\r\n", "\n"), "\r", "\n") }

// EncodingOf goes by the byte order mark. Without one, bytes pass unchanged, so
// that an edit does no harm to a file in an older encoding.
func EncodingOf(head []byte) encoding.Encoding {
	switch {
	case bytes.HasPrefix(head, []byte("\uFEFF")):
		return unicode.UTF8BOM
	case bytes.HasPrefix(head, []byte{0xFF, 0xFE}):
		return unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM)
	case bytes.HasPrefix(head, []byte{0xFE, 0xFF}):
		return unicode.UTF16(unicode.BigEndian, unicode.ExpectBOM)
	}
	return encoding.Nop
}
