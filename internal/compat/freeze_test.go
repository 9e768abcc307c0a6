package compat

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/hosttest"
	"github.com/keel-agents/keel/internal/keeltest"
)

// largeState is too large for a message, so that the store has a blob.
func largeState() json.RawMessage {
	return fmt.Appendf(nil, `{"notes":%q}`, strings.Repeat("n", 300<<10))
}

// TestThisFormatHasAFrozenStore writes one under -update, and never replaces one.
func TestThisFormatHasAFrozenStore(t *testing.T) {
	path := fmt.Sprintf("testdata/store-%d.zip", bus.Format)
	if _, err := os.Stat(path); err == nil || !*update {
		require.NoError(t, err, "go test ./internal/compat -update writes it")
		return
	}
	dir := t.TempDir()
	fill(t, dir)
	stopWithAPromptQueued(t, dir)

	here, err := filepath.Abs("../..")
	require.NoError(t, err)
	for name, content := range contents(t, dir) {
		require.False(t, strings.Contains(content, dir) || strings.Contains(content, here), "%s holds a path of this machine", name)
	}
	var file bytes.Buffer
	archive := zip.NewWriter(&file)
	require.NoError(t, archive.SetComment("Keel "+keel.Version+": go test ./internal/compat -update"))
	require.NoError(t, archive.AddFS(os.DirFS(dir)))
	require.NoError(t, archive.Close())
	require.NoError(t, os.WriteFile(path, file.Bytes(), 0o600))
}

func fill(t *testing.T, dir string) {
	h, ctx := hosttest.Start(t, shop(filepath.Join(dir, "store"))), keeltest.Context(t)
	client := h.Client()
	park := func(name string) string {
		for e, err := range client.Stream(ctx, "clerk", keel.Prompt{Text: "Refund it.", ID: name, Session: name}) {
			require.NoError(t, err)
			if e.Type() == events.TypeApprovalRequested {
				return e.Run
			}
		}
		require.FailNow(t, "the run did not wait")
		return ""
	}
	park("waiting")
	finished := park("finished")
	require.NoError(t, client.Approve(ctx, finished, keel.Verdict{By: "ops"}))
	keeltest.Collect(t, client.Follow(ctx, finished))

	hosttest.Run(t, h, "", keel.Prompt{Text: "one", Session: "chat", PromptOptions: events.PromptOptions{State: largeState()}})
	keeltest.Eventually(t, "the snapshot", func() bool { return client.Snapshot(ctx, "default", "chat", "early") == nil })
	for _, text := range []string{"two", "three", "four"} {
		hosttest.Run(t, h, "", keel.Prompt{Text: text, Session: "chat"})
	}
	// All that is sealed, and the last turn is not, so the store has both forms.
	awaitTurns(t, client, "chat", 4)
	require.NoError(t, h.Close())
	h = hosttest.Start(t, sealingShop(t, filepath.Join(dir, "store")))
	keeltest.AwaitSealed(t, h.Conn())
	require.NoError(t, h.Close())
	h = hosttest.Start(t, shop(filepath.Join(dir, "store")))
	client = h.Client()
	hosttest.Run(t, h, "", keel.Prompt{Text: "five", Session: "chat"})
	awaitTurns(t, client, "chat", 5)

	var run, session bytes.Buffer
	recording, err := client.Record(ctx, finished)
	require.NoError(t, err)
	_, err = recording.WriteTo(&run)
	require.NoError(t, err)
	require.NoError(t, client.ExportSession(ctx, &session, "default", "chat"))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "run.jsonl"), run.Bytes(), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "session.json"), session.Bytes(), 0o600))
	require.NoError(t, h.Close())
}

func stopWithAPromptQueued(t *testing.T, dir string) {
	onStore(t, filepath.Join(dir, "store"), func(b *bus.Bus) {
		_, err := b.Inbox.Submit(t.Context(), "default", keel.Prompt{Text: "later", ID: "queued", Session: "queued"})
		require.NoError(t, err)
	})
	out, code := kctl(t, "backup", "--data", filepath.Join(dir, "store"), filepath.Join(dir, "keel.backup"))
	require.Zero(t, code, out)
}

// onStore opens a store with no runtime on it.
func onStore(t *testing.T, dir string, work func(*bus.Bus)) {
	server, err := embedded.Start(embedded.Options{Dir: dir})
	require.NoError(t, err)
	defer func() { require.NoError(t, server.Close()) }()
	nc, err := server.Connect()
	require.NoError(t, err)
	defer nc.Close()
	b, err := bus.New(nc)
	require.NoError(t, err)
	work(b)
}
