package files_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools"
)

func (d *desk) reason(name string, a args) string {
	raw, err := json.Marshal(a)
	require.NoError(d, err)
	tool := d.tools[slices.IndexFunc(d.tools, func(tool tools.Tool) bool { return tool.Spec().Name == name })]
	return tool.(tools.Guarded).ApprovalReason(d.Context(), tools.Call{Arguments: raw, Workspace: d.dir})
}

func TestEveryEnvFileAndStoreIsPrivateButNoTemplate(t *testing.T) {
	secrets := tree{
		".env.local": "secret", "app/.env.production": "secret", "keel.yaml.bak": "secret", ".keel-DRAFT.tmp": "secret",
		"other/keel-format": "secret", "other/token": "secret", ".config/keel/token": "secret",
	}
	d := newDesk(t, secrets)
	d.policy.Secrets = []string{d.path(".config/keel")}
	d.put(tree{"plain": "", ".env.example": "KEY=", ".environment": ""})
	for path := range secrets {
		d.refusesEverywhere(path, "private to Keel")
	}
	d.refusesEverywhere(".env.new", "private to Keel")
	assert.Contains(t, d.ok("find_text", args{"text": "secret", "include_ignored": true}), "no matches")
	d.ok("edit", args{"path": ".env.example", "old_text": "KEY", "new_text": "TOKEN"})
	d.ok("rm", args{"path": ".environment"})
}

func TestASkillChangesOnlyInAnApprovedCall(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "new") }))
	defer server.Close()
	edit := args{"path": "skills/a/SKILL.md", "old_text": "old", "new_text": "new"}
	for _, call := range []struct {
		tool string
		args args
	}{
		{"write_file", args{"path": "skills/b/SKILL.md", "content": "new"}},
		{"write_file", args{"path": "link/a/references/new.md", "content": "new"}},
		{"write_file", args{"path": "shared/SKILL.md", "content": "new"}},
		{"write_file", args{"path": "more/skills/c/SKILL.md", "content": "new"}},
		{"edit", edit},
		{"batch_edit", args{"edits": []args{{"path": "mine/skills/SKILL.md", "old_text": "old", "new_text": "new"}, edit}}},
		{"mkdir", args{"path": "skills/b"}},
		{"rm", args{"path": "skills", "recursive": true}},
		{"rename", args{"path": "skills/a", "destination": "out"}},
		{"rename", args{"path": "mine", "destination": "more"}},
		{"rename", args{"path": "link", "destination": "more"}},
		{"copy", args{"path": "mine", "destination": "skills/mine"}},
		{"download_file", args{"url": server.URL, "path": "skills/a/SKILL.md"}},
	} {
		d := newDesk(t, tree{"skills/a/SKILL.md": "old", "skills/s": "-> ../shared", "mine/skills/SKILL.md": "old", "link": "-> skills"})
		d.policy.Skills = append(d.policy.Skills, d.path("skills/s"), d.path("more/skills"))
		d.agent.Download.Allow = []string{"127.0.0.1"}
		before := d.tree()
		assert.Contains(t, d.reason(call.tool, call.args), "it changes skills", call)
		d.fails(call.tool, call.args, "a person has approved")
		assert.Equal(t, before, d.tree())
		d.approved = true
		d.ok(call.tool, call.args)
	}
}

func TestReadingASkillNeedsNoApprovalAndApprovalOpensNoSecret(t *testing.T) {
	d := newDesk(t, tree{"skills/a/SKILL.md": "text", "plain": ""})
	assert.Equal(t, "text", d.ok("read_file", args{"path": "skills/a/SKILL.md"}))
	out := args{"path": "skills/a", "destination": "mine"}
	assert.Empty(t, d.reason("copy", out))
	d.ok("copy", out)
	d.approved = true
	d.refusesEverywhere("skills/a/.env", "private to Keel")
}

func TestALinkThatIsSwappedInLeadsNowhere(t *testing.T) {
	d := newDesk(t, tree{"keel.yaml": "secret", "folder/keel.yaml": "mine", "link": "-> ."})
	var done atomic.Bool
	var swapper sync.WaitGroup
	swapper.Go(func() {
		for !done.Load() {
			for _, name := range []string{"folder", "link"} {
				_ = os.Rename(d.path(name), d.path("swapped"))
				_ = os.Rename(d.path("swapped"), d.path(name))
			}
		}
	})
	for range 3000 {
		result, _ := d.call(t.Context(), "read_file", args{"path": "swapped/keel.yaml"})
		if !assert.NotEqual(t, "secret", result.Output) {
			break
		}
		_, _ = d.call(t.Context(), "rm", args{"path": "swapped/keel.yaml"})
	}
	done.Store(true)
	swapper.Wait()
	assert.FileExists(t, d.path("keel.yaml"))
}

func TestNoDownloadReachesKeel(t *testing.T) {
	keel := httptest.NewServer(http.NotFoundHandler())
	defer keel.Close()
	other := httptest.NewServer(http.RedirectHandler(keel.URL, http.StatusFound))
	defer other.Close()
	d := newDesk(t, nil)
	d.policy.Servers = []netip.AddrPort{keel.Listener.Addr().(*net.TCPAddr).AddrPort()}
	d.agent.Download.Allow = []string{"127.0.0.1"}
	for _, url := range []string{keel.URL, other.URL} {
		d.fails("download_file", args{"url": url, "path": "a"}, "Keel's own servers")
	}
}
