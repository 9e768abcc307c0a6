package bus_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestTheCheckAtStartLearnsWhatEachPageOfTheDirectoryHas(t *testing.T) {
	t.Parallel()
	a := embeddedArchive(t)
	const runs = 5
	for i := range runs {
		w := &writer{t: t, bus: a.Bus, run: fmt.Sprint("r", i)}
		w.append(events.RunStarted{}, events.RunEnded{})
	}
	a.pass()
	a.ForgetDirectory()
	require.Zero(t, a.KnownPages())

	require.NoError(t, a.Archive.Realign(t.Context()))
	assert.Equal(t, runs+1, a.KnownPages(), "one for each run, and one for their session")
	a.pass()
	for i := range runs {
		last, err := a.Runs.LastEvent(t.Context(), fmt.Sprint("r", i))
		require.NoError(t, err, "a sealed run is not taken to be missing")
		assert.Equal(t, events.TypeRunEnded, last.Event.Type())
	}
}
