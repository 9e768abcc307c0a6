package events

// Repair belongs to a [Failure] that may be due to the conversation. It says what the
// provider refused, and how the next attempt differs. Sizes are in estimated tokens.
type Repair struct {
	// Action is what the next attempt changes. It is empty if nothing is left to try, and
	// the step's compactions are then undone, since they did not help.
	Action RepairAction `json:"action,omitempty"`
	// Limit is a size for [RepairShrink] and [RepairPad], and a number of messages for [RepairHalve].
	Limit int `json:"limit,omitempty"`
	// Size is that of the request, and Summary says that it asked for a summary.
	Size    int  `json:"size"`
	Summary bool `json:"summary,omitempty"`
	// Window is the model's context_window.
	Window int `json:"window"`
	// MaxTokens and MaxBytes are the limit that the provider named, and Tokens is its
	// count of the request. Each is 0 if it gave none.
	MaxTokens int `json:"max_tokens,omitempty"`
	MaxBytes  int `json:"max_bytes,omitempty"`
	Tokens    int `json:"tokens,omitempty"`
}

// RepairAction is a change to a request that was refused. Later versions may add to these.
type RepairAction string

// The repairs, from the mildest to the most drastic.
const (
	// RepairProbe sends the request without the history, to learn whether that is the cause.
	RepairProbe RepairAction = "probe"
	// RepairResend sends the request again as it was, to learn whether the refusal repeats.
	RepairResend RepairAction = "resend"
	// RepairPlain leaves out reasoning, and all attachments but the prompt's.
	RepairPlain RepairAction = "plain"
	// RepairPad sends the probe filled up to the refused size, to learn whether that is the cause.
	RepairPad RepairAction = "pad"
	// RepairShrink compacts the conversation to a size.
	RepairShrink RepairAction = "shrink"
	// RepairHalve compacts the conversation to a number of messages.
	RepairHalve RepairAction = "halve"
	// RepairTrim compacts with no summary, since the request for one is refused too.
	RepairTrim RepairAction = "trim"
	// RepairDrop hides all that can be hidden, and the recap too.
	RepairDrop RepairAction = "drop"
)

// FaultProbe is the Fault of a probe that the provider accepted. Its answer is discarded.
const FaultProbe = "probe"

// Learned is what repairs have shown that one model takes of a session. It applies for as
// long as the model has the same context_window.
type Learned struct {
	// Model is its "provider/id", and Window its context_window.
	Model  string `json:"model"`
	Window int    `json:"window"`
	// Tokens is the estimated size above which a request is compacted, or 0.
	Tokens int `json:"tokens,omitempty"`
	// Intact, if set, is how many of the latest messages keep their attachments and reasoning.
	Intact *int `json:"intact,omitempty"`
}
