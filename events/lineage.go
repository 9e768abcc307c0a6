package events

// Lineage names the earlier runs whose calls a run might make a second time. A fork
// or a retry has it, and passes it on to its sub-agents and to its own retry.
type Lineage struct {
	// ForkOf is the run that was forked. Calls that are not idempotent wait for
	// approval, unless Live is set.
	ForkOf string `json:"fork_of,omitempty"`
	Live   bool   `json:"live,omitempty"`
	// Unfinished is the sub-agents' runs that did not complete before a retry. The model
	// was not told of their calls, so one that repeats any waits for approval.
	Unfinished []string `json:"unfinished,omitempty"`
}
