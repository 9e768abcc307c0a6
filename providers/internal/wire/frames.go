package wire

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"iter"

	"github.com/keel-agents/keel/providers"
)

// maxAnswer bounds a body. A stream takes a few hundred bytes for each token.
const maxAnswer = 128 << 20

// Done is the frame that ends a Chat Completions stream. All others are objects.
const Done = "[DONE]"

// read gives a body to the call's decoder, and fails unless it held a whole answer.
func read(body io.Reader, call Call) error {
	limited := &io.LimitedReader{R: body, N: maxAnswer}
	for frame, err := range frames(limited) {
		if limited.N == 0 {
			break
		}
		if failure, ok := errors.AsType[*providers.Error](err); ok {
			return failure
		}
		if err != nil {
			if call.Decoder.Complete() {
				return nil
			}
			return Unavailable("the answer broke off: %v", err)
		}
		err = call.Answer.attend(func() error { return decode(frame, call.Decoder) })
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	if limited.N == 0 {
		return Rejected("the answer reached %d MiB, which is the limit; set max_output_tokens", maxAnswer>>20)
	}
	if !call.Decoder.Complete() {
		return Unavailable("the answer ended before the model had finished")
	}
	return nil
}

func decode(frame []byte, decoder Decoder) error {
	if frame == nil {
		return nil
	}
	err := decoder.Decode(frame) // first, since an error can come with usage
	if failure := Failure(frame); failure != nil {
		return failure
	}
	if _, known := errors.AsType[*providers.Error](err); err == nil || known || errors.Is(err, io.EOF) {
		return err
	}
	if string(frame) == Done {
		return io.EOF
	}
	return Unavailable("the answer is malformed: %v", err)
}

// frames splits a body by what it holds, whatever was asked for and whatever its
// header says. A nil frame is a keep-alive.
func frames(body io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		r := bufio.NewReader(body)
		first, _, err := r.ReadRune()
		for ; err == nil && (first <= ' ' || first == '\uFEFF'); first, _, err = r.ReadRune() {
			if !yield(nil, nil) {
				return
			}
		}
		if err != nil {
			yield(nil, err)
			return
		}
		_ = r.UnreadRune()
		switch first {
		case '{', '[':
			documents(r, yield)
		case '<':
			page, _ := io.ReadAll(io.LimitReader(r, maxErrorBody))
			yield(nil, Unavailable("the server sent a web page: %s (check providers.<name>.base_url)", plain(page)))
		default:
			serverEvents(r, yield)
		}
	}
}

// documents yields each JSON value, and each element of one that is an array.
func documents(r io.Reader, yield func([]byte, error) bool) {
	values := json.NewDecoder(r)
	for {
		var value json.RawMessage
		if err := values.Decode(&value); err != nil {
			if !errors.Is(err, io.EOF) {
				yield(nil, err)
			}
			return
		}
		for _, element := range elements(value) {
			if !yield(element, nil) {
				return
			}
		}
	}
}

func elements(value json.RawMessage) []json.RawMessage {
	var list []json.RawMessage
	if json.Unmarshal(value, &list) != nil {
		return []json.RawMessage{value}
	}
	return list
}

// serverEvents yields the data of each event as soon as it is a whole object,
// since not every server ends an event with an empty line.
// A bufio.Scanner would search a long line again after each read.
func serverEvents(r *bufio.Reader, yield func([]byte, error) bool) {
	var err error
	var name string
	var data []byte
	for err == nil {
		var line []byte
		if line, err = r.ReadBytes('\n'); len(line) == 0 {
			break
		}
		if line = bytes.TrimSpace(line); len(line) == 0 {
			if len(data) > 0 {
				yield(nil, Unavailable("the answer is malformed: an event is not JSON"))
				return
			}
			name = ""
			continue
		}
		field, value, _ := bytes.Cut(line, []byte(":"))
		value = bytes.TrimSpace(value)
		switch string(field) {
		case "event":
			name = string(value)
			continue
		case "id", "retry":
			continue
		case "":
			value = nil
		case "data":
		case "error":
			name = "error"
		default:
			value = line // Gemini reports a failure in mid-stream as bare JSON
		}

		var frame []byte
		switch {
		case len(value) == 0:
		case len(data) > 0 || value[0] == '{':
			data = append(data, value...)
			if value[len(value)-1] != '}' || !json.Valid(data) {
				continue
			}
			frame, data = data, nil
		case name == "error" || string(value) == Done:
			frame = value
		}
		if name == "error" && frame != nil && Failure(frame) == nil {
			yield(nil, classify(0, frame))
			return
		}
		if !yield(frame, nil) {
			return
		}
	}
	if !errors.Is(err, io.EOF) {
		yield(nil, err)
	}
}
