package bus

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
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

// A long job may publish its result in place of posting it over HTTP. A stream takes it, so that it is
// not lost while no runtime is up.
const (
	resultStream = "KEEL_RESULTS"
	resultPrefix = "keel.result." // run, token
)

// ErrorHeader says that the job whose result has it failed, and why.
const ErrorHeader = "Keel-Error"

func resultConfig(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:        resultStream,
		Description: "Results that long jobs have published, until their runs have them",
		Subjects:    []string{resultPrefix + "*.*"},
		Retention:   jetstream.WorkQueuePolicy,
		Duplicates:  noDuplicateWindow,
		Replicas:    replicas,
		// Results are handled in parallel, so a second that was stored could overtake the first.
		MaxMsgsPerSubject:    1,
		Discard:              jetstream.DiscardNew,
		DiscardNewPerSubject: true,
	}
}

// JobResultSubject returns where the job that was given a token publishes its result.
func JobResultSubject(run, token string) string { return resultPrefix + run + "." + token }

// withoutToken returns a subject that may be logged. That of a job's result ends in a credential.
func withoutToken(subject string) string {
	if !strings.HasPrefix(subject, resultPrefix) {
		return subject
	}
	return subject[:strings.LastIndexByte(subject, '.')] + ".*"
}

// SetResultHeaders tells a long job where to post its result. It leaves out what is empty.
func SetResultHeaders(header map[string][]string, url, subject string) {
	if url != "" {
		header["Keel-Result-Url"] = []string{url}
	}
	if subject != "" {
		header["Keel-Result-Subject"] = []string{subject}
	}
}

// JobResults returns the queue of the results that jobs have published, which [ReadJobResult] interprets.
func JobResults() Queue {
	return Queue{stream: resultStream, name: "keel-results", filters: []string{resultPrefix + "*.*"}, limit: 64}
}

// HasJobResult reports whether a result for one of a run's jobs is stored, and not yet acknowledged.
func (qs *Queues) HasJobResult(ctx context.Context, run string) (bool, error) {
	return qs.streams.has(ctx, resultStream, JobResultSubject(run, "*"))
}

// ReadJobResult returns the answer in a message from [JobResults]. NATS micro's error headers count as [ErrorHeader] does.
func ReadJobResult(msg Msg) Control {
	run, token, _ := strings.Cut(strings.TrimPrefix(msg.Subject, resultPrefix), ".")
	failure := cmp.Or(msg.Header.Get(ErrorHeader), strings.TrimSpace(msg.Header.Get(micro.ErrorCodeHeader)+" "+msg.Header.Get(micro.ErrorHeader)))
	c := JobResult(run, token, msg.Data, failure)
	c.ID = naming.Digest(msg.Subject, strconv.FormatUint(msg.Seq, 10))
	return c
}

// JobResult returns the answer that a job gives by posting a body, which tells of a failure if that is set.
// A job may never post again, so no body is refused: a long one is cut, and a binary one described.
func JobResult(run, token string, body []byte, failure string) Control {
	output, err := text.Decode(body)
	if err != nil {
		output = strings.ToValidUTF8(string(body), "\uFFFD")
	}
	if strings.ContainsRune(output, 0) {
		output = fmt.Sprintf("(the result is %d bytes of binary data)", len(body))
	}
	const longest = events.MaxAnswer / 4 // So that it fits a message of 1 MiB however JSON escapes it.
	c := Control{Run: run, Verb: Answer, Token: token}
	if failure := strings.TrimSpace(strings.ToValidUTF8(failure, "\uFFFD")); failure != "" {
		c.Error = text.Cut(strings.TrimSpace(failure+"\n"+output), longest)
		return c
	}
	c.Output = new(Output(text.Cut(output, longest)))
	return c
}
