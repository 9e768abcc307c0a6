package aisdk

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// chunk is one event of the stream. Its Type says which fields it has.
type chunk struct {
	Type string `json:"type"`

	MessageID    string    `json:"messageId,omitempty"`
	Metadata     *metadata `json:"messageMetadata,omitempty"`
	FinishReason string    `json:"finishReason,omitempty"`
	Reason       string    `json:"reason,omitempty"`
	ErrorText    string    `json:"errorText,omitempty"`

	ID    string `json:"id,omitempty"`
	Delta string `json:"delta,omitempty"`

	ToolCallID       string          `json:"toolCallId,omitempty"`
	ToolName         string          `json:"toolName,omitempty"`
	ApprovalID       string          `json:"approvalId,omitempty"`
	Input            json.RawMessage `json:"input,omitempty"`
	Output           json.RawMessage `json:"output,omitempty"`
	Dynamic          bool            `json:"dynamic,omitempty"`
	ProviderExecuted bool            `json:"providerExecuted,omitempty"`
}

// metadata is a message's. The client merges each into what it has.
type metadata struct {
	Status events.Status   `json:"status"`
	Usage  *usage          `json:"usage,omitempty"`
	Result json.RawMessage `json:"result,omitempty"`
}

type usage struct {
	InputTokens       int `json:"inputTokens"`
	OutputTokens      int `json:"outputTokens"`
	TotalTokens       int `json:"totalTokens"`
	CachedInputTokens int `json:"cachedInputTokens"`
}

// message writes a run as the chunks of one assistant's message.
type message struct {
	stream httpapi.Stream
	run    string
	// replayed is the run's last event when the request came. An attempt that began before it is over.
	replayed int
	// held is text whose attempt is over. The next update says whether it stands.
	held []doors.Update
	// waiting says that the stream is open for an approval that only someone else can give.
	waiting bool

	// inStep says that this stream has begun a step and not finished it, and stepHasText that it has sent text or reasoning in it.
	inStep, stepHasText bool
	// openKind is "text" or "reasoning" while such a part is open. parts counts them, which gives each its id.
	openKind string
	parts    int
	// calls is the tool parts of the latest step, as the page has them.
	calls []*part
}

func openMessage(w http.ResponseWriter, r *http.Request, run string) *message {
	doors.Announce(w, run)
	w.Header().Set("X-Vercel-Ai-Ui-Message-Stream", "v1")
	return &message{stream: httpapi.OpenStream(w, r), run: run}
}

func (m *message) close() {
	m.stream.SendText("[DONE]")
	m.stream.Close()
}

func (m *message) send(c chunk) { m.stream.Send("", c) }

// begin starts a new message, for a run whose log has reached an event.
func (m *message) begin(replayed int) {
	m.replayed = replayed
	m.send(chunk{Type: "start", MessageID: m.run, Metadata: &metadata{Status: events.StatusRunning}})
}

// continueFrom goes on with a message that the page has.
func (m *message) continueFrom(sent uiMessage) {
	for _, p := range sent.lastStep() {
		if p.ToolCallID != "" {
			m.calls = append(m.calls, &p)
		}
	}
	m.send(chunk{Type: "start", MessageID: sent.ID, Metadata: &metadata{Status: events.StatusRunning}})
}

// follow streams the run until it ends, or waits for the page. The client takes a
// stream that just stops for a whole answer, so every other way out sends an error.
func (m *message) follow(ctx context.Context, from doors.From) {
	c := httpapi.ClientOf(ctx)
	for u, err := range doors.Follow(ctx, c, m.run, from) {
		if err != nil {
			_, why := httpapi.Explain(ctx, err)
			m.send(chunk{Type: "error", ErrorText: why})
			return
		}
		m.add(u)
		if u.Kind == doors.Paused && mayAnswer(c, u.Waits) {
			m.pause(u.Waits)
			return
		}
	}
}

