package loop

import (
	"encoding/json"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
)

// Input is what a worker knows that the log does not. The time and the outcome of all I/O
// come in here, which keeps [Decide] pure. A worker keeps one Input for a delivery, and
// fills in a field when a decision asks for it.
type Input struct {
	Now time.Time
	// Handoff is the number of the delivered event, and Claim identifies this delivery of it.
	Handoff int
	Claim   events.Claim
	// HasRewriter says that the worker has middleware that rewrites arguments.
	HasRewriter bool
	// HasAnswerHook and HasCheckHook say that it has a hook that answers prompts, or checks answers.
	HasAnswerHook, HasCheckHook bool
	// HasQuotas says that a quota of tokens or dollars applies to the run, and Quota answers [CheckQuota].
	HasQuotas bool
	Quota     *QuotaCheck

	// Agent answers [LoadAgent]. If the agent cannot be had, AgentErr says why instead.
	Agent    *PinnedAgent
	AgentErr error
	// History answers [LoadHistory].
	History *events.View
	// Instructions answers [ReadInstructions]. It points to "" if there are none.
	Instructions *string
	// Notes comes with Instructions, and is the user's notes as the model is shown them.
	Notes string
	// SkillPlan answers [PlanSkills], and SkillResult answers [UseSkillTool].
	SkillPlan   *SkillPlan
	SkillResult *SkillResult
	// Rewritten answers [RewriteArguments].
	Rewritten *events.ToolRewritten
	// ApprovalWarnings answers [FindApprovalWarnings].
	ApprovalWarnings *ApprovalWarnings
	// WatchCheck answers [CheckWatches].
	WatchCheck WatchCheck
	// Steering answers [ReadSteering], and JoinedEnd answers [ReadJoinedEnd].
	Steering  *Steering
	JoinedEnd *events.RunEnded
	// Recorded answers [FindRecorded].
	Recorded *RecordedResult
	// Reservation answers [ReserveRate].
	Reservation *Reservation
	// Outcome answers [CallModel].
	Outcome *ModelOutcome
	// Partial answers [LoadPartial].
	Partial *Partial
	// HookOutcome answers [AnswerPrompt] and [CheckAnswer].
	HookOutcome *HookOutcome
}

// ApprovalWarnings is what a person must be told before a call runs. With no texts it may run unasked.
type ApprovalWarnings struct {
	CallID string
	Texts  []string
}

// Reservation is the time from which a rate limit allows one model call.
type Reservation struct {
	For ReserveRate
	At  time.Time
}

// Partial is the text that a model call streamed before it was cut off. It may be empty.
type Partial struct {
	For  LoadPartial
	Text string
	// Usage is [CancelledUsage].
	Usage events.Usage
}

// ModelOutcome is how a model call ended. Response has the usage even if Err is set.
type ModelOutcome struct {
	Call     CallModel
	Response events.LLMResponse
	Err      error

	// predatesRepairs marks a failure from a log that was written before there were repairs.
	predatesRepairs bool
}

// HookOutcome is what hooks made of a prompt or an answer. It is empty if none answered the prompt.
type HookOutcome struct {
	// For is the check that it answers, if any, and Original the model's text that was checked.
	For      CheckAnswer
	Original string
	// Text is the answer as they left it, unless Refused says why there is none.
	Text, Refused string
}

// A Decision is the next thing for a worker to do. It is one of the types below.
type Decision interface{ isDecision() }

// Append adds an event to the log, on condition that the log has not grown since the state
// was folded. Either way the worker then brings its state up to date, and asks again.
type Append struct{ Data events.Data }

// LoadAgent asks for the pinned agent with a hash. If that is empty, it asks for the run's
// agent as the config has it now, which the first step will pin.
type LoadAgent struct{ Hash string }

// LoadHistory asks for the session as it was before the run.
type LoadHistory struct{}

// LoadPartial asks for the text of the chunks that follow the event with a number.
type LoadPartial struct{ Follows int }

// ReadInstructions asks for the AGENTS.md of the run's workspace, and for its user's notes.
type ReadInstructions struct{}

// PlanSkills asks for [NewSkillPlan] of the skills that are on disk now.
type PlanSkills struct{}

// UseSkillTool asks for the result of a call of list_skills or load_skill.
type UseSkillTool struct {
	Call events.ToolCall
	// Enabled is the ids of the skills that the run may use, sorted.
	Enabled []string
	// Access is what load_skill holds a skill's declared permissions against.
	Access skills.Access
	// MaxBytes bounds the output.
	MaxBytes int
}

// RewriteArguments asks for a call's arguments as middleware leaves them.
type RewriteArguments struct{ Call events.ToolCall }

// FindApprovalWarnings asks for the reasons to have a person approve a call that the agent's rules
// cannot give, since only the tool's host or another run's log knows them.
type FindApprovalWarnings struct {
	// ToolCall is the call as the model made it, and Final the arguments that the tool would get.
	events.ToolCall
	Final json.RawMessage
	// ForkOf, if set, is a run to search for the same call: see [EarlierCalls.ForkWarning].
	ForkOf string
	// Unfinished is more runs to search: see [EarlierCalls.RetryWarning].
	Unfinished []string
	// Guarded says that the tool itself is to be asked.
	Guarded bool
	// Corrected says that the arguments are a person's, and not yet in the log.
	Corrected bool
	// Since is when the model made the call.
	Since time.Time
}

