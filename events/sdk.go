package events

import (
	"encoding/json"

	"github.com/cloudevents/sdk-go/v2/event"
)

// readCloudEvent takes any JSON as data. The SDK alone fails on a number that no
// float64 holds, such as 1e400, which a prompt or a model may write.
func readCloudEvent(body []byte) (ce event.Event, err error) {
	var fields map[string]json.RawMessage
	if err = ce.UnmarshalJSON(body); err == nil || json.Unmarshal(body, &fields) != nil || fields["data"] == nil {
		return ce, err
	}
	data := fields["data"]
	delete(fields, "data")
	attributes, _ := json.Marshal(fields) // They were JSON a moment ago.
	ce = event.Event{}
	err = ce.UnmarshalJSON(attributes)
	ce.DataEncoded = data
	return ce, err
}
