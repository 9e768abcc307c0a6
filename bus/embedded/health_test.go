package embedded

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyDamageIsAWarningAfterAKill(t *testing.T) {
	for line, warns := range map[string]bool{
		"TTL state is outdated; attempting to recover using linear scan (seq 1 to 4)": false,
		"Stream state outdated, last block has additional entries, will rebuild":      false,
		"Stream state detected prior state, could not locate msg block 1":             false,
		"Recovering stream state from index errored: prior state file":                false,
		"Recovering stream state from index errored: corrupt state file":              true,
		"Stream state checksum did not match":                                         true,
	} {
		var log strings.Builder
		logger{log: slog.New(slog.NewTextHandler(&log, nil))}.Warnf("Filestore [KEEL_RUNS] %s", line)
		assert.Equal(t, warns, log.Len() > 0, line)
	}
}
