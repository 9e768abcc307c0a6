package triggers

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

func TestAnUnreadableRecordComesBackPausedAndAtItsPosition(t *testing.T) {
	w := setUp(t)
	w.shop()
	w.publish("shop.a", "0")
	all := []skills.Skill{on("busy", "shop.a", skills.Trigger{}), on("idle", "shop.b", skills.Trigger{})}
	w.publish("shop.b", "0")
	p := w.start(all...)
	w.publish("shop.a", "1")
	w.seen("busy", 1)
	p.Stop()
	w.publish("shop.a", "2")
	w.publish("shop.b", "2")
	for _, skill := range all {
		_, err := w.js.Publish(w.ctx, "$KV.KEEL_TRIGGERS."+kv.TriggerName(skill.ID), []byte("corrupt"))
		require.NoError(t, err)
	}

	w.start(all...)
	for _, skill := range all {
		status := w.await(skill.ID, func(t keel.Trigger) bool { return t.Running })
		require.True(t, status.Paused)
		assert.Contains(t, status.LastError, "unreadable")
		require.NoError(t, w.client.ResumeTrigger(w.ctx, skill.ID))
	}
	w.seen("busy", 1)
	w.seen("idle", 1)
	assert.Equal(t, []string{"1", "2"}, w.data("busy"))
	assert.Equal(t, []string{"2"}, w.data("idle"))
}
