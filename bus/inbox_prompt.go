package bus

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// Headers that Keel puts on a prompt that it stores for someone else.
const (
	idHeader        = "Keel-Prompt-Id"
	replyHeader     = "Keel-Reply"
	refusedHeader   = "Keel-Refused"
	triggerHeader   = "Keel-Trigger"
	acceptedHeader  = "Keel-Accepted"
	signatureHeader = "Keel-Signature"
	traceHeader     = "traceparent"
)

// The headers of a tool call that name its run's owner. Their values are not escaped.
const (
	TenantHeader = "Keel-Tenant"
	UserHeader   = "Keel-User"
)

// SetOwnerHeaders names an owner in the NATS or HTTP headers of a tool call. A name that is empty has no header.
func SetOwnerHeaders(headers map[string][]string, owner events.Owner) {
	for name, value := range map[string]string{TenantHeader: owner.Tenant, UserHeader: owner.User} {
		if value != "" {
			headers[name] = []string{value}
		}
	}
}

// CheckToolHeader returns an error if a tool's config may not set a header, since services trust
// it to name the caller. Some servers read _ in a name as -.
func CheckToolHeader(name string) error {
	if name := strings.ReplaceAll(name, "_", "-"); strings.EqualFold(name, TenantHeader) || strings.EqualFold(name, UserHeader) {
		return fmt.Errorf("the header %s always names the run's caller, and cannot be set; remove it", name)
	}
	return nil
}

var traceParentFormat = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)

// Queued is a prompt in the inbox. Any message makes one, with a run of its own, so that
// even a prompt that cannot run ends in an event.
type Queued struct {
	Prompt events.Prompt
	// Ref is the run that the prompt becomes.
	Ref events.Ref
	// Reply is where the answer goes, if the prompt was an ask.
	Reply string
	// Refused says why the prompt cannot run.
	Refused string
	// Seq and Time are those of its message in [PromptStream].
	Seq  uint64
	Time time.Time
	// Accepted is when the prompt was first stored. It is before Time if the prompt was moved to its session.
	Accepted time.Time

	subject string
	body    []byte
	// signingKey is set in a prompt that is to be signed, and signature in one that was read.
	signingKey []byte
	signature  string
}

// NeedsRouting reports whether the prompt is not yet on its session's own subject. See [Inbox.Route].
func (q Queued) NeedsRouting() bool { return q.subject != inboxSubject(q.Ref) }

// OpensSession reports whether the prompt named no session, and so is the one that its session is named after.
func (q Queued) OpensSession() bool { return q.Ref.Session == naming.Unnamed(q.Prompt.ID) }

// Since returns the time of the oldest event that the prompt's run may wait for: that of its cause, or its own.
func (q Queued) Since() time.Time {
	return cmp.Or(cmp.Or(q.Prompt.Trigger, &events.Cause{}).Time, q.Accepted)
}

// Subject returns the subject that the prompt is stored on.
func (q Queued) Subject() string { return q.subject }

// ReadPrompt interprets a message of [PromptStream]. It never fails: for a malformed prompt,
// [Queued.Refused] says what is wrong.
func ReadPrompt(msg Msg) Queued {
	return readPrompt(msg, fmt.Sprintf("%d-%d", msg.Seq, msg.Time.UnixNano()))
}

func readPrompt(msg Msg, defaultID string) Queued {
	agent, session, _ := strings.Cut(strings.TrimPrefix(msg.Subject, promptPrefix), ".")
	agent = text.Prefix(strings.ToValidUTF8(naming.Unescape(agent), "?"), maxShortName+1)
	owner, session := events.ParseSessionKey(naming.Unescape(session))

	p, err := events.ParsePrompt(msg.Data)
	err = cmp.Or(CheckPromptHeaders(msg.Header), err)
	if session != "" && p.Session != "" && p.Session != session {
		err = fmt.Errorf("the subject names the session %q and the body names %q; name only one",
			text.Line(session, 80), text.Line(p.Session, 80))
	}
	p.Session = cmp.Or(session, p.Session)
	p.ID = cmp.Or(p.ID, header(msg, idHeader), header(msg, "ce-id"), defaultID)
	caller, bad := callerOf(msg, owner, p.Caller)
	p.Caller = caller
	if bad := cmp.Or(bad, caller.Owner().CheckSession(p.Session)); bad != nil {
		p.Session, err = "", bad
	}
	if bad := naming.Check("prompt's id", p.ID); bad != nil {
		p.ID, err = defaultID, bad
	}
	p.TraceParent = traceParentFormat.FindString(cmp.Or(p.TraceParent, header(msg, traceHeader), header(msg, "ce-traceparent")))

	// A header, so that it outlasts a refused body, and no event's own "trigger" is taken for it.
	_ = json.Unmarshal([]byte(header(msg, triggerHeader)), &p.Trigger)
	if p.Trigger == nil {
		p.Trigger = causeAfter(chain.Parse(header(msg, chain.Header)))
	}

	q := Queued{
		Prompt: p, Ref: p.Ref(agent),
		Reply: header(msg, replyHeader), Refused: header(msg, refusedHeader),
		Seq: msg.Seq, Time: msg.Time, subject: msg.Subject, body: msg.Data, signature: header(msg, signatureHeader),
	}
	q.Accepted = msg.Time
	if first, err := time.Parse(time.RFC3339Nano, header(msg, acceptedHeader)); err == nil && first.Before(msg.Time) {
		q.Accepted = first
	}
	if err != nil && q.Refused == "" {
		q.Refused = err.Error()
	}
	return q
}

