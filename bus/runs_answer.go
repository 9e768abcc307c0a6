package bus

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/keel-agents/keel/events"
)

// ErrNoAnswerWanted is [ErrNotWaiting], worded for a request to [Answer].
var ErrNoAnswerWanted error = remoteError{code: "409", message: "not waiting for an answer"}

// Output is the text of an answer. In JSON it is a string, or any other value, which stands for its own JSON.
type Output string

// UnmarshalJSON implements [json.Unmarshaler].
func (o *Output) UnmarshalJSON(value []byte) error {
	if value[0] == '"' {
		return json.Unmarshal(value, (*string)(o))
	}
	var compact bytes.Buffer
	err := json.Compact(&compact, value)
	*o = Output(compact.String())
	return err
}

// Text returns "" for nil.
func (o *Output) Text() string {
	if o == nil {
		return ""
	}
	return string(*o)
}

// CheckAnswer returns [ErrBadControl] unless a request to [Answer] has either an output or an error, within [events.MaxAnswer].
func (c Control) CheckAnswer() error {
	switch size := len(c.Output.Text()) + len(c.Error); {
	case c.Output == nil && c.Error == "":
		return fmt.Errorf(`%w: an answer needs "output", or else "error"`, ErrBadControl)
	case c.Output.Text() != "" && c.Error != "":
		return fmt.Errorf(`%w: an answer has "output" or "error", and not both`, ErrBadControl)
	case size > events.MaxAnswer:
		return fmt.Errorf("%w: the answer has %d bytes and the limit is %d KiB; shorten it", ErrBadControl, size, events.MaxAnswer>>10)
	}
	return nil
}
