package compat

import (
	"archive/zip"
	"bytes"
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

func TestWhatEachFormatStoredOpensWhole(t *testing.T) {
	paths, _ := filepath.Glob("testdata/store-*.zip")
	require.NotEmpty(t, paths)
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			archive, err := zip.OpenReader(path)
			require.NoError(t, err)
			defer archive.Close()
			read := func(t *testing.T, name string) *bytes.Reader {
				data, err := fs.ReadFile(archive, name)
				require.NoError(t, err)
				return bytes.NewReader(data)
			}
			t.Run("store", func(t *testing.T) {
				dir := t.TempDir()
				require.NoError(t, os.CopyFS(dir, archive))
				goOn(t, filepath.Join(dir, "store"))
			})
			t.Run("store, once it is sealed", func(t *testing.T) {
				dir := t.TempDir()
				require.NoError(t, os.CopyFS(dir, archive))
				store := filepath.Join(dir, "store")
				h := hosttest.Start(t, sealingShop(t, store))
				keeltest.Collect(t, h.Client().Follow(keeltest.Context(t), events.RefOf("default", "queued", "queued").Run))
				awaitTurns(t, h.Client(), "queued", 1)
				keeltest.AwaitSealed(t, h.Conn())
				require.NoError(t, h.Close())
				assert.Equal(t, [2]string{fmt.Sprint(bus.Format), fmt.Sprint(bus.Format)}, marksOf(t, store))
				goOn(t, store)
			})
			t.Run("backup", func(t *testing.T) {
				dir, files := t.TempDir(), t.TempDir()
				require.NoError(t, os.CopyFS(files, archive))
				out, code := kctl(t, "restore", "--data", dir, filepath.Join(files, "keel.backup"))
				require.Zero(t, code, out)
				goOn(t, dir)
			})
			t.Run("saved run", func(t *testing.T) {
				recording, err := keel.ReadRecording(read(t, "run.jsonl"))
				require.NoError(t, err)
				require.NoError(t, recording.Verify())
				assert.Equal(t, "Done: refunded 80", output(t, recording))
			})
			t.Run("session export", func(t *testing.T) {
				h := hosttest.Start(t, shop(""))
				_, err := h.Client().ImportSession(t.Context(), read(t, "session.json"), "default", "chat")
				require.NoError(t, err)
				checkChat(t, h.Client())
				assert.Contains(t, output(t, hosttest.Run(t, h, "", keel.Prompt{Text: "six", Session: "chat"})), "five six")
			})
		})
	}
}

func TestAClientLeavesAnOldStoreInItsFormat(t *testing.T) {
	archive, err := zip.OpenReader("testdata/store-1.zip")
	require.NoError(t, err)
	defer archive.Close()
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, archive))
	store := filepath.Join(dir, "store")
	onStore(t, store, func(b *bus.Bus) {
		client, err := keel.New(b.JetStream().Conn())
		require.NoError(t, err)
		verified.AllRuns(t, client)
		checkChat(t, client)
		_, err = b.Archive.Status(t.Context())
		require.NoError(t, err)
		require.NoError(t, client.DeleteSession(t.Context(), "clerk", "finished"))
	})
	out, code := kctl(t, "backup", "--data", store, filepath.Join(dir, "new.backup"))
	require.Zero(t, code, out)
	assert.Equal(t, [2]string{"1", "1"}, marksOf(t, store))
}

// marksOf returns a store's format as its folder and its log have it.
func marksOf(t *testing.T, dir string) (marks [2]string) {
	onStore(t, dir, func(b *bus.Bus) {
		file, err := os.ReadFile(filepath.Join(dir, "keel-format"))
		require.NoError(t, err)
		log, err := b.Streams.Info(t.Context(), bus.RunStream)
		require.NoError(t, err)
		marks = [2]string{string(bytes.TrimSpace(file)), cmp.Or(log.Config.Metadata[bus.FormatKey], "1")}
	})
	return marks
}

// sealingShop is [shop] with a config that seals everything at once. A run that it starts pins the config's folder.
func sealingShop(t *testing.T, data string) host.Options {
	opts := shop(data)
	opts.Config = filepath.Join(t.TempDir(), "keel.yaml")
	require.NoError(t, os.WriteFile(opts.Config, []byte("seal_after: 1ms\n"), 0o600))
	return opts
}

// goOn takes up all that was left in a frozen store.
func goOn(t *testing.T, dir string) {
	h, ctx := hosttest.Start(t, shop(dir)), keeltest.Context(t)
	client := h.Client()
	ending := func(agent, name string) string {
		return output(t, keeltest.Collect(t, client.Follow(ctx, events.RefOf(agent, name, name).Run)))
	}
	assert.Equal(t, "Done: refunded 80", ending("clerk", "finished"))
	assert.Equal(t, "heard: later", ending("default", "queued"))
	runs := 0
	for _, err := range client.Runs(ctx, keel.Filter{}) {
		require.NoError(t, err)
		runs++
	}
	assert.Equal(t, 8, runs)
	verified.AllRuns(t, client)

	var waiting []keel.Approval
	for approval, err := range client.Approvals(ctx, keel.ApprovalFilter{}) {
		require.NoError(t, err)
		waiting = append(waiting, approval)
	}
	require.Len(t, waiting, 1)
	require.NoError(t, client.Approve(ctx, waiting[0].Run, keel.Verdict{By: "ops"}))
	assert.Equal(t, "Done: refunded 80", ending("clerk", "waiting"))

	checkChat(t, client)
	next := output(t, hosttest.Run(t, h, "", keel.Prompt{Text: "six", Session: "chat"}))
	assert.Contains(t, next, "five six")
	assert.NotContains(t, next, "heard: one two", "the compaction hid those")
	awaitTurns(t, client, "chat", 6)

	require.NoError(t, client.Restore(ctx, "default", "chat", "early"))
	assert.Equal(t, "heard: one again", output(t, hosttest.Run(t, h, "", keel.Prompt{Text: "again", Session: "chat"})))
	verified.AllRuns(t, client)
}

func checkChat(t *testing.T, client *keel.Client) {
	chat, err := client.Session(t.Context(), "default", "chat")
	require.NoError(t, err)
	require.Len(t, chat.Messages, 10)
	assert.Equal(t, "one", chat.Messages[0].Text)
	assert.NotEmpty(t, chat.Summary)
	assert.True(t, bytes.Equal(largeState(), chat.State), "the state is whole")
}

// awaitTurns waits for a session to take in its last run, which it does after run.ended.
func awaitTurns(t *testing.T, client *keel.Client, name string, turns int) {
	keeltest.Eventually(t, "the session's last turn", func() bool {
		s, err := client.Session(t.Context(), "default", name)
		return err == nil && s.ActiveRun == "" && s.TurnCount == turns
	})
}

func output(t *testing.T, log []events.Event) string {
	end, _ := log[len(log)-1].Data.(events.RunEnded)
	require.Equal(t, events.StatusCompleted, end.Status, end.Error)
	return end.Output
}
