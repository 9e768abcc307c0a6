package index

import (
	"bytes"
	"database/sql"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/listing"
)

func TestARunIsListedAsSoonAsItIsStored(t *testing.T) {
	r := newRig(t, 0)
	r.start()
	for i := range 20 {
		prompt := fmt.Sprint("prompt ", i)
		r.write(prompt, completed)
		require.Equal(t, []string{prompt}, r.indexed(keel.Filter{Search: prompt, Status: events.StatusCompleted}))
	}
}

func TestOrdersAndPages(t *testing.T) {
	r := newRig(t, 0)
	r.start()
	spent := func(dollars float64, tokens int) events.Data {
		return events.RunEnded{Status: events.StatusCompleted, Usage: events.Usage{Dollars: dollars, Input: tokens}}
	}
	slowest := r.write("slowest")
	r.write("dearest", spent(2, 1))
	r.write("unpriced", spent(0, 9000))
	r.write("unended")
	r.write("cheap", spent(0.000001, 1))
	slowest.todo = []events.Data{spent(1, 1)}
	r.advance(slowest)
	_, err := r.fast.Prompt(r.ctx, "a", keel.Prompt{Text: "queued"})
	require.NoError(t, err)
	assert.Equal(t, []string{"queued", "cheap", "unended", "unpriced", "dearest", "slowest"}, r.indexed(keel.Filter{}))
	assert.Equal(t, []string{"dearest", "slowest", "cheap", "unpriced", "unended", "queued"}, r.indexed(keel.Filter{Sort: keel.SortCost}))
	byTime := r.indexed(keel.Filter{Sort: keel.SortTime})
	assert.Equal(t, []string{"slowest", "unended", "queued"}, []string{byTime[0], byTime[4], byTime[5]})

	_, err = keeltest.Items(r.fast.Runs(r.ctx, keel.Filter{Sort: keel.SortCost, After: r.list(r.fast, keel.Filter{})[0].Cursor}))
	require.ErrorIs(t, err, keel.ErrBadCursor)
	for _, bad := range []keel.Filter{{Sort: "size"}, {Search: strings.Repeat("x", 257)}, {Agents: []string{"["}}, {Labels: map[string]string{"": ""}}} {
		_, err = keeltest.Items(r.fast.Runs(r.ctx, bad))
		require.ErrorIs(t, err, keel.ErrBadFilter)
	}
}

func TestAListGoesOnFromTheStoreWhenItsIndexStops(t *testing.T) {
	r := newRig(t, 0)
	r.start()
	for i := range 100 {
		r.write(fmt.Sprint(i), events.ApprovalRequested{CallID: "c", Arguments: []byte("{}")})
	}
	var runs []keel.Run
	for run, err := range r.fast.Runs(r.ctx, keel.Filter{}) {
		require.NoError(t, err)
		runs = append(runs, run)
		r.stop()
	}
	assert.Len(t, runs, 100)
	assert.Equal(t, r.list(r.slow, keel.Filter{}), runs)

	r.start()
	waiting := map[string]int{}
	for approval, err := range r.fast.Approvals(r.ctx, keel.ApprovalFilter{}) {
		require.NoError(t, err)
		waiting[approval.Run]++
		require.Equal(t, 1, waiting[approval.Run])
		r.stop()
	}
	assert.Len(t, waiting, 100)
}

func TestAFrozenIndexHoldsUpNoList(t *testing.T) {
	r := newRig(t, 0)
	r.write("one", completed)
	_, err := r.fastConn.Subscribe(listing.FindSubject, func(*nats.Msg) {})
	require.NoError(t, err)
	assert.Len(t, r.list(r.fast, keel.Filter{}), 1)
	r.start()
	assert.Equal(t, []string{"one"}, r.indexed(keel.Filter{}))
}

