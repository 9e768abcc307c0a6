package catalog

import (
	"cmp"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTableIsAsTheUpdaterWritesIt(t *testing.T) {
	encoded, err := Embedded().Encode()
	require.NoError(t, err)
	assert.Equal(t, string(source), string(encoded), "a misspelt key is lost here")
	for _, m := range Embedded().Models {
		assert.Greater(t, m.Window, m.Output, m.ID)
		assert.Greater(t, m.Price.Input, m.Price.Cached, m.ID)
		assert.Contains(t, []ThinkingOff{"", Never, BetweenTools, UpToHigh}, m.ThinkingOff, m.ID)
	}
}

// The date is the table's own, so that the result never changes by itself. Before a
// release, KEEL_TEST_TODAY gives the real one.
func TestTableIsCurrent(t *testing.T) {
	table := Embedded()
	today, err := time.Parse(time.DateOnly, cmp.Or(os.Getenv("KEEL_TEST_TODAY"), table.Checked))
	require.NoError(t, err)
	assert.GreaterOrEqual(t, table.Checked, today.AddDate(0, -2, 0).Format(time.DateOnly), "run the command in update")
	for _, m := range table.Models {
		if m.Retires != "" {
			assert.Greater(t, m.Retires, today.Format(time.DateOnly), "%s has retired", m.ID)
		}
	}
}
