//go:build unix

package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestKctlSendsAnAttachmentWithNoCaption(t *testing.T) {
	r := newRig(t, config, echo)
	r.serve()
	r.write("notes.txt", "buy milk")
	answer, _ := r.do(0, "kctl", "ask", "--attach", "notes.txt")
	assert.Equal(t, "<attachment name=\"notes.txt\">\nbuy milk\n</attachment>\n", answer)
	r.do(2, "kctl", "ask")
}
