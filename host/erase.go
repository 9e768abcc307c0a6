package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

const (
	eraseLease = "keel-eraser"
	// eraseCheck is how often a runtime looks for an erasure that it was not told of, or that another left unfinished.
	eraseCheck = 15 * time.Second
	// erasePatience is how many tries in a row may fail before whoever waits is told.
	erasePatience = 5
	// erasureKept is how long a finished erasure's counts wait to be read.
	erasureKept = 24 * time.Hour
)

// serveErasures subscribes to the news of erasures, and returns the loop that carries them out until ctx ends.
func (h *Host) serveErasures(ctx context.Context) (loop func(), _ error) {
	recorded := make(chan struct{}, 1)
	sub, err := h.bus.Requests.Serve(bus.EraseSubject, "", func(string, []byte) ([]byte, error) {
		select {
		case recorded <- struct{}{}:
		default:
		}
		return nil, nil
	})
	if err != nil {
		return nil, err
	}
	return func() {
		defer func() { _ = sub.Unsubscribe() }() // It fails only if the connection is gone.
		for failures := 0; ctx.Err() == nil; {
			pause := eraseCheck
			err := h.finishErasures(ctx, failures >= erasePatience)
			switch {
			case err == nil || ctx.Err() != nil:
				failures = 0
			case errors.Is(err, bus.ErrConflict): // Another process is at work, or has died and its lease is about to expire.
				pause = time.Second
			default:
				failures++
				pause = min(time.Duration(failures)*time.Second, eraseCheck)
				if failures > 1 {
					h.log.Warn("cannot finish an erasure, and will try again", "error", err)
				}
			}
			select {
			case <-ctx.Done():
			case <-recorded:
			case <-time.After(pause):
			}
		}
	}, nil
}

// finishErasures carries out each that is recorded. With tell, it stores why one fails.
func (h *Host) finishErasures(ctx context.Context, tell bool) (failed error) {
	store := kv.New(h.bus)
	all, err := store.Erasures(ctx)
	if err != nil {
		return err
	}
	for _, e := range all {
		switch {
		case e.Finished.IsZero():
			failed = errors.Join(failed, h.eraseAlone(ctx, e.ID, tell))
		case time.Since(e.Finished) > erasureKept:
			failed = errors.Join(failed, store.RemoveErasure(ctx, e.ID))
		}
	}
	return failed
}

// eraseAlone carries out an erasure, or returns [bus.ErrConflict] if another process is doing so.
func (h *Host) eraseAlone(ctx context.Context, id string, tell bool) (err error) {
	store := kv.New(h.bus)
	work := func(ctx context.Context) {
		var e kv.Erasure
		e, err = store.Erasure(ctx, id)
		if err != nil || !e.Finished.IsZero() {
			return
		}
		err = h.erase(ctx, &e)
		if err != nil && tell {
			e.Problem = err.Error()
			err = errors.Join(err, store.SaveErasure(ctx, e))
		}
	}
	if h.server != nil {
		work(ctx)
		return err
	}
	leaseErr := h.bus.Leases.With(ctx, eraseLease, work)
	return errors.Join(err, leaseErr)
}

// erase takes an erasure through the steps that it has left. Each can be repeated.
func (h *Host) erase(ctx context.Context, e *kv.Erasure) error {
	store := kv.New(h.bus)
	e.Problem = ""
	if err := h.recallOwner(ctx, e); err != nil {
		return err
	}
	if e.Of != (events.Owner{}) {
		err := h.client.CarryOut(ctx, e, func(sessions []events.Ref) error {
			h.awaitSealer()
			return h.eraseFiles(ctx, e, sessions)
		})
		if err != nil {
			return err
		}
		if err := store.ForgetUsage(ctx, e.Of); err != nil {
			return err
		}
		e.Of, e.Hash = events.Owner{}, naming.Digest(e.Of.Tenant, e.Of.User)
		if err := store.SaveErasure(ctx, *e); err != nil {
			return err
		}
	}
	if err := h.scrubIndexes(ctx); err != nil {
		return err
	}
	if err := h.wipe(ctx, &e.Erased); err != nil {
		return err
	}
	e.Finished, e.Hash = time.Now().UTC(), ""
	h.log.Info("finished an erasure", "sessions", e.Erased.Sessions, "runs", e.Erased.Runs, "wiped", e.Erased.Wiped)
	return store.SaveErasure(ctx, *e)
}

