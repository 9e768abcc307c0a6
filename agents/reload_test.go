package agents

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAReloadIsSkippedOnlyIfOneBeganAfterThePrompt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reloads := 0
		r := &reloader{reload: func() {
			reloads++
			time.Sleep(time.Minute)
		}}
		before := time.Now()
		time.Sleep(time.Second)
		r.since(before)
		r.since(before)
		assert.Equal(t, 1, reloads, "the second run shares the first one's")

		r.since(time.Now().Add(-time.Second))
		assert.Equal(t, 2, reloads, "the last one only ended after the prompt")
		r.since(time.Now().Add(-time.Minute))
		assert.Equal(t, 3, reloads, "the last one began in the same tick of the clock")
		r.since(time.Time{})
		assert.Equal(t, 4, reloads, "another process started the run")
	})
}
