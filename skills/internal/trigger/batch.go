package trigger

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
)

const (
	defaultQuiet = 30 * time.Second
	defaultMax   = 500
	// quietsPerWait gives max_wait its default.
	quietsPerWait = 10
	longestWait   = 7 * 24 * time.Hour
)

// Batch is a compiled [events.Batching], with its defaults applied.
type Batch struct {
	Key            *expr.Template
	Quiet, MaxWait time.Duration
	Max            int
}

func compileBatch(b events.Batching) (*Batch, error) {
	key, err := expr.ParseTemplate(b.Key, eventVariables()...)
	if err != nil {
		return nil, fmt.Errorf("key: %w", err)
	}
	quiet, quietErr := parseWait("quiet", b.Quiet)
	maxWait, maxWaitErr := parseWait("max_wait", b.MaxWait)
	if err := cmp.Or(quietErr, maxWaitErr); err != nil {
		return nil, err
	}
	if b.Max < 0 {
		return nil, errors.New("max must be 1 or more")
	}
	quiet = cmp.Or(quiet, maxWait, defaultQuiet)
	maxWait = cmp.Or(maxWait, min(quietsPerWait*quiet, longestWait))
	return &Batch{Key: key, Quiet: quiet, MaxWait: maxWait, Max: cmp.Or(b.Max, defaultMax)}, nil
}

// parseWait returns 0 for a key that is not set.
func parseWait(key, written string) (time.Duration, error) {
	if written == "" {
		return 0, nil
	}
	d, err := text.ParseDuration(written)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", key, err)
	}
	if d == 0 || d > longestWait {
		return 0, fmt.Errorf("%s must be more than 0, and at most 7d", key)
	}
	return d, nil
}
