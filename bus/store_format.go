package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// Format is the format of the stores that this build writes, and the newest that it opens.
	// Format 2 added the [Archive]. A store of format 1 is one in which nothing is sealed yet.
	Format = 2
	// FormatKey is the key of the store's format in the metadata of [RunStream].
	FormatKey = "keel.format"
)

// ErrNewerFormat means that a later version of Keel wrote something.
var ErrNewerFormat = errors.New("written by a newer version of Keel; upgrade this one")

// CheckFormat returns [ErrNewerFormat] for a store that this build would misread. It only
// reads, and an account with no store passes.
func (st *Store) CheckFormat(ctx context.Context) error {
	runs, err := st.streams.js.Stream(ctx, RunStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the store's format: %w", err)
	}
	return CheckFormatMark(runs.CachedInfo().Config.Metadata[FormatKey])
}

// CheckFormatMark returns an error for a store's mark, which is its format in decimal, if that
// is malformed or newer than [Format]. The latter is [ErrNewerFormat]. An empty mark means format 1.
func CheckFormatMark(mark string) error {
	mark = strings.TrimSpace(mark)
	if mark == "" {
		return nil
	}
	n, err := strconv.Atoi(mark)
	switch {
	case err != nil || n < 1:
		return fmt.Errorf("the store's format is marked %.20q, which is not a number from 1; put back the mark that Keel wrote", mark)
	case n > Format:
		return fmt.Errorf("the store has format %d, and this Keel opens up to %d: it was %w", n, Format, ErrNewerFormat)
	}
	return nil
}

// raiseFormat marks a store with this build's format. It must come before the first write in the
// new form: an earlier build would take a sealed run for one that never ran, and run it again.
func (st *Store) raiseFormat(ctx context.Context) error {
	if link := st.streams.embedded; link != nil {
		if err := link.RaiseFormat(); err != nil {
			return err
		}
	}
	log, err := st.streams.Info(ctx, RunStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the store's format: %w", err)
	}
	from, to := cmp.Or(log.Config.Metadata[FormatKey], "1"), strconv.Itoa(Format)
	if from == to || log.Config.Sealed { // A sealed stream takes no update, which [Store.Inspect] explains.
		return nil
	}
	err = st.UpdateStream(ctx, RunStream, func(config *jetstream.StreamConfig) (bool, error) {
		config.Metadata = maps.Collect(maps.All(config.Metadata))
		config.Metadata[FormatKey] = to
		return true, nil
	})
	if err != nil {
		return fmt.Errorf("raise the store's format: %w", err)
	}
	if log.State.Msgs > 0 {
		st.log.Info("upgraded the store, which earlier versions of Keel no longer open; its old runs move to the archive in the background",
			"from", from, "to", to, "events", log.State.Msgs)
	}
	return nil
}
