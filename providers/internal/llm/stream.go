package llm

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
)

// maxAnswer bounds a body. A stream takes a few hundred bytes for each token.
const maxAnswer = 128 << 20

const (
	// Done is the event that ends a Chat Completions stream. All others are objects.
	Done = "[DONE]"
	// keepAlive is the event that a comment or white space is read as. The SDKs
	// skip or refuse those, and a slow model would then seem to have stalled.
	keepAlive = "{}"
)

// errBrokeOff wraps an error in reading a body.
var errBrokeOff = errors.New("the answer broke off")

// Events yields the events in the body of a successful response. It goes by what
// the body holds, whatever was asked for and whatever the header says: server-sent
// events, or JSON values. A whole answer is one event, and a keep-alive is an
// empty object.
//
// An error ends the sequence, and is for [Service.Result]. If an event reported
// the error, that event comes with it.
func Events(body io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		limited := &io.LimitedReader{R: body, N: maxAnswer}
		for event, err := range split(limited) {
			if limited.N == 0 {
				break
			}
			if err == nil {
				err = ReportedError(event)
			}
			if !yield(event, err) || err != nil {
				return
			}
		}
		if limited.N == 0 {
			yield(nil, Rejected("the answer reached %d MiB, which is the limit; set max_output_tokens", maxAnswer>>20))
		}
	}
}

// split chooses how to read a body by its first character.
func split(body io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		r := bufio.NewReader(body)
		for {
			first, _, err := r.ReadRune()
			if err != nil {
				yield(nil, brokeOff(err))
				return
			}
			if first <= ' ' || first == '\uFEFF' {
				if !yield([]byte(keepAlive), nil) {
					return
				}
				continue
			}
			_ = r.UnreadRune()
			switch first {
			case '{', '[':
				splitJSON(r, yield)
			case '<':
				page, _ := io.ReadAll(io.LimitReader(r, maxErrorBody))
				yield(nil, Unavailable("the server sent a web page: %s (check providers.<name>.base_url)", plainText(page)))
			default:
				splitSSE(r, yield)
			}
			return
		}
	}
}

// brokeOff does not wrap err, because io.EOF would then read as a clean end.
func brokeOff(err error) error { return fmt.Errorf("%w: %s", errBrokeOff, err.Error()) }

// splitJSON yields each JSON object, and each element of an array.
func splitJSON(r io.Reader, yield func([]byte, error) bool) {
	values := json.NewDecoder(r)
	for {
		var value json.RawMessage
		if err := values.Decode(&value); err != nil {
			if !errors.Is(err, io.EOF) {
				yield(nil, brokeOff(err))
			}
			return
		}
		for _, element := range elements(value) {
			if !bytes.HasPrefix(element, []byte("{")) {
				yield(nil, Malformed(errors.New("an event is not an object")))
				return
			}
			if !yield(element, nil) {
				return
			}
		}
	}
}

// splitSSE yields the data of each server-sent event. A reader that follows the
// standard will not do: some servers end no event with an empty line, and Gemini
// reports a failure in mid-stream as bare JSON.
func splitSSE(r *bufio.Reader, yield func([]byte, error) bool) {
	var parser sseParser
	for {
		// A bufio.Scanner would search a long line again after each read.
		line, readErr := r.ReadBytes('\n')
		if len(line) > 0 {
			event, err := parser.parse(bytes.TrimSpace(line))
			if err != nil {
				yield(nil, err)
				return
			}
			if event != nil && !yield(event, nil) {
				return
			}
		}
		if readErr != nil {
			if !errors.Is(readErr, io.EOF) {
				yield(nil, brokeOff(readErr))
			}
			return
		}
	}
}

// sseParser holds the event whose lines are being read.
type sseParser struct {
	name string
	data []byte
}

// parse takes a line. It returns the event's data as soon as that is a whole
// object, and nil until then.
func (p *sseParser) parse(line []byte) ([]byte, error) {
	if len(line) == 0 {
		if len(p.data) > 0 {
			return nil, Malformed(errors.New("an event is not JSON"))
		}
		p.name = ""
		return nil, nil
	}
	field, value, _ := bytes.Cut(line, []byte(":"))
	value = bytes.TrimSpace(value)
	switch string(field) {
	case "event":
		p.name = string(value)
		return nil, nil
	case "id", "retry":
		return nil, nil
	case "": // a comment
		value = nil
	case "data":
	case "error":
		p.name = "error"
	default: // bare JSON
		value = line
	}

	switch {
	case len(value) == 0:
		return []byte(keepAlive), nil
	case len(p.data) > 0 || value[0] == '{':
		p.data = append(p.data, value...)
		if value[len(value)-1] != '}' || !json.Valid(p.data) {
			return nil, nil
		}
		value, p.data = p.data, nil
	case p.name != "error" && string(value) != Done:
		return []byte(keepAlive), nil
	}
	if p.name == "error" && ReportedError(value) == nil {
		return nil, classify(0, value, 0) // only the event's name says that it is an error
	}
	return value, nil
}

// EventStream returns events as a body of standard server-sent events, which is
// the only framing that the SDKs read. An error among them is returned by Read,
// after the event that came with it. Closing the result closes source.
func EventStream(events iter.Seq2[[]byte, error], source io.Closer) io.ReadCloser {
	next, stop := iter.Pull2(events)
	return &eventStream{next: next, stop: stop, source: source}
}

type eventStream struct {
	next   func() ([]byte, error, bool)
	stop   func()
	source io.Closer
	unread bytes.Buffer
	err    error
}

func (s *eventStream) Read(p []byte) (int, error) {
	for s.unread.Len() == 0 {
		if s.err != nil {
			return 0, s.err
		}
		event, err, ok := s.next()
		if !ok {
			return 0, io.EOF
		}
		s.err = err
		if event != nil {
			// In JSON, a line break can only be white space.
			fmt.Fprintf(&s.unread, "data: %s\n\n", bytes.ReplaceAll(event, []byte("\n"), []byte(" ")))
		}
	}
	return s.unread.Read(p)
}

func (s *eventStream) Close() error {
	s.stop()
	return s.source.Close()
}
