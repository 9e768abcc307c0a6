package files_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/files"
)

// refusesEverywhere gives path to each tool, in each place that takes one.
func (d *desk) refusesEverywhere(path, want string) {
	d.Helper()
	for _, name := range []string{"ls", "exists", "read_file", "view_image", "mkdir"} {
		d.fails(name, args{"path": path}, want)
	}
	d.fails("glob", args{"path": path, "pattern": "*"}, want)
	d.fails("find_text", args{"path": path, "text": "secret"}, want)
	d.fails("write_file", args{"path": path, "content": "x"}, want)
	d.fails("edit", args{"path": path, "old_text": "secret", "new_text": "x"}, want)
	d.fails("download_file", args{"path": path, "url": ""}, want)
	d.fails("copy", args{"path": path, "destination": "new"}, want)
	if _, err := os.Readlink(d.path(path)); err == nil {
		return // The rest act on a link itself, which does no harm.
	}
	d.fails("rm", args{"path": path, "recursive": true}, want)
	d.fails("rename", args{"path": path, "destination": "new"}, want)
	d.fails("rename", args{"path": "plain", "destination": path, "overwrite": true}, want)
	d.fails("copy", args{"path": "plain", "destination": path, "overwrite": true}, want)
}

func TestNoToolLeavesTheWorkspace(t *testing.T) {
	d := newDesk(t, tree{"plain": "", "../out/file": "secret", "up": "-> ../out", "link": "-> ../out/file", "dangling": "-> ../out/new"})
	d.put(tree{"absolute": "-> " + d.path("../out")})
	before := d.tree()
	for _, path := range []string{"..", "../out/file", "a/../../out/new", d.path("../out/file"), "up", "up/file", "up/new/deep", "link", "dangling", "absolute/file"} {
		d.refusesEverywhere(path, "outside the workspace")
	}
	d.fails("glob", args{"pattern": "../out/*"}, "outside the workspace")
	assert.Contains(t, d.ok("find_text", args{"text": "secret"}), "no matches")
	assert.Equal(t, before, d.tree())
}

func TestNoToolTouchesWhatIsPrivate(t *testing.T) {
	for name, content := range map[string]tree{
		"existing":    {".env": "secret", "app/.env": "secret", "keel.yaml": "secret", "state/store/log": "secret"},
		"yet to come": {},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDesk(t, content)
			d.put(tree{"plain": "", "to-env": "-> app/.env", "to-config": "-> keel.yaml", "to-state": "-> state", "here": "-> ."})
			before := d.tree()
			for _, path := range []string{
				".env", ".ENV", ".env/x", "app/.env", "keel.yaml", "Keel.yaml", "keel.yaml/x", d.path("keel.yaml"), "state/store", "state/store/log",
				"state/store/new", "to-env", "to-config", "to-state/store/log", "here/here/keel.yaml",
			} {
				d.refusesEverywhere(path, "private to Keel")
			}
			assert.Contains(t, d.ok("find_text", args{"text": "secret", "include_ignored": true}), "no matches")
			assert.NotRegexp(t, `\.env|keel\.yaml|store`, d.ok("ls", nil)+d.ok("glob", args{"pattern": "**"}))
			assert.Equal(t, before, d.tree())
		})
	}
}

func TestAFolderThatHoldsSomethingPrivateStaysPut(t *testing.T) {
	content := tree{"app/deep/.env": "secret", "state/store/log": "secret"}
	d := newDesk(t, content)
	for path, want := range map[string]string{"app": "private", "state": "private", ".": "workspace itself"} {
		d.fails("rm", args{"path": path, "recursive": true}, want)
		d.fails("rename", args{"path": path, "destination": "new"}, want)
		d.fails("copy", args{"path": path, "destination": "new"}, want)
	}
	assert.Equal(t, content, d.tree())
}

func TestAFolderCannotCreateAPrivatePath(t *testing.T) {
	d := newDesk(t, tree{"mine/store/log": "forged", "link": "-> mine"})
	d.fails("rename", args{"path": "mine", "destination": "state"}, "private")
	d.fails("rename", args{"path": "link", "destination": "state"}, "private")
	d.fails("copy", args{"path": "mine", "destination": "state"}, "private")
}

func TestPrivatePathsThatAreLinks(t *testing.T) {
	d := newDesk(t, tree{
		"plain": "", ".env": "-> keys", "keys": "secret",
		"keel.yaml": "-> current", "current": "-> conf/prod.yaml", "conf/prod.yaml": "secret",
		"state": "-> disk", "disk/store/log": "secret",
	})
	require.NoError(t, os.Link(d.path("keys"), d.path("hard")))
	for _, path := range []string{"keys", "hard", "conf/prod.yaml", "disk/store/log"} {
		d.refusesEverywhere(path, "private")
	}
	for _, path := range []string{"keel.yaml", "current", "conf", "state", "disk"} {
		d.fails("rm", args{"path": path, "recursive": true}, "private")
	}
	assert.Contains(t, d.ok("find_text", args{"text": "secret"}), "no matches")
}

func TestLinksInsideTheWorkspaceWork(t *testing.T) {
	d := newDesk(t, tree{"real/deep/a": "old", "real/b": "b", "link": "-> real/deep/a", "deep": "-> real/deep", "back": "-> deep/../b", "loop": "-> loop"})
	d.put(tree{"absolute": "-> " + d.path("real"), "../alias": "-> work"})
	d.dir, d.tools = d.path("../alias"), files.Tools(noPolicy)

	d.ok("edit", args{"path": "link", "old_text": "old", "new_text": "new"})
	assert.Equal(t, "new", d.ok("read_file", args{"path": d.path("absolute/deep/a")}))
	assert.Equal(t, "b", d.ok("read_file", args{"path": "back"}))
	d.fails("read_file", args{"path": "loop"}, "too many links")
	d.ok("rm", args{"path": "deep", "recursive": true})
	assert.Equal(t, "new", d.ok("read_file", args{"path": "link"}))
}
