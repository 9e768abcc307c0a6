package doors

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"mime"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Attachment reads a file from a data: URL. It refuses any other URL: to fetch one would let a
// caller make requests from inside the runtime's network.
func Attachment(name, dataURL string) (events.Attachment, error) {
	refuse := func(why string) (events.Attachment, error) {
		return events.Attachment{}, Invalid("the file %q %s", text.Line(cmp.Or(name, dataURL), 60), why)
	}
	head, payload, found := strings.Cut(dataURL, ",")
	head, isData := strings.CutPrefix(strings.ToLower(head), "data:")
	if !found || !isData {
		return refuse("is not in the request, and Keel fetches no URL; send it as data:TYPE;base64,DATA")
	}
	decoded, err := url.PathUnescape(payload)
	data := []byte(decoded)
	head, isBase64 := strings.CutSuffix(head, ";base64")
	if err == nil && isBase64 {
		data, err = base64.RawStdEncoding.DecodeString(strings.TrimRight(decoded, "=\r\n"))
	}
	if err != nil || len(data) == 0 {
		return refuse("is empty, or not valid base64")
	}
	mediaType, _, _ := mime.ParseMediaType(head) // One that is missing or malformed is detected.
	return events.Attachment{Name: name, MediaType: cmp.Or(mediaType, http.DetectContentType(data)), Data: data}, nil
}

// noResult stands for the result of a call that a client's history leaves open.
const noResult = "The call has no result."

// History returns a client's earlier messages as a prompt's History, which is never nil. Each call is
// followed by its result, in the order of the calls. Results of no call, and empty messages, are left out.
func History(messages []events.Message) []events.Message {
	// From the last message back, so that each call finds the nearest result after it without a search.
	history, results := []events.Message{}, map[string]events.Message{}
	for _, m := range slices.Backward(messages) {
		if m.Role == events.RoleTool {
			results[m.CallID] = m
			continue
		}
		for _, call := range slices.Backward(m.ToolCalls) {
			given, found := results[call.CallID]
			if !found {
				given = events.Message{Text: noResult, Failed: true}
			}
			delete(results, call.CallID) // An earlier call with the same id has its own result, or none.
			history = append(history, events.Message{Role: events.RoleTool, CallID: call.CallID, Name: call.Name, Text: given.Text, Failed: given.Failed})
		}
		if strings.TrimSpace(m.Text) != "" || len(m.Attachments) > 0 || len(m.ToolCalls) > 0 {
			history = append(history, m)
		}
	}
	slices.Reverse(history)
	return history
}

// UnlessNull returns nil for JSON's null, which clients send for a field that they leave unset.
func UnlessNull(value json.RawMessage) json.RawMessage {
	if string(value) == "null" {
		return nil
	}
	return value
}
