package host

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/skills/triggers"
)

func (h *Host) startTriggers(ctx context.Context) (err error) {
	if !h.opts.has(RoleTriggers) {
		return nil
	}
	h.armed.Lock() // The runner may ask for a refresh before it is assigned.
	h.triggers, err = triggers.Start(context.WithoutCancel(ctx), triggers.Options{
		Bus: h.bus, Replicas: h.opts.Replicas, Logger: h.log, Deliver: h.worker.Deliver, CanRun: h.canRun,
		Folders: h.skills.Folders, Refresh: func() { h.reload(); h.rearm() },
	})
	h.armed.Unlock()
	h.rearm()
	return err
}

// canRun says why a trigger's agent cannot run its skill. Of another process's agent, only the name is known.
func (h *Host) canRun(ctx context.Context, agent, skill string) error {
	for _, declared := range h.assembly().Declared() {
		if declared.Name != agent {
			continue
		}
		if !declared.Permissions.Skills.Allows(skill) {
			return fmt.Errorf("the agent %q may not use the skill; add it to permissions.skills", agent)
		}
		return nil
	}
	live, err := h.client.Agents(ctx)
	if err == nil && !slices.ContainsFunc(live, func(a keel.Agent) bool { return a.Name == agent }) {
		return fmt.Errorf("no process has the agent %q; correct the trigger's agent, or start one that has it", agent)
	}
	return err
}

// rearm reads the skills, and brings the triggers in step with them and with the config
// in force. It holds no lock that a trigger needs to finish what it is delivering.
func (h *Host) rearm() {
	h.armed.Lock()
	defer h.armed.Unlock()
	began := time.Now()
	h.skills.Refresh()
	if h.triggers == nil {
		return
	}
	inForce, index := h.assembly(), h.skills.Snapshot()
	var waitOn []string
	for _, agent := range inForce.Declared() {
		waitOn = append(waitOn, agent.WaitOn...)
	}
	if index != h.armed.index || !slices.Equal(waitOn, h.armed.waitOn) {
		h.armed.index, h.armed.waitOn = index, waitOn
		inForce.WarnOfTriggers(h.log, index)
		h.triggers.Set(index.Find(skills.Query{}), waitOn)
	}
	h.triggers.Checked(began)
}
