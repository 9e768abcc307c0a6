package loop

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/skills"
)

func TestASubagentsTaskMatchesNoHiddenSkill(t *testing.T) {
	registry := skills.NewRegistry(skills.RegistryOptions{})
	for id, pattern := range map[string]string{"hidden": "ship it", "shown": "ship"} {
		require.NoError(t, registry.Add(skills.Skill{
			ID: id, Description: "Ships.", DisableModelInvocation: id == "hidden",
			Trigger: skills.Trigger{Type: skills.TriggerIntent, Patterns: []string{pattern}},
		}))
	}
	for want, parent := range map[string]*events.Parent{"hidden": nil, "shown": {CallID: "task", Depth: 1}} {
		var s State
		s.Apply(s.Next(events.RunStarted{Input: "Ship it", Parent: parent}, time.Time{}))
		plan := NewSkillPlan(&s, registry.Snapshot(), &PinnedAgent{}, func(string) bool { return true })
		require.NotNil(t, plan.Matched)
		assert.Equal(t, want, plan.Matched.ID)
		assert.Equal(t, parent == nil, slices.Contains(plan.Indexed.Enabled, "hidden"))
	}
}
