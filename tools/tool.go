package tools

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/keel-agents/keel/events"
)

// ErrNotBegun says, wrapped in a tool's error, that the call had no effect. A
// timeout then counts as an error, and not as an unknown outcome.
var ErrNotBegun = errors.New("the call did not begin")

// ErrOutcomeUnknown says, wrapped in a tool's error, that the call began and its
// end was not seen, as when a connection is cut. Unless the tool is idempotent,
// its status is then unknown.
var ErrOutcomeUnknown = errors.New("the call was cut short")

// ErrNobodyToAsk is why a tool cannot ask a question in a run that lacks ask_user.
var ErrNobodyToAsk = errors.New("the tool asks the user a question, and this run has nobody to ask; to allow that, name ask_user in the agent's permissions")

// Tool is something that a model can call. It must be safe for concurrent use.
type Tool interface {
	// Spec describes the tool to the model and to the runtime. It must always return the same.
	Spec() events.ToolSpec
	// Call runs the tool. An error is shown to the model in place of a result.
	// The context ends at the tool's timeout, or on a cancel.
	Call(ctx context.Context, call Call) (Result, error)
}

// Guarded is implemented by a tool of which some calls need a person's approval, whatever the agent's
// permissions say.
type Guarded interface {
	// ApprovalReason returns what a person must be told before the call runs, or "" if it needs no approval.
	// It must have no side effects, and runs on the tool's host. It is called again just before the call,
	// which runs only if the reason is still the one that the person approved.
	ApprovalReason(ctx context.Context, call Call) string
}

// Result is what a call gives back.
type Result struct {
	// Output is the text for the model.
	Output string
	// Attachments are images for a model that can see.
	Attachments []events.Attachment
	// State is a JSON merge patch on the session's state.
	State json.RawMessage
	// Question, in place of all those, asks a person. The call waits and holds nothing. The tool is
	// then called again, perhaps in another process, with Resume and the answer. Resume must not be
	// empty, and is logged. In a run that lacks ask_user, the call fails with [ErrNobodyToAsk].
	Question *events.Question
	Resume   string
}

// Call is one use of a tool.
type Call struct {
	// Ref is the run. Its Tenant and User are the caller's, and are empty if it has none.
	events.Ref
	// ID is unique in the run.
	ID string
	// Name is the tool's.
	Name string
	// Arguments is a JSON object that is valid against the tool's schema.
	Arguments json.RawMessage
	// State is the session's state, a JSON object, or nil if it has none.
	State json.RawMessage
	// Workspace is the absolute path of the session's folder, or "" if the agent
	// has none. It exists if the tool is OnHost.
	Workspace string
	// Spec is the agent as the run pinned it. Output past its MaxToolOutput is cut.
	Spec events.AgentSpec
	// TraceParent is the W3C header to send with the call's requests, or "" outside a trace.
	TraceParent string
	// Approved means that the tool, as a [Guarded] one, asked for approval of this call, and that a person
	// gave it. An approval that the agent's permissions asked for does not set it.
	Approved bool

	// ResultURL and ResultSubject are where an async tool's job posts its result. Either is a credential for
	// this one call, so do not log it. ResultURL is empty if the process has no public URL.
	ResultURL, ResultSubject string `json:"-"`
	// Resume and Answer are set when the tool is called again after a [Result] with a question.
	Resume string
	Answer events.AnswerGiven
	// Ask asks a person and waits, with the tool's timeout paused. It is set only for the tools of MCP
	// servers, some of which keep a call open while they ask, and only in a run that has ask_user.
	Ask func(context.Context, events.Question) (events.AnswerGiven, error) `json:"-"`
}

// IdempotencyKey returns a key that is the same on every attempt of one call, and differs between calls. Pass
// it to a service that drops duplicate requests.
func (c Call) IdempotencyKey() string { return c.Run + ":" + c.ID }

// Middleware watches or changes tool calls. Either function may be nil.
type Middleware struct {
	// Rewrite returns the arguments to use in place of the model's, or an error
	// that denies the call. It runs before they are validated, bound and shown for
	// approval, in a process with the agents role, and again after a crash.
	Rewrite func(ctx context.Context, call Call) (json.RawMessage, error)
	// Wrap runs around one attempt, in the process that runs the tool. It cannot
	// change the arguments, which a person may have approved.
	Wrap func(ctx context.Context, call Call, next func(context.Context) (Result, error)) (Result, error)
}
