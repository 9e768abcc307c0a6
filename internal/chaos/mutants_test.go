//go:build linux

package chaos

import (
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

var mutants = flag.Bool("mutants", false, "also check that the tests catch a runtime with a safeguard removed")

// mutant is the runtime with one safeguard taken out of its source.
type mutant struct {
	name, file  string
	safeguard   *regexp.Regexp
	replacement string
	violates    violation
}

func (m mutant) build(t *testing.T) string {
	file, err := filepath.Abs(filepath.Join("../..", m.file))
	require.NoError(t, err)
	source, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Len(t, m.safeguard.FindAll(source, -1), 1, "%s has changed; say again how to remove %s", m.file, m.name)

	dir := t.TempDir()
	edited, overlay, runtime := filepath.Join(dir, "edited.go"), filepath.Join(dir, "overlay.json"), filepath.Join(dir, "runtime")
	replace, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{file: edited}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(overlay, replace, 0o600))
	require.NoError(t, os.WriteFile(edited, m.safeguard.ReplaceAll(source, []byte(m.replacement)), 0o600))
	require.NoError(t, keeltest.Build("-overlay", overlay, "-o", runtime, "../../cmd/runtime"))
	return runtime
}

// A test that cannot fail proves nothing.
func TestARemovedSafeguardIsCaught(t *testing.T) {
	if !*mutants {
		t.Skip("it builds two more runtimes and takes minutes; run it with -mutants")
	}
	for _, m := range []mutant{{
		name: "the guard", file: "bus/append.go", violates: malformed,
		// Only appends lose it. The buckets' writes keep theirs.
		safeguard:   regexp.MustCompile(`(?m)^func guard\(.*\{$`),
		replacement: `$0; if msg.Subject[:9] == "keel.log." { return }`,
	}, {
		name: "tool.start", file: "agents/loop/toolcalls.go", violates: paidTwice,
		safeguard:   regexp.MustCompile(`Append\{events\.ToolStart\{.*\}\}`),
		replacement: `CallTool{*c}`,
	}} {
		t.Run(m.name, func(t *testing.T) {
			runtime := m.build(t)
			t.Run("by the fault harness", func(t *testing.T) {
				o := stormOnCluster(t, runtime)
				assert.True(t, o.found(m.violates), "found only: %s", o.report())
				t.Log(o.counts())
			})
			t.Run("by a crash at every write", func(t *testing.T) {
				var caught atomic.Bool
				sweep(t, runtime, 1, func(tr *trial) bool {
					if tr.found(m.violates) {
						caught.Store(true)
						tr.t.Log(tr.counts())
					}
					return !caught.Load()
				})
				assert.True(t, caught.Load())
			})
		})
	}
}

func TestAFolderThatIsNotFlushedIsCaught(t *testing.T) {
	if !*mutants {
		t.Skip("it builds one more runtime; run it with -mutants")
	}
	m := mutant{
		name: "the flush of folders", file: "bus/embedded/folders.go",
		safeguard: regexp.MustCompile(`return flushPath\(dir\)`), replacement: `return nil`,
	}
	runtime := m.build(t)
	for name, write := range acknowledgedWrites {
		t.Run(name, func(t *testing.T) {
			before, after := cutAfterWrite(t, runtime, write)
			assert.NotEqual(t, before, after)
		})
	}
}
