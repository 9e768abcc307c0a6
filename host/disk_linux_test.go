package host_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
)

const megabyte = 1 << 20

// smallDisk is a real file system of a few megabytes, and the host that stores on it.
type smallDisk struct {
	t    *testing.T
	ctx  context.Context
	dir  string
	host *host.Host
	js   jetstream.JetStream
	// workspace is "" unless the host has skills.
	workspace string
	// reopened counts the restarts of the embedded server.
	reopened atomic.Int32
}

// onSmallDisk runs the test again in a user and mount namespace of its own, where it may mount a tmpfs.
func onSmallDisk(t *testing.T, options string, test func(*smallDisk)) {
	const inside, refused = "KEEL_TEST_IN_NAMESPACE", "cannot mount a tmpfs"
	t.Parallel()
	if os.Getenv(inside) != "" {
		d := &smallDisk{t: t, ctx: t.Context(), dir: t.TempDir()}
		if err := syscall.Mount("tmpfs", d.dir, "tmpfs", 0, options); err != nil {
			t.Skipf("%s: %v", refused, err)
		}
		t.Cleanup(func() { assert.NoError(t, syscall.Unmount(d.dir, syscall.MNT_DETACH)) })
		test(d)
		return
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout=5m", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	cmd.Env = append(os.Environ(), inside+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Skipf("cannot make a user namespace: %v", err)
	}
	if strings.Contains(string(out), refused) {
		t.Skip(refused + " in a user namespace")
	}
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
}

// Write takes the host's log.
func (d *smallDisk) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "reopening the store") {
		d.reopened.Add(1)
	}
	return d.t.Output().Write(line)
}

func (d *smallDisk) start() {
	h, err := host.Start(d.ctx, host.Options{
		Data: filepath.Join(d.dir, "store"), Listen: "127.0.0.1:0", Open: true, Workspace: d.workspace, Logger: slog.New(slog.NewTextHandler(d, nil)),
		Providers: []providers.Service{{Name: "fake", Provider: scripted.New(scripted.Say("done"))}},
		Agents:    []agents.Agent{{Name: events.DefaultAgent, Model: "fake/m"}},
	})
	require.NoError(d.t, err)
	nc := keeltest.NATS{URL: h.URL()}.Connect(d.t)
	d.t.Cleanup(func() {
		select {
		case err := <-h.Failed():
			assert.NoError(d.t, err)
		default:
		}
		assert.NoError(d.t, h.Close())
	})
	d.host = h
	d.js, err = jetstream.New(nc)
	require.NoError(d.t, err)
}

func (d *smallDisk) stop() { require.NoError(d.t, d.host.Close()) }

// store asks in sessions of their own until the store has about so many bytes, and returns the sessions.
func (d *smallDisk) store(bytes uint64) (sessions []string) {
	for {
		account, err := d.js.AccountInfo(d.ctx)
		require.NoError(d.t, err)
		inbox, err := d.js.Stream(d.ctx, "KEEL_PROMPTS") // Its prompts have been passed, and are about to go.
		require.NoError(d.t, err)
		if account.Store >= bytes+inbox.CachedInfo().State.Bytes {
			return sessions
		}
		session := fmt.Sprint("s", len(sessions))
		answer, err := d.host.Client().Ask(d.ctx, "", keel.Prompt{Session: session, Text: strings.Repeat("word ", 40_000)})
		require.NoError(d.t, err)
		require.Equal(d.t, events.StatusCompleted, answer.Status)
		sessions = append(sessions, session)
	}
}

func (d *smallDisk) fillerPath() string { return filepath.Join(d.dir, "filler") }

