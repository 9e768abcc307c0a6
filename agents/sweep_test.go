package agents

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
)

func TestRunsGiveUpTheirPromptsSoonerInACrowdedInbox(t *testing.T) {
	sw := newSweeper(&Worker{})
	assert.Equal(t, keepPrompt, sw.keepFor(jetstream.StreamState{Msgs: longInbox}))
	assert.Equal(t, sweepEvery, sw.keepFor(jetstream.StreamState{Msgs: longInbox + 1}))

	passAll := func(at time.Time) {
		for prompt := range uint64(manyOverdue + 1) {
			sw.notes[prompt+1] = promptNote{at: at}
		}
	}
	passAll(time.Now())
	assert.Equal(t, keepPrompt, sw.keepFor(jetstream.StreamState{FirstSeq: 1}), "a purge may still reach them")
	passAll(time.Now().Add(-2 * removeAfter))
	assert.Equal(t, sweepEvery, sw.keepFor(jetstream.StreamState{FirstSeq: 1}))
	assert.Equal(t, keepPrompt, sw.keepFor(jetstream.StreamState{FirstSeq: 2}), "one has been purged")
}
