package compat

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
	"github.com/keel-agents/keel/internal/keeltest"
)

// contents is every file and folder under dir, with its rights and its time.
func contents(t *testing.T, dir string) map[string]string {
	all := map[string]string{}
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		var data []byte
		if err == nil && !info.IsDir() {
			data, err = os.ReadFile(path)
		}
		if err == nil {
			all[path] = fmt.Sprint(info.Mode(), info.ModTime(), string(data))
		}
		return err
	}))
	return all
}

// newerFolder is an embedded store that a later Keel has taken over.
func newerFolder(t *testing.T) string {
	dir := t.TempDir()
	require.NoError(t, hosttest.Start(t, shop(dir)).Close())
	path := filepath.Join(dir, "keel-format")
	mark, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, fmt.Sprintln(bus.Format), string(mark))
	require.NoError(t, os.WriteFile(path, fmt.Appendln(nil, bus.Format+1), 0o600))
	require.NoError(t, os.Remove(filepath.Join(dir, "lock")))
	return dir
}

// newerServer has a later Keel's KEEL_RUNS, and checks in the end that it has nothing more.
func newerServer(t *testing.T) (url string) {
	server, ctx := keeltest.Server(t), context.WithoutCancel(t.Context())
	js, err := jetstream.New(server.Connect(t))
	require.NoError(t, err)
	runs, err := js.CreateStream(ctx, jetstream.StreamConfig{
		Name: "KEEL_RUNS", Metadata: map[string]string{"keel.format": strconv.Itoa(bus.Format + 1)},
	})
	require.NoError(t, err)
	before := *runs.CachedInfo()
	t.Cleanup(func() {
		for name := range js.StreamNames(ctx).Name() {
			assert.Equal(t, "KEEL_RUNS", name)
		}
		after, err := runs.Info(ctx)
		require.NoError(t, err)
		assert.Equal(t, before.Config, after.Config)
		assert.Equal(t, before.State, after.State)
	})
	return server.URL
}

func TestANewerFolderIsRefusedUntouched(t *testing.T) {
	dir := newerFolder(t)
	before := contents(t, dir)
	_, err := host.Start(t.Context(), shop(dir))
	require.ErrorIs(t, err, bus.ErrNewerFormat)
	assert.Equal(t, before, contents(t, dir))

	require.NoError(t, os.WriteFile(filepath.Join(dir, "keel-format"), []byte("2-beta"), 0o600))
	_, err = host.Start(t.Context(), shop(dir))
	assert.ErrorContains(t, err, `marked "2-beta"`)
}

func TestANewerAccountIsRefusedUntouched(t *testing.T) {
	opts := shop("")
	opts.NATS = newerServer(t)
	_, err := host.Start(t.Context(), opts)
	assert.ErrorIs(t, err, bus.ErrNewerFormat)
}

func TestAStoreIsMarkedInItsStream(t *testing.T) {
	js, err := jetstream.New(hosttest.Start(t, shop("")).Conn())
	require.NoError(t, err)
	runs, err := js.Stream(t.Context(), "KEEL_RUNS")
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(bus.Format), runs.CachedInfo().Config.Metadata["keel.format"])
}

func TestNewerFilesAreRefused(t *testing.T) {
	for _, manifest := range []string{
		`{"format": 99, "streams": "of another shape"}`,
		`{"format": 1, "streams": [{"config": {"name": "KEEL_RUNS", "metadata": {"keel.format": "99"}}}]}`,
	} {
		var file bytes.Buffer
		archive := zip.NewWriter(&file)
		entry, err := archive.Create("keel-backup.json")
		require.NoError(t, err)
		_, err = entry.Write([]byte(manifest))
		require.NoError(t, err)
		require.NoError(t, archive.Close())
		path := filepath.Join(t.TempDir(), "keel.backup")
		require.NoError(t, os.WriteFile(path, file.Bytes(), 0o600))
		out, code := kctl(t, "restore", "--dry-run", path)
		assert.Equal(t, 1, code, manifest)
		assert.Contains(t, out, bus.ErrNewerFormat.Error(), manifest)
	}
	export := strings.NewReader(`{"format": "keel.session", "version": 99}`)
	_, err := hosttest.Start(t, shop("")).Client().ImportSession(t.Context(), export, "", "new")
	assert.ErrorIs(t, err, bus.ErrNewerFormat)
}

func commandsRefuseANewerStore(t *testing.T, bin string) {
	dir, url := newerFolder(t), newerServer(t)
	before := contents(t, dir)
	for _, words := range [][]string{
		{"runtime", "--data", dir, "--prompt", "Hello"},
		{"runtime", "--nats", url, "--prompt", "Hello"},
		{"kctl", "--server", url, "backup", "--data", dir, "keel.backup"},
		{"kctl", "--server", url, "backup", "keel.backup"},
		{"kctl", "--server", url, "runs"},
		{"kctl", "--server", url, "session", "delete", "chat"},
		{"kctl", "--server", url, "doctor"},
	} {
		cmd := exec.CommandContext(keeltest.Context(t), filepath.Join(bin, words[0]), words[1:]...)
		cmd.Dir, cmd.Env = t.TempDir(), []string{}
		out, _ := cmd.CombinedOutput()
		assert.Equal(t, 1, cmd.ProcessState.ExitCode(), words)
		assert.Contains(t, string(out), bus.ErrNewerFormat.Error(), words)
	}
	assert.Equal(t, before, contents(t, dir))
}
