package terminal

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestALogHasNoControlCharactersAndKeepsItsValues(t *testing.T) {
	const controls = "\x1b\x7f\u009b\u200f\u202e"
	stderr := os.Stderr
	t.Cleanup(func() { os.Stderr = stderr })
	for _, onScreen := range []bool{false, true} {
		file, err := os.Create(filepath.Join(t.TempDir(), "log"))
		require.NoError(t, err)
		os.Stderr = file
		c := New()
		if onScreen {
			c.screen, c.Log = file, writerFunc(c.log)
		}
		slog.New(slog.NewJSONHandler(c.Log, nil)).Info(controls)
		slog.New(slog.NewTextHandler(c.Log, nil)).Info("\x7f")
		require.NoError(t, file.Close())

		logged, err := os.ReadFile(file.Name())
		require.NoError(t, err)
		assert.False(t, strings.ContainsAny(string(logged), controls), "%q", logged)
		line, _, _ := strings.Cut(string(logged), "\n")
		var record struct{ Msg string }
		require.NoError(t, json.Unmarshal([]byte(line), &record))
		assert.Equal(t, controls, record.Msg)
	}
}
