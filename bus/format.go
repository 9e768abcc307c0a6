package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// FormatKey marks, in the metadata of KEEL_RUNS, the format of the whole store.
const FormatKey = "keel.format"

// CheckFormat refuses a store that this build would misread. It only reads.
func (st Store) CheckFormat(ctx context.Context) error {
	runs, err := st.bus.js.Stream(ctx, runStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the store's format: %w", err)
	}
	return CheckFormatMark(runs.CachedInfo().Config.Metadata[FormatKey])
}
