package host

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/host/internal/index"
	"github.com/keel-agents/keel/internal/local"
)

// IndexStatus is the state of the index from which a host answers lists, counts and searches.
type IndexStatus struct {
	// Ready says that it answers. While none does, lists read the store, which is slower.
	Ready bool
	// Cursor is the sequence of KEEL_RUNS up to which it has read.
	Cursor uint64
}

// IndexStatus returns the state of the host's index, without waiting. A host has
// one if it embeds the server or has [RoleAgents] and a folder for it, and otherwise this is the zero value.
func (h *Host) IndexStatus() IndexStatus {
	if h.index == nil {
		return IndexStatus{}
	}
	return IndexStatus{Ready: h.index.Ready(), Cursor: h.index.Cursor()}
}

// startIndex does not wait for the index, which may have a long history to read.
func (h *Host) startIndex(ctx context.Context) error {
	if h.server == nil && !h.opts.has(RoleAgents) {
		return nil // A machine that only runs tools need not hold every prompt.
	}
	dir, err := h.indexDir(ctx)
	if err != nil {
		return err
	}
	if dir == "" {
		h.log.Info("keeps no index of runs, so lists may be slow; give this user a home, or create the folder of --data", "data", h.opts.Data)
		return nil
	}
	h.index = index.Start(index.Options{Bus: h.bus, Dir: dir, Replicas: h.opts.Replicas, Logger: h.log})
	return nil
}

// indexDir is in the store or, with an external server, beside the user's tokens. Agents are kept from both.
// With neither it is "": a stateless worker must not leave every prompt in the folder where it happens to start.
func (h *Host) indexDir(ctx context.Context) (string, error) {
	own, noHome := local.Dir()
	if h.server != nil || noHome != nil {
		if _, err := os.Stat(h.opts.Data); errors.Is(err, fs.ErrNotExist) {
			return "", nil
		}
		return filepath.Abs(filepath.Join(h.opts.Data, local.IndexDir))
	}
	log, err := h.bus.Streams.Info(ctx, bus.RunStream)
	if err != nil {
		return "", err
	}
	return index.DirFor(filepath.Join(own, local.IndexDir), log.Created), nil
}

// scrubIndexes has every index overwrite the runs that were erased, and waits for the host's own.
func (h *Host) scrubIndexes(ctx context.Context) error {
	if h.index == nil {
		return h.bus.Runs.ScrubIndexes(ctx)
	}
	return h.index.Scrub(ctx)
}