// fill plays another program, which takes all of the disk but some bytes.
func (d *smallDisk) fill(leave int64) {
	filler, err := os.OpenFile(d.fillerPath(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	require.NoError(d.t, err)
	defer filler.Close()
	for err == nil {
		_, err = filler.Write(make([]byte, 64<<10))
	}
	require.ErrorIs(d.t, err, syscall.ENOSPC)
	info, err := filler.Stat()
	require.NoError(d.t, err)
	require.NoError(d.t, filler.Truncate(info.Size()-leave))
}

func (d *smallDisk) refusesPrompts() {
	d.t.Helper()
	_, err := d.host.Client().Prompt(d.ctx, "", keel.Prompt{Text: "one more"})
	require.ErrorIs(d.t, err, keel.ErrFull)
	_, err = d.js.Publish(d.ctx, "keel.prompt.default", []byte("one more"))
	require.ErrorContains(d.t, err, "the store is full")
}

func (d *smallDisk) delete(sessions []string) {
	for _, session := range sessions {
		require.NoError(d.t, d.host.Client().DeleteSession(d.ctx, "", session))
	}
}

func (d *smallDisk) takesPromptsAgain() {
	d.t.Helper()
	var ref events.Ref
	keeltest.Eventually(d.t, "a prompt to be taken", func() bool {
		var err error
		ref, err = d.host.Client().Prompt(d.ctx, "", keel.Prompt{Text: "again", ID: "again"})
		return err == nil
	})
	d.completes(ref.Run)
}

func (d *smallDisk) completes(run string) {
	d.t.Helper()
	log := keeltest.Collect(d.t, d.host.Client().Follow(keeltest.Context(d.t), run))
	require.Equal(d.t, events.StatusCompleted, log.Ended().Status, log.Ended().Error)
}

func TestOnAFullDiskPromptsAreRefusedUntilSessionsAreDeleted(t *testing.T) {
	for name, c := range map[string]struct {
		stored uint64
		fill   func(*smallDisk)
	}{
		"nearly full at the start": {42 * megabyte, func(d *smallDisk) { d.stop(); d.fill(10 * megabyte); d.start() }},
		"full at the start":        {24 * megabyte, func(d *smallDisk) { d.stop(); d.fill(0); d.start() }},
		"filled while up":          {24 * megabyte, func(d *smallDisk) { d.fill(0) }},
		"full with no reserve": {24 * megabyte, func(d *smallDisk) {
			d.stop()
			require.NoError(d.t, os.Remove(filepath.Join(d.dir, "store", "jetstream", "$G", "reserve")))
			d.fill(0)
			d.start()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			onSmallDisk(t, "size=128m", func(d *smallDisk) {
				d.start()
				sessions := d.store(c.stored)
				c.fill(d)
				d.refusesPrompts()
				d.delete(sessions)
				d.takesPromptsAgain()
			})
		})
	}
}

// The streams' own limits were set while the disk had room, and add up to more than it has left.
func TestAnUpgradeAndAFirstTriggerGetTheirStreamsOnANearlyFullDisk(t *testing.T) {
	onSmallDisk(t, "size=512m", func(d *smallDisk) {
		d.start()
		require.NoError(t, d.js.DeleteKeyValue(d.ctx, "KEEL_MCP"))
		d.stop()
		require.NoError(t, syscall.Mount("", d.dir, "", syscall.MS_REMOUNT, "size=12m"))

		d.workspace = t.TempDir()
		skill := filepath.Join(d.workspace, "skills", "orders")
		require.NoError(t, os.MkdirAll(skill, 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(skill, "SKILL.md"),
			[]byte("---\nname: orders\ndescription: Handles an order.\ntrigger: {type: event, event: shop.ordered}\n---\nDo it.\n"), 0o600))
		d.start()
		_, err := d.js.KeyValue(d.ctx, "KEEL_MCP")
		require.NoError(t, err)
		keeltest.Eventually(t, "the trigger's subject to be stored", func() bool {
			name, _ := d.js.StreamNameBySubject(d.ctx, "shop.ordered")
			return name == bus.EventStream
		})
	})
}

func TestAHostOutlastsAProgramThatKeepsFillingTheDisk(t *testing.T) {
	onSmallDisk(t, "size=40m", func(d *smallDisk) {
		d.start()
		sessions := d.store(megabyte)
		keeltest.Eventually(t, "some of the reserve to be taken", func() bool {
			d.fill(0)
			_, err := d.host.Client().Prompt(d.ctx, "", keel.Prompt{Text: "one more"})
			require.ErrorIs(t, err, keel.ErrFull)
			reserve, err := os.Stat(filepath.Join(d.dir, "store", "jetstream", "$G", "reserve"))
			return err == nil && reserve.Size() < 4*megabyte
		})
		d.delete(sessions)
		require.NoError(t, os.Remove(d.fillerPath()))
		d.takesPromptsAgain()
	})
}

// overrun makes a write that passed the account's limit just before the disk filled.
func (d *smallDisk) overrun(subject string) {
	b, err := bus.New(d.host.Conn())
	require.NoError(d.t, err)
	defer b.Store.LiftLimit()()
	ctx, cancel := context.WithTimeout(d.ctx, 300*time.Millisecond)
	defer cancel()
	_, err = d.js.Publish(ctx, subject, make([]byte, megabyte))
	require.Error(d.t, err)
}

func TestDeletesGoThroughAfterAWriteUnderWayFindsTheDiskFull(t *testing.T) {
	for name, subject := range map[string]string{"the sessions": "$KV.KEEL_SESSIONS.large", "the log": "keel.log.large"} {
		t.Run(name, func(t *testing.T) {
			onSmallDisk(t, "size=128m", func(d *smallDisk) {
				d.start()
				sessions := d.store(16 * megabyte) // Enough to fill a block. A stream's newest gives nothing back.
				d.stop()
				d.start() // A start may draw on the reserve, and so may a purge. Neither must hand it to the filler.
				bucket, err := d.js.Stream(d.ctx, "KV_KEEL_SESSIONS")
				require.NoError(t, err)
				for range 4 {
					d.fill(0)
					require.NoError(t, bucket.Purge(d.ctx, jetstream.WithPurgeSubject("$KV.KEEL_SESSIONS.none")))
				}
				d.overrun(subject)

				d.delete(sessions[1:])
				d.takesPromptsAgain()
				assert.Positive(t, d.reopened.Load())
				runs, err := keeltest.Items(d.host.Client().Runs(d.ctx, keel.Filter{Session: sessions[0]}))
				require.NoError(t, err)
				require.Len(t, runs, 1)
				d.completes(runs[0].ID)
			})
		})
	}
}

// The server's health check shows only the errors of publishes.
func TestTheStoreIsReopenedAfterACompactionFindsTheDiskFull(t *testing.T) {
	onSmallDisk(t, "size=128m", func(d *smallDisk) {
		d.start()
		bulk, err := d.js.CreateStream(d.ctx, jetstream.StreamConfig{Name: "bulk"})
		require.NoError(t, err)
		for range 10 {
			_, err := d.js.Publish(d.ctx, "bulk", make([]byte, megabyte))
			require.NoError(t, err)
		}
		d.fill(0)
		for seq := uint64(2); seq <= 5; seq++ { // The last leaves under half of the first block in use.
			_ = bulk.DeleteMsg(d.ctx, seq)
		}

		keeltest.Eventually(t, "the store to be reopened", func() bool { return d.reopened.Load() > 0 })
		keeltest.Eventually(t, "a delete to go through", func() bool { return bulk.DeleteMsg(d.ctx, 6) == nil })
		for _, seq := range []uint64{1, 7, 8, 9, 10} {
			_, err := bulk.GetMsg(d.ctx, seq)
			assert.NoError(t, err)
		}
	})
}

// A disk that is out of inodes shows free space, so a write is sure to fail.
func TestTheStoreIsReopenedAfterAWriteFindsTheDiskFull(t *testing.T) {
	onSmallDisk(t, "size=128m,nr_inodes=1000", func(d *smallDisk) {
		d.start()
		ref, err := d.host.Client().Prompt(d.ctx, "", keel.Prompt{Text: "before"})
		require.NoError(t, err)
		d.completes(ref.Run)
		_, err = d.js.CreateStream(d.ctx, jetstream.StreamConfig{Name: "bulk"})
		require.NoError(t, err)
		require.NoError(t, os.Mkdir(d.fillerPath(), 0o700))
		for err == nil {
			_, err = os.MkdirTemp(d.fillerPath(), "")
		}
		for err = nil; err == nil; {
			ctx, cancel := context.WithTimeout(d.ctx, 3*time.Second)
			_, err = d.js.Publish(ctx, "bulk", make([]byte, 3*megabyte))
			cancel()
		}

		require.NoError(t, os.RemoveAll(d.fillerPath()))
		keeltest.Eventually(t, "the store to be reopened", func() bool { return d.reopened.Load() > 0 })
		d.takesPromptsAgain()
		d.completes(ref.Run)
		_, err = d.js.Publish(keeltest.Context(t), "bulk", nil)
		assert.NoError(t, err)
	})
}

func TestSendersAtOnceCannotOverrunASmallDisk(t *testing.T) {
	for _, size := range []int{20 << 10, 400 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			onSmallDisk(t, "size=40m", func(d *smallDisk) {
				d.start()
				accepted := make(chan events.Ref, 10_000)
				// Each round ends when all are refused. The last has none accepted.
				for round := 0; round == 0 || d.awaitRuns(accepted) > 0; round++ {
					var senders sync.WaitGroup
					for sender := range 8 {
						senders.Go(func() { d.sendUntilRefused(fmt.Sprint(round, "-", sender), sender%2 == 0, size, accepted) })
					}
					senders.Wait()
				}
				account, err := d.js.AccountInfo(d.ctx)
				require.NoError(t, err)
				assert.Greater(t, account.Store, uint64(5*megabyte), "prompts are not refused long before the disk is full")
				assert.Zero(t, d.reopened.Load(), "writes that found the disk full")
			})
		})
	}
}

