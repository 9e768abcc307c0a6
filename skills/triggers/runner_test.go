package triggers

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/skills"
)

func TestASaveIsNoticedWithoutPolling(t *testing.T) {
	w := setUp(t)
	root := filepath.Join(t.TempDir(), "not", "yet")
	registry := skills.NewRegistry(skills.RegistryOptions{})
	registry.SetPaths([]string{root})
	r, err := Start(w.ctx, Options{Bus: w.bus, Replicas: 1, Refresh: registry.Refresh, Folders: registry.WatchFolders})
	require.NoError(t, err)
	t.Cleanup(r.Stop)

	for _, save := range []struct{ folder, subject string }{{"a", "new"}, {"a", "edited"}, {"deep/down/b", "nested"}} {
		folder := filepath.Join(root, save.folder)
		require.NoError(t, os.MkdirAll(folder, 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(folder, "SKILL.md"), []byte("---\ndescription: d\ntrigger: {type: event, event: "+save.subject+"}\n---\nx"), 0o600))
		keeltest.Eventually(t, "the skill on "+save.subject, func() bool {
			skill, _ := registry.Snapshot().Get(filepath.Base(folder))
			return skill.Trigger.Event == save.subject
		})
	}
}

func TestATickBetweenASaveAndItsArmingFires(t *testing.T) {
	w := setUp(t)
	p := w.start()
	p.Checked(time.Now().Add(-2 * time.Hour))
	p.Set([]skills.Skill{{ID: "s", Path: "moved in", Trigger: skills.Trigger{Type: skills.TriggerSchedule, Cron: "@every 1h"}}}, nil)
	assert.Zero(t, w.await("s", func(t keel.Trigger) bool { return t.Fired+t.Filtered > 0 }).Filtered)
}

func TestASubjectIsStoredBeforeItsTriggerIsArmed(t *testing.T) {
	w := setUp(t)
	w.shop()
	p := w.start()
	p.Checked(time.Now().Add(-time.Second))
	saved := []skills.Skill{on("first", "a", skills.Trigger{}), on("second", "b", skills.Trigger{}),
		on("held", "shop.a", skills.Trigger{}), on("own", "keel.run.other.>", skills.Trigger{})}
	saved[1].Path = "moved in"
	p.captureAhead(definitions(saved, nil))
	assert.Equal(t, []string{"a", "b", "keel.events"}, w.info(bus.EventStream).Config.Subjects)

	w.start(saved[0])
	w.publish("b", "1")
	p.Set(saved, nil)
	assert.EqualValues(t, 1, w.seen("second", 1).Fired)
}
