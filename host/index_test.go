package host_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestNoToolReadsTheIndex(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	h := r.startWith(oneAgent, host.Options{Data: r.dir}) // The store is the workspace too.
	keeltest.Eventually(t, "the index to be ready", func() bool { return h.IndexStatus().Ready })
	require.FileExists(t, filepath.Join(r.dir, "keel-index", "runs-0.db"))
	r.write("keel-index/text", "words")
	r.write("other/text", "public")
	read := func(dir string) string {
		return keeltest.All[events.ToolResult](r.run(keel.Prompt{Text: `read_file {"path":"` + dir + `/text"}`}))[0].Output
	}
	assert.Contains(t, read("other"), "public")
	assert.NotContains(t, read("keel-index"), "words")
}
