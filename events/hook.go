package events

// HookResult is written when a program's hooks have decided a run's answer: before the first step
// if one answered the prompt itself, or after an [LLMResponse] that is Withheld.
type HookResult struct {
	Verdict HookVerdict `json:"verdict"`
	// Text is the answer as the hooks left it. It is empty if they refused.
	Text string `json:"text,omitempty"`
	// Reason says why they refused.
	Reason string `json:"reason,omitempty"`
	// Spec is the hash of the run's [AgentSpec], if the run has no step to name it.
	Spec string `json:"spec,omitempty"`
	// Agent is what Spec is the hash of. It is not in the log: a recording adds it.
	Agent *AgentSpec `json:"agent,omitempty"`
}

// Type implements [Data].
func (HookResult) Type() Type { return TypeHookResult }

// HookVerdict is what hooks made of a run's answer.
type HookVerdict string

// The verdicts of a [HookResult].
const (
	// HookAnswered means that a hook answered the prompt, and no model is called.
	HookAnswered HookVerdict = "answered"
	// HookAccepted means that the model's answer passed unchanged.
	HookAccepted HookVerdict = "accepted"
	// HookReplaced means that a hook changed the model's answer. The log does not have the original.
	HookReplaced HookVerdict = "replaced"
	// HookRefused means that the run has no answer, and ends with an error from [SourceHook].
	HookRefused HookVerdict = "refused"
)
