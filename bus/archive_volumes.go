package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// VolumeNumber reports whether a stream is a volume of the archive, and which. The newest has the highest number.
func VolumeNumber(stream string) (volume int, ok bool) {
	volume, _ = strconv.Atoi(strings.TrimPrefix(stream, ArchiveStream+"_"))
	if stream != volumeName(volume) {
		return 0, false
	}
	return volume, true
}

// IsVolume reports whether a stream is a volume of the archive.
func IsVolume(stream string) bool {
	_, ok := VolumeNumber(stream)
	return ok
}

// Volumes returns the names of the volumes that exist, oldest first.
func (a *Archive) Volumes(ctx context.Context) ([]string, error) { return a.streams.volumes(ctx) }

func (s *Streams) volumes(ctx context.Context) ([]string, error) {
	names, err := s.Names(ctx)
	names = slices.DeleteFunc(names, func(name string) bool { return !IsVolume(name) })
	slices.SortFunc(names, func(a, b string) int {
		first, _ := VolumeNumber(a)
		second, _ := VolumeNumber(b)
		return first - second
	})
	return names, err
}

// Restored makes an archive ready for use whose streams were all just restored, from copies that
// were made while it grew: the directory first. It deletes a volume that was begun after that copy.
// Nothing points there, and what it has is still in the log.
func (a *Archive) Restored(ctx context.Context) error {
	done, err := a.checkpoint(ctx)
	if err != nil {
		return err
	}
	volumes, err := a.Volumes(ctx)
	if err != nil {
		return err
	}
	for _, name := range volumes {
		if volume, _ := VolumeNumber(name); volume <= done.End.volume() {
			continue
		}
		if err := a.streams.js.DeleteStream(ctx, name); err != nil {
			return fmt.Errorf("delete the stream %s: %w", name, err)
		}
	}
	return nil
}

// dropEmptyVolumes deletes those that erasures have emptied, since the server keeps a block and some
// memory for each. The first stays, as every store has it, and so does the one that is being written.
func (a *Archive) dropEmptyVolumes(ctx context.Context) error {
	if a.streams.embedded == nil { // No other server begins volumes, and its workers may have no right to delete a stream.
		return nil
	}
	done, err := a.checkpoint(ctx)
	if err != nil {
		return err
	}
	volumes, err := a.Volumes(ctx)
	if err != nil {
		return err
	}
	for _, name := range volumes {
		if volume, _ := VolumeNumber(name); volume == 0 || volume >= done.End.volume() {
			continue
		}
		info, err := a.streams.Info(ctx, name)
		if err == nil && info.State.Msgs == 0 {
			err = a.streams.js.DeleteStream(ctx, name)
		}
		if err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
			return fmt.Errorf("delete the empty stream %s: %w", name, err)
		}
	}
	return nil
}