func TestAnIndexThatCannotBeTrustedIsBuiltAgain(t *testing.T) {
	for name, spoil := range map[string]func(*rig){
		"removed":         func(r *rig) { require.NoError(r.t, os.RemoveAll(r.dir)) },
		"not a database":  func(r *rig) { require.NoError(r.t, os.WriteFile(r.path(), bytes.Repeat([]byte("junk"), 9000), 0o600)) },
		"cut short":       func(r *rig) { require.NoError(r.t, os.Truncate(r.path(), 5000)) },
		"another schema":  func(r *rig) { r.edit("PRAGMA user_version = 2; DELETE FROM runs") },
		"ahead of a log":  func(r *rig) { r.edit("DELETE FROM runs; " + setMark("$.Log.Seq", "1000")) },
		"another message": func(r *rig) { r.edit("DELETE FROM runs; " + setMark("$.Log.Time", "'2020-01-01T00:00:00Z'")) },
		"a restored store": func(r *rig) {
			r.edit("DELETE FROM runs")
			require.NoError(r.t, r.bus.JetStream().DeleteStream(r.ctx, bus.ErasureStream))
		},
		"behind the erasures": func(r *rig) {
			r.edit("DELETE FROM runs")
			require.NoError(r.t, r.bus.Runs.Erase(r.ctx, "r_other", 0))
			require.NoError(r.t, r.bus.Streams.Purge(r.ctx, bus.ErasureStream, ">", 0))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 0)
			r.write("sealed", completed)
			r.seal()
			r.write("logged", completed)
			r.start()
			r.stop()
			spoil(r)
			r.start()
			assert.Equal(t, []string{"logged", "sealed"}, r.indexed(keel.Filter{}))
		})
	}
}

func setMark(path, value string) string {
	return fmt.Sprintf("UPDATE checkpoint SET checkpoint = json_set(CAST(checkpoint AS TEXT), '%s', %s)", path, value)
}

func (r *rig) edit(statements string) {
	db, err := sql.Open("sqlite", "file:"+url.PathEscape(r.path()))
	require.NoError(r.t, err)
	defer db.Close()
	_, err = db.ExecContext(r.ctx, statements)
	require.NoError(r.t, err)
}

func TestAnIndexThatIsRemovedInUseIsBuiltAgain(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows removes no open file")
	}
	r := newRig(t, 0)
	r.write("before", completed)
	r.start()
	require.NoError(t, os.RemoveAll(r.dir))
	r.write("after", completed)
	assert.Len(t, r.list(r.fast, keel.Filter{}), 2)
	keeltest.Eventually(t, "a new file", func() bool { _, err := os.Stat(r.path()); return err == nil })
	assert.Equal(t, []string{"after", "before"}, r.indexed(keel.Filter{}))
	for _, path := range []string{r.path(), r.path() + "-wal"} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, os.FileMode(0o600), info.Mode())
	}
}

func TestAScrubLeavesNoByteOfAnErasedRun(t *testing.T) {
	r := newRig(t, 0)
	r.start()
	call := events.ApprovalRequested{CallID: "c", Arguments: []byte(`{"to":"zqmarker"}`)}
	erased := []*script{r.write("zqmarker waits", call), r.write("zqmarker ended", completed)}
	r.write("kept", completed)
	require.Len(t, r.indexed(keel.Filter{Search: "zqmarker"}), 2)
	require.NotEmpty(t, r.filesWith("qmarker"))
	for _, s := range erased {
		require.NoError(t, r.bus.Runs.Erase(r.ctx, s.first.Run, 0))
	}
	require.NoError(t, r.bus.Runs.ScrubIndexes(r.ctx))
	assert.Equal(t, []string{"kept"}, r.indexed(keel.Filter{}))
	assert.Empty(t, r.filesWith("qmarker"))
	assert.Zero(t, r.indexFailures.Load())
}

func (r *rig) filesWith(marker string) (names []string) {
	entries, err := os.ReadDir(r.dir)
	require.NoError(r.t, err)
	for _, entry := range entries {
		content, err := os.ReadFile(filepath.Join(r.dir, entry.Name()))
		require.NoError(r.t, err)
		if bytes.Contains(content, []byte(marker)) {
			names = append(names, entry.Name())
		}
	}
	return names
}

func TestProcessesShareAFolderAndAbandonedFilesGo(t *testing.T) {
	root, created := t.TempDir(), time.Now()
	dir := DirFor(root, created)
	held, err := claimFile(dir)
	require.NoError(t, err)
	defer held.release()
	abandoned, err := claimFile(dir)
	require.NoError(t, err)
	require.NotEqual(t, held.path, abandoned.path)
	abandoned.release()

	assert.NotEqual(t, dir, DirFor(root, created.Add(time.Second)))
	assert.FileExists(t, abandoned.path, "it may be about to restart")
	for _, f := range []*file{held, abandoned} {
		require.NoError(t, os.Chtimes(f.path, time.Time{}, time.Now().Add(-2*abandonedAfter)))
	}
	assert.Equal(t, dir, DirFor(root, created))
	assert.FileExists(t, held.path)
	assert.NoFileExists(t, abandoned.path)
}
