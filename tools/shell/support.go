package shell

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/proctree"
)

// support says why this machine lacks each part of the sandbox. A part that it has is nil.
type support struct{ sandbox, walls, servers, namespaces, sockets error }

var machine = sync.OnceValue(func() support {
	if err := proctree.CanSandbox(); err != nil {
		return support{sandbox: err}
	}
	return support{
		walls: proctree.CanWall(), servers: proctree.CanWallServers(),
		namespaces: proctree.CanIsolate(), sockets: proctree.CanLimitSockets(),
	}
})

// gap says how a command could raise its agent's rights here, and why. Both are empty if it could not.
func (m support) gap(network bool) (risk string, cause error) {
	switch {
	case m.sandbox != nil:
		return "this machine has no sandbox, so the command can do all that the runtime's user can, such as read .env and change the config", m.sandbox
	case m.walls != nil:
		return "this machine's sandbox cannot keep the command from reading and changing .env, the config, skills and the store, where those are in its folders", m.walls
	case network && m.servers != nil:
		return "this machine's sandbox cannot keep the command from Keel's own ports", m.servers
	case m.namespaces != nil && m.sockets != nil && slices.ContainsFunc(systemSockets(), exists):
		return "this machine's sandbox cannot keep the command from services, such as Docker or systemd, that would run programs outside it", m.namespaces
	}
	return "", nil
}

func wantsSandbox(spec events.ExecSpec) bool { return spec.Sandbox == nil || *spec.Sandbox }

// approvalReason is "" if the command's walls hold, or its agent does without them.
func approvalReason(spec events.ExecSpec) string {
	if !wantsSandbox(spec) {
		return ""
	}
	risk, _ := machine().gap(spec.Network)
	return risk
}

// guarded is a tool that starts commands.
type guarded struct{ tools.Tool }

func (guarded) ApprovalReason(_ context.Context, call tools.Call) string {
	return approvalReason(call.Spec.Exec)
}

// Sandbox says what this machine's sandbox lacks for an agent's commands, or returns nil.
func Sandbox(spec events.ExecSpec) error {
	if !wantsSandbox(spec) {
		return nil
	}
	risk, cause := machine().gap(spec.Network)
	if cause != nil {
		cause = fmt.Errorf("each command waits for a person's approval, unless its agent's exec says `sandbox: false`, because %s: %w", risk, cause)
	}
	if machine().sandbox != nil {
		return cause
	}
	return errors.Join(cause, proctree.CanLimitSignals())
}
