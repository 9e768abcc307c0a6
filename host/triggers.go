package host

import (
	"context"
	"slices"

	"github.com/keel-agents/keel/internal/assemble"
	"github.com/keel-agents/keel/internal/triggers"
	"github.com/keel-agents/keel/skills"
)

func (h *Host) startTriggers(ctx context.Context) (err error) {
	if h.opts.has(RoleTriggers) {
		h.triggers, err = triggers.Start(context.WithoutCancel(ctx), triggers.Options{
			Bus: h.bus, Replicas: h.opts.Replicas, Logger: h.log, Deliver: h.worker.Deliver,
		})
		h.setTriggers(h.inForce)
	}
	return err
}

// rearm holds no lock that a trigger needs to finish what it is delivering.
func (h *Host) rearm() {
	h.armed.Lock()
	defer h.armed.Unlock()
	h.setTriggers(h.assembly())
}

func (h *Host) setTriggers(inForce assemble.Assembly) {
	if h.triggers == nil {
		return
	}
	index := h.skills.Snapshot()
	var waitOn []string
	for _, agent := range inForce.Declared() {
		waitOn = append(waitOn, agent.WaitOn...)
	}
	if index != h.armed.index || !slices.Equal(waitOn, h.armed.waitOn) {
		h.armed.index, h.armed.waitOn = index, waitOn
		inForce.WarnOfTriggers(h.log, index)
		h.triggers.Set(index.Find(skills.Query{}), waitOn)
	}
}
