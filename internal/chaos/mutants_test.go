//go:build linux

package chaos

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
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

// overlay returns the file that has the go command use the changed source.
func (m mutant) overlay(t *testing.T) string {
	file, err := filepath.Abs(filepath.Join("../..", m.file))
	require.NoError(t, err)
	source, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Len(t, m.safeguard.FindAll(source, -1), 1, "%s has changed; say again how to remove %s", m.file, m.name)

	dir := t.TempDir()
	edited, overlay := filepath.Join(dir, "edited.go"), filepath.Join(dir, "overlay.json")
	replace, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{file: edited}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(overlay, replace, 0o600))
	require.NoError(t, os.WriteFile(edited, m.safeguard.ReplaceAll(source, []byte(m.replacement)), 0o600))
	return overlay
}

func (m mutant) build(t *testing.T) string {
	runtime := filepath.Join(t.TempDir(), "runtime")
	require.NoError(t, keeltest.Build("-overlay", m.overlay(t), "-o", runtime, "../../cmd/runtime"))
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
				sweep(t, runtime, scenario{plan: mixedPlan, stride: 1}, func(u *users, _ crashPoint) bool {
					if u.found(m.violates) {
						caught.Store(true)
						u.t.Log(u.counts())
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

func literal(source string) *regexp.Regexp { return regexp.MustCompile(regexp.QuoteMeta(source)) }

func TestARemovedSafeguardOfSealingIsCaught(t *testing.T) {
	undisturbed := func(t *testing.T, runtime string) *users {
		u, _, _ := crash(t, runtime, sealingScenario(1), crashPoint{})
		return u
	}
	for _, m := range []struct {
		mutant
		play func(t *testing.T, runtime string) *users
	}{{mutant{
		name: "the look at the archive before a run starts", file: "bus/archive_guard.go", violates: malformed,
		safeguard:   regexp.MustCompile(`(?m)^func \(a \*Archive\) writeAfter\(.*\{$`),
		replacement: `$0; if after == 0 && sel.stream == RunStream { msg.Header.Set(followsHeader, "999999"); return write(0) }`,
	}, undisturbed}, {mutant{
		name: "the trimming", file: "bus/archive_trim.go", violates: unsealed,
		safeguard: literal(`a.streams.trim(ctx, stream, upTo+1)`), replacement: `errors.New("no")`,
	}, func(t *testing.T, runtime string) *users { return crashInMigration(t, runtime, somePagesWritten) }}, {mutant{
		name: "the wait for consumers", file: "bus/archive_trim.go", violates: missed,
		safeguard: literal(`upTo = min(upTo, Watermark(c))`), replacement: `if c.Name != "auditor" { $0 }`,
	}, func(t *testing.T, runtime string) *users { return stormOnEmbedded(t, runtime).users }}, {mutant{
		name: "the directory before the checkpoint that allows trimming", file: "bus/archive_seal.go", violates: notOnce,
		safeguard:   literal(`err := a.savePages(ctx, p.pages)`),
		replacement: `for stream, reached := range p.reached { p.done.Streams[stream] = reached }; _ = a.saveCheckpoint(ctx, &p.done); $0`,
	}, func(t *testing.T, runtime string) *users { return crashInMigration(t, runtime, somePagesWritten) }}} {
		t.Run(m.name, func(t *testing.T) {
			m.overlay(t) // Any pass checks that it still applies.
			if !*mutants {
				t.Skip("it builds one more runtime; run it with -mutants")
			}
			t.Parallel()
			u := m.play(t, m.build(t))
			assert.True(t, u.found(m.violates), "found only: %s", u.report())
			t.Log(u.counts())
		})
	}
}

// These matter only if a process stalls, or the store is damaged, at one very moment. Package bus has a test that brings each about.
func TestARemovedSafeguardOfTheArchiveIsCaught(t *testing.T) {
	for test, m := range map[string]mutant{
		"TestOfAFrozenWriterAndItsRivalOneWins": {
			name: "the second look after a write with a guard of 0", file: "bus/archive_guard.go",
			safeguard: literal(`sealed == after || sealed == seq`), replacement: `sealed >= 0`,
		},
		"TestAQueueDeliversNoVoidEvent": {
			name: "the skipping of void events", file: "bus/queues_consumer.go",
			safeguard: literal(`if void || err != nil {`), replacement: `if void && err != nil {`,
		},
		"TestWhatIsErasedAtAnyStepOfSealingStaysErased": {
			name: "the look at a record's source", file: "bus/archive_seal.go",
			safeguard: literal(`if p.revision > rec.PageRevision {`), replacement: `if false {`,
		},
		"TestADamagedDirectoryIsMadeAgain": {
			name: "the trust in a record whose page is no newer", file: "bus/archive_seal.go",
			safeguard: literal(`if p.revision > rec.PageRevision {`), replacement: `if true {`,
		},
		"TestASealerThatThawsSkipsNothingThatItsRivalDeleted": {
			name: "the second reading after a conflict", file: "bus/archive_seal.go",
			safeguard: literal(`whole := err == nil`), replacement: `whole := true`,
		},
		"TestRecordsThatAPowerCutTookAreSealedAgain": {
			name: "the check of the checkpoint before trimming", file: "bus/archive_repair.go",
			safeguard: literal(`last < done.End.seq() || `), replacement: ``,
		},
	} {
		t.Run(m.name, func(t *testing.T) {
			overlay := m.overlay(t) // Any pass checks that it still applies.
			if !*mutants {
				t.Skip("it builds package bus's tests again; run it with -mutants")
			}
			out, _ := exec.Command("go", "test", "-vet=off", "-overlay", overlay, "-run", "^"+test+"$", "../../bus").CombinedOutput()
			assert.Contains(t, string(out), "--- FAIL: "+test)
		})
	}
}