func (d *smallDisk) sendUntilRefused(name string, byPublish bool, size int, accepted chan<- events.Ref) {
	for i := 0; ; i++ {
		id, text := fmt.Sprint(name, "-", i), strings.Repeat("word ", size/5)
		var err error
		if byPublish {
			_, err = d.js.Publish(keeltest.Context(d.t), "keel.prompt.default", fmt.Appendf(nil, `{"id":%q,"text":%q}`, id, text))
		} else {
			_, err = d.host.Client().Prompt(d.ctx, "", keel.Prompt{ID: id, Text: text})
		}
		if err != nil {
			assert.ErrorContains(d.t, err, "the store is full")
			return
		}
		accepted <- events.RefOf(events.DefaultAgent, "", id)
	}
}

// awaitRuns sees each accepted prompt to its end, and then waits for the inbox to open, if it will soon.
func (d *smallDisk) awaitRuns(accepted <-chan events.Ref) (runs int) {
	for ; len(accepted) > 0; runs++ {
		d.completes((<-accepted).Run)
	}
	b, err := bus.New(d.host.Conn())
	require.NoError(d.t, err)
	keeltest.Eventually(d.t, "the inbox to open, or the store to be full", func() bool {
		room, err := b.Store.Usage(d.ctx)
		return err == nil && (!room.Refusing || room.Used > room.Limit/2)
	})
	return runs
}
