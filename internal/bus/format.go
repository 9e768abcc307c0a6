package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/internal/format"
)

// FormatKey marks, in the metadata of KEEL_RUNS, the format of the whole store.
const FormatKey = "keel.format"

// CheckFormat refuses a store that this build would misread. It only reads.
func (b *Bus) CheckFormat(ctx context.Context) error {
	runs, err := b.js.Stream(ctx, runStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the store's format: %w", err)
	}
	return format.Check(runs.CachedInfo().Config.Metadata[FormatKey])
}