func (m *message) add(u doors.Update) {
	isText := u.Kind == doors.Text || u.Kind == doors.Reasoning
	switch {
	case u.Kind == doors.Void:
		m.void()
		return
	case isText && (u.Logged || u.At < m.replayed):
		m.held = append(m.held, u)
		return
	}
	for _, held := range m.held {
		m.write(held)
	}
	m.held = nil
	m.setWaiting(u.Kind == doors.Paused)
	switch u.Kind {
	case doors.Text, doors.Reasoning:
		m.write(u)
	case doors.Step:
		m.nextStep()
	case doors.Called:
		m.called(u.Call)
	case doors.Returned:
		m.returned(u.Call)
	case doors.Ended:
		m.end(u.End, u.Cut())
	}
}

func (m *message) setWaiting(waiting bool) {
	if waiting == m.waiting {
		return
	}
	m.waiting = waiting
	status := events.StatusRunning
	if waiting {
		status = events.StatusWaiting
	}
	m.send(chunk{Type: "message-metadata", Metadata: &metadata{Status: status}})
}

func (m *message) write(u doors.Update) {
	kind := "text"
	if u.Kind == doors.Reasoning {
		kind = "reasoning"
	}
	if kind != m.openKind {
		m.endText()
		m.openKind, m.stepHasText = kind, true
		m.parts++
		m.send(chunk{Type: kind + "-start", ID: strconv.Itoa(m.parts)})
	}
	m.send(chunk{Type: kind + "-delta", ID: strconv.Itoa(m.parts), Delta: u.Text})
}

func (m *message) endText() {
	if m.openKind != "" {
		m.send(chunk{Type: m.openKind + "-end", ID: strconv.Itoa(m.parts)})
		m.openKind = ""
	}
}

// void takes back the step's text. A request does not say which version of the SDK sent it, and need not: 7 drops
// the text, and 6, which cannot, fails on a chunk that it does not know. Its error quotes the chunk, and so the reason.
// A replay holds void text back, so that 6 can always resume.
func (m *message) void() {
	m.held = nil
	if m.stepHasText {
		m.send(chunk{Type: "reset-step", Reason: "the model began its answer again, and the run goes on; call resumeStream()"})
		m.stepHasText, m.openKind = false, ""
	}
}

func (m *message) nextStep() {
	m.closeCalls()
	m.finishStep()
	m.send(chunk{Type: "start-step"})
	m.inStep, m.stepHasText, m.calls = true, false, nil
}

func (m *message) finishStep() {
	m.endText()
	if m.inStep {
		m.send(chunk{Type: "finish-step"})
		m.inStep = false
	}
}

// pause asks the page for what the run waits for, and ends the stream.
func (m *message) pause(waits []doors.Wait) {
	m.ask(waits)
	m.finishStep()
	m.send(chunk{Type: "finish", FinishReason: "tool-calls", Metadata: &metadata{Status: events.StatusWaiting}})
}

func (m *message) end(end events.RunEnded, cut events.Finish) {
	if len(m.calls) > 0 {
		m.nextStep() // While its answers are in the last step, a page sends them again and again.
	}
	m.finishStep()
	spent := usage{InputTokens: end.Usage.Input, OutputTokens: end.Usage.Output, TotalTokens: end.Usage.Input + end.Usage.Output, CachedInputTokens: end.Usage.Cached}
	m.send(chunk{Type: "message-metadata", Metadata: &metadata{Status: end.Status, Usage: &spent, Result: parsable(end.Result)}})
	switch {
	case end.Status == events.StatusCancelled:
		m.send(chunk{Type: "abort", Reason: "the run was cancelled"})
	case cut == events.FinishLength:
		m.send(chunk{Type: "finish", FinishReason: "length"})
	case cut == events.FinishFiltered:
		m.send(chunk{Type: "finish", FinishReason: "content-filter"})
	case end.Status != events.StatusCompleted:
		m.send(chunk{Type: "error", ErrorText: doors.Failure(end)})
	default:
		m.send(chunk{Type: "finish", FinishReason: "stop"})
	}
}
