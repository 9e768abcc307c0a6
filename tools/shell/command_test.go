package shell

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFormsOfATimeout(t *testing.T) {
	for written, want := range map[string]callTimeout{`1.5`: 1.5, `"90"`: 90, `"5m"`: 300, `""`: 0, `null`: 0} {
		var args execArgs
		require.NoError(t, json.Unmarshal([]byte(`{"timeout":`+written+`}`), &args), written)
		assert.Equal(t, want, args.Timeout, written)
	}
}
