//go:build unix

package e2e

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

const remembering = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default: {model: main/m, memory: {notes: true}}
quotas: [{per: user, period: month, runs: 100}, {per: tenant, period: month, runs: 100}]
`

func remembersThePrompt(req keeltest.Request, reply *keeltest.Reply) {
	if req.Results() == nil {
		reply.Call("remember", `{"text": "`+req.Prompt()+`"}`)
	} else {
		reply.Say("noted")
	}
}

// filesWith returns the project's files that hold a text uncompressed.
func (r *rig) filesWith(text string) (found []string) {
	require.NoError(r.t, filepath.WalkDir(r.dir, func(path string, _ fs.DirEntry, _ error) error {
		data, _ := os.ReadFile(path) // A folder has none, and the server may have removed a file.
		if bytes.Contains(data, []byte(text)) {
			found = append(found, path)
		}
		return nil
	}))
	return found
}

func TestKctlShowsNotesAndErasesAUserAndATenant(t *testing.T) {
	for _, server := range []string{"embedded", "own"} {
		t.Run(server, func(t *testing.T) {
			r := newRig(t, remembering, remembersThePrompt)
			embedded := server == "embedded"
			if embedded {
				r.serve("--data", "store")
			} else {
				r.worker()
			}
			kctl := func(code int, line string) string {
				stdout, stderr := r.do(code, "kctl", strings.Fields(line)...)
				return stdout + stderr
			}
			const ann, bob, namesake = " --tenant zqxacme --user zqxann", " --tenant zqxacme --user zqxbob", " --tenant globex --user zqxbob"
			kctl(0, "ask zqxtea --label plan=zqxgold"+ann)
			kctl(0, "ask zqxcats"+ann)
			kctl(0, "ask zqxdogs"+bob)
			kctl(0, "ask kept"+namesake)

			listed := kctl(0, "notes list"+ann)
			assert.Regexp(t, `(?s)zqxacme/zqxann.*zqxtea.*zqxcats`, listed)
			assert.NotContains(t, listed, "zqxdogs")
			first := regexp.MustCompile(`n_\w+`).FindString(listed)
			assert.Contains(t, kctl(1, "notes rm "+first+bob), "no such note")
			kctl(0, "notes rm "+first)
			assert.NotContains(t, kctl(0, "notes list"), "zqxtea")

			assert.Contains(t, kctl(2, "erase"), "say whom")
			const counts = ` of zqxacme/zqxann:\s+sessions +2\s+runs +2\s+notes +1\s(?s:.*)Out of reach:\s+backups`
			assert.Regexp(t, "Would erase"+counts, kctl(0, "erase --dry-run"+ann))
			assert.Contains(t, kctl(0, "notes list"), "zqxcats")
			erased := kctl(0, "erase"+ann)
			assert.Regexp(t, "Erased"+counts, erased)
			assert.Equal(t, embedded, strings.Contains(erased, "were overwritten"))
			assert.Equal(t, !embedded, strings.Contains(erased, "your NATS servers"))
			stored := func() string {
				return kctl(0, "notes list") + kctl(0, "runs") + kctl(0, "session list") + kctl(0, "usage --by user")
			}
			assert.NotRegexp(t, "zqx(ann|tea|cats)", stored())
			for _, text := range []string{"zqxann", "zqxtea", "zqxcats", "zqxgold"} {
				assert.Empty(t, r.filesWith(text), text)
			}
			if embedded {
				require.NotEmpty(t, r.filesWith("zqxdogs"), "the search must see the store")
			}

			assert.Contains(t, kctl(0, "erase --json --tenant zqxacme"), `"sessions":1`)
			assert.NotRegexp(t, "zqx(acme|dogs)", stored())
			assert.Empty(t, r.filesWith("zqxacme"))
			assert.Empty(t, r.filesWith("zqxdogs"))
			assert.Contains(t, kctl(0, "notes list"+namesake), "kept")
			assert.Regexp(t, `default +4 `, kctl(0, "usage"), "the totals outlive the names")
		})
	}
}
