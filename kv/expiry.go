package kv

import (
	"context"

	"github.com/keel-agents/keel/events"
)

// EraseSessionAsOf removes a session as it stood at a head, and spares whatever came since.
// Its prompts go first, since only the head says that they have run.
func (s *Store) EraseSessionAsOf(ctx context.Context, ref events.Ref, head Head) error {
	if err := s.bus.Inbox.EraseUpTo(ctx, ref, head.PromptSeq); err != nil {
		return err
	}
	return s.bus.PurgeBefore(ctx, sessions.stream(), sessions.subject(sessionKey(ref, ">").name), head.revision+1)
}
