//go:build linux

package chaos

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

var (
	erasedUser = events.Caller{Tenant: "acme", User: "zqxann"}
	keptUser   = events.Caller{Tenant: "acme", User: "zqxan"}
)

func erasurePlan() plan {
	return plan{
		{name: "main", agent: events.DefaultAgent, caller: erasedUser, jobs: []*job{{name: "job-7001", steps: [][]action{{delegate}}}}},
		{name: "main", agent: events.DefaultAgent, caller: keptUser, jobs: []*job{{name: "job-8001"}}},
	}
}

// recordErasure leaves the store as a kctl erase does that is killed at once.
func (u *users) recordErasure() {
	require.NoError(u.t, kv.New(u.bus).SaveErasure(u.ctx, kv.Erasure{ID: "test", Of: erasedUser.Owner()}))
}

func (u *users) erasureIsFinished() bool {
	ctx, cancel := context.WithTimeout(u.ctx, time.Second)
	defer cancel()
	e, err := kv.New(u.bus).Erasure(ctx, "test")
	return err == nil && !e.Finished.IsZero()
}

func (u *users) judgeErasure() {
	keeltest.Eventually(u.t, "the erasure's end", u.erasureIsFinished)
	left, err := u.client.EraseUser(u.ctx, erasedUser.Tenant, erasedUser.User, keel.EraseOptions{DryRun: true})
	require.NoError(u.t, err)
	assert.Zero(u.t, left.Sessions)
	kept, err := u.client.For(keptUser).Session(u.ctx, "", "main")
	require.NoError(u.t, err)
	assert.Len(u.t, kept.Turns, 1)
	u.mustBeClean()
}

func TestACrashWhileAUserIsErased(t *testing.T) {
	t.Parallel()
	// The victim's first writes are those of its start. The sweep ends once it outlives the erasure.
	for write, crashed := 1+*seed%chosenStride(), true; crashed; write += chosenStride() {
		crashed = false
		t.Run(fmt.Sprint("after #", write), func(t *testing.T) {
			p, server := erasurePlan(), keeltest.Server(t)
			tr := newTrial(t, runtimeBinary, p, 0)
			u := tr.connectUsers(server)
			wire := tr.crashProxy(strings.TrimPrefix(server.URL, "nats://"), crashPoint{fmt.Sprint("#", write), true})
			victim, successor := tr.worker("victim", "--nats", wire.address), tr.worker("successor", "--nats", server.URL)
			successor.start()
			u.play(p, 0, func() {})
			successor.stop(syscall.SIGTERM)
			u.recordErasure()
			wire.armed.Store(true)
			require.NoError(t, victim.spawn())
			keeltest.Eventually(t, "a crash, or the erasure's end", func() bool {
				crashed = wire.deaf.Load()
				return crashed || u.erasureIsFinished()
			})
			victim.kill()
			successor.start()
			u.judgeErasure()
		})
	}
}

func TestKillsWhileTheStoreIsWiped(t *testing.T) {
	t.Parallel()
	p := erasurePlan()
	tr := newTrial(t, runtimeBinary, p, 0)
	store := filepath.Join(tr.dir, "store")
	runtime, u := tr.startEmbeddedBy(func(flags ...string) *process { return tr.worker("runtime", append(flags, "--data", store)...) })
	u.play(p, 0, func() {})
	u.recordErasure()
	runtime.kill()

	kills := 0
	for _, delay := range []time.Duration{0, time.Millisecond, 3 * time.Millisecond, 10 * time.Millisecond} {
		staging := filepath.Join(store, "jetstream", "$G", "wiped")
		require.NoError(t, os.RemoveAll(staging))
		require.NoError(t, runtime.spawn())
		// A wipe may be over in a few milliseconds, so this looks more often than a wait for a condition does.
		for giveUp := time.Now().Add(5 * time.Second); time.Now().Before(giveUp); time.Sleep(100 * time.Microsecond) {
			if _, err := os.Stat(staging); err == nil {
				time.Sleep(delay)
				kills++
				break
			}
		}
		runtime.kill()
	}
	assert.Positive(t, kills)
	runtime.start()
	u.judgeErasure()
	require.NoError(t, filepath.WalkDir(store, func(path string, _ fs.DirEntry, _ error) error {
		data, _ := os.ReadFile(path) // A folder has none, and the server may have removed a file.
		assert.False(t, bytes.Contains(data, []byte("job-7001")) || bytes.Contains(data, []byte(erasedUser.User)), path)
		return nil
	}))
}