// ReserveRate asks for the next free time under the rate limit of a model's provider.
type ReserveRate struct {
	Model events.ModelSpec
	// follows is the number of the log's last event. A reservation is void once the log has grown.
	follows int
}

// CallModel asks for one attempt at a model call, which the log's last event has claimed.
// It is the step's own call, one for the summary that a compaction needs, or a repair's probe.
type CallModel struct {
	Model   events.ModelSpec
	Request providers.Request
	// Attempt counts the step's attempts from 1, and Work identifies this one in the run.
	Attempt int
	Work    Work
	// Withhold says that hooks must check the answer. The worker publishes no chunks, and stores
	// the text under Work.Attempt before it returns the outcome.
	Withhold bool

	// follows is the number of the log's last event. An outcome is void once the log has grown.
	follows int
	// compaction is the event that a summary will complete, and summaryTokens the most of it that is kept.
	compaction    *events.ContextCompacted
	summaryTokens int
	probe         bool
}

// IsInternal reports whether the call is for a summary or a probe, whose text is no answer to the user.
func (c CallModel) IsInternal() bool { return c.compaction != nil || c.probe }

// AnswerPrompt asks whether a hook answers the run's prompt.
type AnswerPrompt struct{}

// CheckAnswer asks what hooks make of the text that was stored for a model call.
type CheckAnswer struct {
	// Attempt is the number of the event that began that call.
	Attempt int
}

// CallTool asks the holder of a tool.call to run the tool. Only [DecideCall] returns it.
type CallTool struct{ call call }

// Park ends a delivery whose run waits. The worker first makes sure of all that will bring
// the run back. Any of it may be in place already.
type Park struct {
	Timers  []Timer
	Waits   []Wait
	Watches []Watch
	// Children is the first events of the sub-agents' runs to start, or to cancel. The worker
	// gives each the session's state, which the loop may not have loaded.
	Children []events.Event
}

// Timer is when to call [DecideTimer] for the event with a number.
type Timer struct {
	Number int
	At     time.Time
}

// Wait is an open call of wait_for_event.
type Wait struct {
	Run, CallID     string
	Subject, Filter string
	// Since is the time of the oldest event that can end the wait. Until, unless it is zero, is that of the newest.
	Since, Until time.Time
	// Requires is nil unless wait_on has a filter for the subject.
	Requires *events.WaitCondition
}

// TakeTicket ends a delivery whose run needs one of its agent's max_running slots. The worker
// queues a ticket, whose delivery goes to [DecideTicket].
type TakeTicket struct {
	// After is the number of the event at which the run released its last slot, or 0.
	// With it, a repeated decision takes no second ticket.
	After int
}

// HoldTicket keeps a ticket unacknowledged, and so its slot taken, while the run works.
type HoldTicket struct{}

// Finish ends a delivery whose run has ended. The worker replies, and moves the session on.
type Finish struct {
	// HadWaits says that calls of wait_for_event may have left something in the store.
	HadWaits bool
	// Timer is the one that a cancel cut short, if any. It may hold a reservation under a rate limit.
	Timer events.TimerSet
}

// Ack ends a delivery that has nothing more to do.
type Ack struct{}

// Yield ends a delivery without acknowledging it, since a later delivery of the same message
// has taken over. An acknowledgement would strand the run if that one's worker died.
type Yield struct{}

// Refuse turns down a request to cancel a run, or to approve, deny or answer a call.
type Refuse struct {
	Reason Refusal
	// Pending is the calls that wait for such a request.
	Pending []string
	// Detail says what is wrong with an answer that is [Unfit].
	Detail string
}

// Refusal is why a request is refused.
type Refusal string

// The values of [Refuse.Reason].
const (
	RunEnded       Refusal = "the run has ended"
	NoneWaiting    Refusal = "no call waits for that"
	SeveralWaiting Refusal = "several calls are waiting"
	NoSuchCall     Refusal = "the run has no such call"
	Unfit          Refusal = "the answer does not fit the question"
	BadCorrection  Refusal = "the arguments are refused, and the call still waits"
	NotWaiting     Refusal = "it was answered already, has expired or been withdrawn, or needed none"
)

func (Append) isDecision()               {}
func (LoadAgent) isDecision()            {}
func (LoadHistory) isDecision()          {}
func (LoadPartial) isDecision()          {}
func (ReadInstructions) isDecision()     {}
func (PlanSkills) isDecision()           {}
func (UseSkillTool) isDecision()         {}
func (RewriteArguments) isDecision()     {}
func (FindApprovalWarnings) isDecision() {}
func (ReserveRate) isDecision()          {}
func (CallModel) isDecision()            {}
func (AnswerPrompt) isDecision()         {}
func (CheckAnswer) isDecision()          {}
func (CallTool) isDecision()             {}
func (Park) isDecision()                 {}
func (TakeTicket) isDecision()           {}
func (HoldTicket) isDecision()           {}
func (Finish) isDecision()               {}
func (Ack) isDecision()                  {}
func (Yield) isDecision()                {}
func (Refuse) isDecision()               {}
