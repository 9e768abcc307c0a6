package listing

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
)

// A client first asks on FindSubject. Every index that is ready answers with its id, and the
// client sends each [Request] to the first that did. In a queue group, a frozen process would
// swallow its share, and no timeout could tell that from a long count.
//
// The subjects carry a version, so that programs which define a summary differently do not meet.
const (
	// FindSubject takes an empty request, and gives the id of an index.
	FindSubject = "keel.index.v1.find"
	// AskPrefix is followed by the id of an index. It takes a [Request], and gives a [Page].
	AskPrefix = "keel.index.v1.ask."
)

const (
	// A list's pages grow from firstPage, which holds what a person is shown, to MaxPage.
	firstPage = 64
	// MaxPage bounds the items of a [Page].
	MaxPage = 2000

	// refusalTime is how long NATS is given to say that a user may not ask, and findTimeout
	// how long an index then has to show itself.
	refusalTime = 100 * time.Millisecond
	findTimeout = 2 * time.Second
	// AskTimeout is how long an index has to answer.
	AskTimeout = 15 * time.Second
)

// Kind is what a [Request] asks for.
type Kind string

// The kinds of request.
const (
	KindRuns      Kind = "runs"
	KindTotal     Kind = "total"
	KindApprovals Kind = "approvals"
	KindAnswers   Kind = "answers."
)

// Request is a question to an index, which first catches up with the log.
type Request struct {
	Kind Kind
	// Query has only its Filter in a request for approvals or answers.
	Query
	// AfterApproval is the cursor of the last approval that was seen.
	AfterApproval string `json:",omitempty"`
	// Limit is the most items to return.
	Limit int
}

// Page is an index's answer. Its runs are [Run.Brief].
type Page struct {
	Runs      []Run      `json:",omitempty"`
	Approvals []Approval `json:",omitempty"`
	Totals    Totals     `json:",omitzero"`
	// More says that the list may go on after the last item.
	More bool `json:",omitempty"`
}

// remote is the index that a list is read from. With no id, there is none.
type remote struct {
	bus *bus.Bus
	id  string
}

var errNoIndex = errors.New("no index answers")

// indexFor returns the index that answers a filter. None has scores.
func indexFor(ctx context.Context, b *bus.Bus, f Filter) remote {
	if len(f.Scores) > 0 {
		return remote{}
	}
	return findIndex(ctx, b)
}

func findIndex(ctx context.Context, b *bus.Bus) remote {
	for _, timeout := range []time.Duration{refusalTime, findTimeout} {
		if mayNotAsk(b) {
			break
		}
		id, err := send(ctx, b, FindSubject, nil, timeout)
		if !errors.Is(err, context.DeadlineExceeded) {
			return remote{bus: b, id: string(id)}
		}
	}
	return remote{}
}

// mayNotAsk reports whether NATS has refused this user a request to an index. It tells the
// connection, and lets the request itself time out.
func mayNotAsk(b *bus.Bus) bool {
	err := b.JetStream().Conn().LastError()
	return errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), "keel.index.")
}

func send(ctx context.Context, b *bus.Bus, subject string, body []byte, timeout time.Duration) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return b.Requests.Send(ctx, subject, body)
}

func (r remote) runs(ctx context.Context, q Query, limit int) (Page, error) {
	return r.ask(ctx, Request{Kind: KindRuns, Query: q, Limit: limit})
}

func (r remote) total(ctx context.Context, q Query) (Totals, error) {
	page, err := r.ask(ctx, Request{Kind: KindTotal, Query: q})
	return page.Totals, err
}

func (r remote) approvals(ctx context.Context, list Kind, f Filter, after string, limit int) (Page, error) {
	return r.ask(ctx, Request{Kind: list, Query: Query{Filter: f}, AfterApproval: after, Limit: limit})
}

func (r remote) ask(ctx context.Context, request Request) (page Page, err error) {
	if r.id == "" {
		return page, errNoIndex
	}
	body, err := json.Marshal(request)
	if err == nil {
		body, err = send(ctx, r.bus, AskPrefix+r.id, body, AskTimeout)
	}
	if err == nil {
		err = json.Unmarshal(body, &page)
	}
	return page, err
}
