//go:build unix

package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAScoreOutlivesAKillAndFindsItsRun(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	runtime := r.serve()
	run, other := r.prompt("hello"), r.prompt("again")
	r.do(0, "kctl", "watch", run)
	r.do(0, "kctl", "watch", other)
	r.do(0, "kctl", "score", run, "helpful", "-1", "--note", "too short", "--by", "ana")
	r.do(2, "kctl", "score", run, "helpful", "bad")
	runtime.kill()
	r.serve()
	table, _ := r.do(0, "kctl", "score", run)
	assert.Regexp(t, "helpful +-1 +ana .* too short", table)
	table, _ = r.do(0, "kctl", "runs", "--score", "helpful<1")
	assert.Contains(t, table, run)
	assert.NotContains(t, table, other)
	table, _ = r.do(0, "kctl", "usage", "--by", "spec")
	assert.Regexp(t, `DOLLARS +helpful\ndefault +\w{12} +\S+ +2 .* -1.00 \(1\)`, table)
}
