package agents

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

func TestRunsLeaveTheCacheAsTheyGrow(t *testing.T) {
	large := strings.Repeat("x", 1<<20)
	for name, grow := range map[string]func(*run){
		"by their log": func(r *run) {
			r.noteDelivered(bus.Record{Seq: 2, Event: events.Event{Sequence: events.Sequence{Number: 2}, Data: events.LLMResponse{Text: large}}})
		},
		"by their session": func(r *run) { r.history.Store(&events.View{Messages: []events.Message{{Text: large}}}) },
	} {
		t.Run(name, func(t *testing.T) {
			w := &Worker{runs: newRunCache(8 << 20)}
			for i := range 20 {
				r := w.run(fmt.Sprint(i))
				r.noteDelivered(bus.Record{Seq: 1, Event: events.Event{Sequence: events.Sequence{Number: 1}, Data: events.RunStarted{}}})
				grow(r)
				_, err := r.read(t.Context())
				require.NoError(t, err)
			}
			_, hasOld := w.runs.Get("10")
			_, hasNewest := w.runs.Get("19")
			assert.False(t, hasOld)
			assert.True(t, hasNewest)
		})
	}
}
