package host

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/bus"
)

func TestSealingLogsOnlyBacklogsAndLastingFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		report := &sealReport{log: slog.New(slog.NewTextHandler(&log, nil))}
		report.passed(bus.SealProgress{Runs: 7})
		report.failed(t.Context(), errors.New("an election"))
		assert.Empty(t, log.String())

		for left := range 7 {
			report.passed(bus.SealProgress{Runs: 10, More: left < 6, Unsealed: uint64(600 - 100*left)})
			time.Sleep(time.Second)
		}
		assert.Regexp(t, `^.*moving.* runs=10 events_left=600\n.*moving.* runs=60 events_left=100\n.*moved.* runs=70\n$`, log.String())

		log.Reset()
		for range 40 {
			report.failed(t.Context(), errors.New("no space"))
			time.Sleep(time.Second)
		}
		assert.Equal(t, 1, strings.Count(log.String(), "no space"))
	})
}