// recallOwner gives an erasure its name again if the store still has something of that owner. After a
// kill, the server may bring back a replaced value whose successor was purged, and no wipe would take that.
func (h *Host) recallOwner(ctx context.Context, e *kv.Erasure) error {
	if e.Of != (events.Owner{}) {
		return nil
	}
	_, err := h.bus.Holdings(ctx, func(owner events.Owner) bool {
		for _, of := range []events.Owner{owner, {Tenant: owner.Tenant}} {
			if naming.Digest(of.Tenant, of.User) == e.Hash {
				e.Of = of
			}
		}
		return false
	})
	return err
}

// awaitSealer returns once a pass that is under way has ended. It may store a copy of what it read before the erasure.
func (h *Host) awaitSealer() {
	h.sealing.Lock()
	defer h.sealing.Unlock()
}

func (h *Host) wipe(ctx context.Context, report *kv.Erased) error {
	if h.server == nil {
		addOutOfReach(report, "the files of your NATS servers, until they compact them, and the index of a runtime that is down, until it starts")
		return nil
	}
	unreadable, err := h.server.Wipe(ctx)
	if err != nil {
		return fmt.Errorf("wipe the store's files: %w", err)
	}
	report.Wiped = true
	for _, stream := range unreadable {
		addOutOfReach(report, "a damaged or compressed block of the stream "+stream)
	}
	for !h.nc.IsConnected() || h.nc.FlushTimeout(time.Second) != nil {
		if err := bus.Pause(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}

// eraseFiles removes the owner's folders under every workspace that a run has ever pinned.
func (h *Host) eraseFiles(ctx context.Context, e *kv.Erasure, sessions []events.Ref) error {
	for _, session := range sessions {
		h.shell.RemoveHome(session)
	}
	store := kv.New(h.bus)
	specs, err := store.Specs(ctx)
	if err != nil {
		return err
	}
	var own []string
	for _, spec := range specs {
		for _, folder := range agents.OwnFolders(spec, e.Of, sessions) {
			own = append(own, folder)
			if spec.Host != cmp.Or(h.opts.HostName, agents.DefaultHost) {
				addOutOfReach(&e.Erased, fmt.Sprintf("their folders under %s on the host %s", spec.Workspace, spec.Host))
			} else if err := removeFolder(folder, &e.Erased); err != nil {
				return err
			}
		}
	}
	for hash, spec := range specs {
		// The preset is pinned with the folder of the run that called it, whose path has the owner's name.
		holds := func(folder string) bool {
			return strings.HasPrefix(spec.Workspace+string(filepath.Separator), folder+string(filepath.Separator))
		}
		if spec.Name == agents.Explore().Name && slices.ContainsFunc(own, holds) {
			if err := store.RemoveSpec(ctx, hash); err != nil {
				return err
			}
		}
	}
	return nil
}

// removeFolder also removes read-only folders, which a command may have made.
func removeFolder(dir string, report *kv.Erased) error {
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := os.RemoveAll(dir); err != nil {
		makeWritable(dir)
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
	}
	report.Folders++
	return nil
}

// makeWritable does what it can, and follows no link out of dir.
func makeWritable(dir string) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return
	}
	defer root.Close()
	_ = fs.WalkDir(root.FS(), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = root.Chmod(path, 0o700)
		}
		return nil
	})
}

func addOutOfReach(report *kv.Erased, what string) {
	if !slices.Contains(report.OutOfReach, what) {
		report.OutOfReach = append(report.OutOfReach, what)
	}
}