// callerOf returns who a prompt is from. A caller's own subject fixes the owner, and so do the
// headers of a tool call, whose body a model wrote. Otherwise the body states it. Beside an
// error it returns the owner of the refused run.
func callerOf(msg Msg, inSubject events.Owner, stated events.Caller) (events.Caller, error) {
	fixed := inSubject.Caller()
	if header(msg, "Keel-Run") != "" {
		fixed = events.Caller{Tenant: msg.Header.Get(TenantHeader), User: msg.Header.Get(UserHeader)}
		if stated != (events.Caller{}) || inSubject != (events.Owner{}) && inSubject != fixed.Owner() {
			return validCaller(fixed, errors.New("a prompt that a tool call sends has the caller of that call's run, and cannot state one"))
		}
	}
	switch {
	case stated == events.Caller{}:
		return validCaller(fixed, nil)
	case fixed != events.Caller{} && fixed.Owner() != stated.Owner():
		return validCaller(fixed, errors.New("the subject names one caller and the body another; name it only in the body"))
	default:
		return validCaller(stated, nil)
	}
}

// validCaller returns its arguments, unless no subject could hold the caller's names.
func validCaller(c events.Caller, err error) (events.Caller, error) {
	if bad := c.Check(); bad != nil {
		return events.Caller{}, bad
	}
	return c, err
}

// causeAfter is the cause of a prompt that a triggered run's tool or hook sent, or nil for any other.
func causeAfter(sender chain.Link) *events.Cause {
	if sender.Depth == 0 {
		return nil
	}
	return &events.Cause{Depth: sender.Depth + 1, Chain: sender.ID}
}

// CheckPromptHeaders returns an error for a prompt's headers, from NATS or HTTP, that Keel
// would otherwise ignore in silence: a multipart content type, or an unknown Keel- header.
func CheckPromptHeaders(headers map[string][]string) error {
	msg := Msg{Header: headers}
	if strings.HasPrefix(strings.ToLower(header(msg, "Content-Type")), "multipart/") {
		return errors.New(`the body is multipart; send text, or JSON such as {"text": "…", "attachments": [{"name": "…", "data": "<base64>"}]}`)
	}
	known := []string{idHeader, replyHeader, refusedHeader, triggerHeader, acceptedHeader, signatureHeader, chain.Header}
	if header(msg, "Keel-Run") != "" {
		known = append(known, "Keel-Run", "Keel-Session", TenantHeader, UserHeader) // A tool's call names its caller, and may be a prompt.
	}
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		is := func(other string) bool { return strings.EqualFold(name, other) }
		if strings.HasPrefix(strings.ToLower(name), "keel-") && !slices.ContainsFunc(known, is) {
			return fmt.Errorf(`a prompt has no header %q; put its fields in the body, as in {"text": "…", "session": "…", "id": "…"}`, text.Line(name, 80))
		}
	}
	return nil
}

// header reads a header as the CloudEvents binding has it: the name in any
// letter case, and the value percent-encoded.
func header(msg Msg, name string) string {
	for key, values := range msg.Header {
		if strings.EqualFold(key, name) && len(values) > 0 {
			if value, err := url.PathUnescape(values[0]); err == nil {
				return value
			}
			return values[0]
		}
	}
	return ""
}

// inboxMsg is the prompt on its session's own subject. One that is refused, or
// that no longer fits with its headers, goes without its body.
func (q Queued) inboxMsg(maxPayload int) *nats.Msg {
	const otherHeaders = 256
	msg := &nats.Msg{Subject: inboxSubject(q.Ref), Header: nats.Header{}, Data: q.body}
	for name, value := range map[string]string{
		idHeader: q.Prompt.ID, replyHeader: q.Reply, traceHeader: q.Prompt.TraceParent, refusedHeader: q.Refused,
	} {
		if value != "" {
			msg.Header.Set(name, url.PathEscape(value))
		}
	}
	if !q.Accepted.IsZero() {
		msg.Header.Set(acceptedHeader, q.Accepted.UTC().Format(time.RFC3339Nano))
	}
	if q.Prompt.Trigger != nil {
		cause, _ := json.Marshal(q.Prompt.Trigger) // Strings and a number always encode.
		msg.Header.Set(triggerHeader, url.PathEscape(string(cause)))
	}
	if q.Refused != "" {
		msg.Data = nil
	} else if msg.Size()+otherHeaders > maxPayload {
		q.Refused = fmt.Sprintf("the prompt has %d bytes, and with its headers must fit the server's limit of %d; send less", len(q.body), maxPayload)
		return q.inboxMsg(maxPayload)
	}
	if q.signingKey != nil {
		msg.Header.Set(signatureHeader, q.sign(q.signingKey, msg.Data))
	}
	return msg
}
