package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

const (
	asideStream = "KEEL_ASIDE"
	asidePrefix = "keel.aside."
	// asideBody is how much of a message is copied.
	asideBody = 16 << 10
)

// ErrUnreadable means that something stored is damaged or gone, so that trying again cannot help.
var ErrUnreadable = errors.New("unreadable")

// Aside is the report of something that could not be read, or that the store has lost.
type Aside struct {
	Stream  string `json:"stream"`
	Seq     uint64 `json:"seq,omitempty"`
	Subject string `json:"subject,omitempty"`
	Reason  string `json:"reason"`
	// Body is the start of the message.
	Body  []byte    `json:"body,omitempty"`
	Found time.Time `json:"found"`
}

func asideConfig(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:        asideStream,
		Description: "Reports of what could not be read, for a week",
		Subjects:    []string{asidePrefix + ">"},
		MaxAge:      7 * 24 * time.Hour,
		MaxMsgs:     1000,
		Replicas:    replicas,
	}
}

// ReportTo has the bus log and store what it sets aside. Any other passes over it
// in silence, since a viewer may not write. Call it before the bus is used.
func (st Store) ReportTo(log *slog.Logger) { st.bus.reports = log }

// SetAside reports a message that its reader passes over: once, however many meet it.
func (st Store) SetAside(ctx context.Context, stream string, msg Msg, why error) {
	if st.bus.reports == nil {
		return
	}
	aside := Aside{
		Stream: stream, Seq: msg.Seq, Subject: msg.Subject, Reason: text.Line(why.Error(), 1000),
		Body: msg.Data[:min(len(msg.Data), asideBody)], Found: time.Now().UTC(),
	}
	body, _ := json.Marshal(aside) // All its fields always encode.
	subject := asidePrefix + stream + "." + naming.Digest(msg.Subject, fmt.Sprint(msg.Seq, msg.Time.UnixNano()))
	if _, err := st.bus.PublishGuarded(ctx, &nats.Msg{Subject: subject, Data: body}, subject, 0); !errors.Is(err, ErrConflict) {
		st.bus.reports.Error("set aside, since it is damaged or lost; see kctl doctor", "stream", stream, "seq", msg.Seq, "subject", msg.Subject, "reason", aside.Reason)
	}
}

// Asides returns the reports that are kept, oldest first.
func (st Store) Asides(ctx context.Context) ([]Aside, error) {
	var all []Aside
	for msg, err := range st.bus.Walk(ctx, asideStream, asidePrefix+">", 0) {
		if err != nil {
			return nil, err
		}
		var aside Aside
		if json.Unmarshal(msg.Data, &aside) == nil {
			all = append(all, aside)
		}
	}
	return all, nil
}

// ClearAsides removes the reports.
func (st Store) ClearAsides(ctx context.Context) error {
	stream, err := st.bus.js.Stream(ctx, asideStream)
	if err != nil {
		return fmt.Errorf("look at the stream %s: %w", asideStream, err)
	}
	return stream.Purge(ctx)
}
