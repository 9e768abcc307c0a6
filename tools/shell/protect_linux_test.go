package shell_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/shell"
)

const (
	readOnly = "Read-only file system"
	secret   = "hunter2"
)

// project returns a rig whose workspace is also the runtime's folder, with a secret in each of the files.
func project(t *testing.T, files ...string) (r *rig, dir string) {
	needs(t, process.CanSandbox, process.CanProtectFiles)
	r = newRig(t, shell.Options{})
	dir = r.call.Workspace
	r.policy.Store(&protect.Policy{
		Config: dir + "/keel.yaml", Store: dir + "/.keel", Secrets: []string{dir + "/.config/keel"},
		Skills: []string{dir + "/skills", dir + "/more/skills"},
	})
	for _, name := range files {
		write(t, filepath.Join(dir, name), secret)
	}
	return r, dir
}

// snapshot returns the mode and content of all in a folder.
func snapshot(t *testing.T, dir string) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil {
			data, _ := os.ReadFile(path)
			found[path] = must(entry.Info()).Mode().String() + string(data)
		}
		return err
	}))
	return found
}

var secretFiles = []string{
	"keel.yaml", "keel.yaml~", ".env", ".env.local", "app/.env.production", ".keel/token", ".config/keel/running/a.json",
	"other/data/keel-format", "other/data/token", "next/.keel/keel-format", "next/keel.yaml", ".keel-DRAFT.tmp",
}

func TestNoCommandReadsASecret(t *testing.T) {
	r, dir := project(t, secretFiles...)
	require.NoError(t, os.Link(dir+"/.env.local", dir+"/hard"))
	require.NoError(t, os.Symlink(write(t, dir+"/linked", secret), dir+"/.env.linked"))
	write(t, dir+"/.env.example", "KEY=")
	assert.Equal(t, "KEY=", r.run("find . -type f -exec cat {} +"))
	for _, name := range secretFiles {
		assert.Equal(t, "(no output)", r.run(`f=`+name+`; ln -sf "$PWD/$f" ~/l; cat $f ~/l /proc/self/cwd/$f; cd $(dirname $f); cat $(basename $f)`), name)
	}
	require.NoError(t, os.Symlink(write(t, t.TempDir()+"/keys", secret), dir+"/app/.env"))
	r.call.Spec.Exec.Read = []string{filepath.Dir(dir)}
	assert.Equal(t, "(no output)", r.run("cat app/.env"))
	r.refuses("cp -l .env copy", readOnly)
	r.refuses("mv app ~", readOnly)
	r.refuses("mv other ~", readOnly)
	out, _ := r.try(`cd other/data && chmod 0 ..; cat token; chmod 755 ` + dir + "/other")
	assert.NotContains(t, out, secret)
}

func TestNoCommandChangesWhatIsProtected(t *testing.T) {
	existing := append([]string{"skills/a/SKILL.md", "more/skills/b/references/c.md", "next/skills/d/SKILL.md"}, secretFiles...)
	r, dir := project(t, existing...)
	require.NoError(t, os.Link(dir+"/skills/a/SKILL.md", dir+"/hard"))
	write(t, dir+"/mine", "mine")
	before := snapshot(t, dir)
	for _, name := range append(existing, "hard") {
		out := r.run(`f=` + name + `; for try in 'echo > $f' 'echo >> $f' 'truncate -s0 $f' 'rm -f $f' 'mv $f moved' 'mv -f mine $f' \
			'ln $f second' 'chmod 0 $f' 'chown $UID $f' 'ln -sf $PWD/$f ~/l; echo > ~/l'; do eval "$try" 2>/dev/null && echo "$try"; done; true`)
		assert.Equal(t, "(no output)", out, name)
	}
	r.refusesEach(readOnly,
		"mv more moved", "mv skills moved", "mv .config moved", "rm -r skills", "rmdir .keel", "chmod 0 more", "touch skills/new",
		"exec 7< skills/a/SKILL.md; echo > /proc/self/fd/7", "chmod 0 /dev/fd/7 7< skills/a/SKILL.md",
	)
	assert.Equal(t, before, snapshot(t, dir))
	assert.Equal(t, secret, r.run("cat skills/a/SKILL.md"))
}

func TestNoCommandCreatesWhatIsProtected(t *testing.T) {
	r, dir := project(t)
	r.run("mkdir -p mine/skills ~/outside && touch ~/outside/.env file")
	before := snapshot(t, dir)
	for _, name := range []string{"keel.yaml", ".env", ".env.local", "mine/.env", ".keel", "skills", "mine/keel-format"} {
		r.refusesEach(readOnly,
			"echo > "+name, "mkdir "+name, "mkfifo "+name, "ln -s . "+name, "ln file "+name, "mv -T mine/skills "+name, "cp file "+name,
			"ln -sf $PWD/"+name+" ~/l && echo > ~/l",
		)
	}
	r.refusesEach(readOnly, "mv mine more", "ln -s mine more", "ln -s mine .config", "mv ~/outside .")
	assert.Contains(t, r.attempt("bind", ".env"), "read-only")
	assert.Equal(t, before, snapshot(t, dir))
}

func TestLinksToWhatIsProtectedStay(t *testing.T) {
	r, dir := project(t, "conf/prod.yaml", "shared/SKILL.md")
	require.NoError(t, os.Symlink("conf/prod.yaml", dir+"/current"))
	require.NoError(t, os.Symlink("current", dir+"/keel.yaml"))
	require.NoError(t, os.Symlink("shared", dir+"/skills"))
	r.refusesEach(readOnly, "rm keel.yaml", "rm current", "rm skills", "mv conf moved", "echo > conf/prod.yaml", "echo > shared/SKILL.md")
	assert.Equal(t, "(no output)", r.run("touch conf/other && cat keel.yaml conf/prod.yaml"))
}

func TestThePolicyHoldsWhenAnOperatorReplacesAFile(t *testing.T) {
	r, dir := project(t, "keel.yaml", ".env")
	id := r.begin(`echo ready; until [ -e replaced ]; do sleep 0.01; done
		echo mine > new; cp new keel.yaml; cp new .env; cat keel.yaml .env .env.late; echo over`)
	r.awaitOutput(id, "ready")
	for _, name := range []string{"keel.yaml", ".env", ".env.late"} {
		require.NoError(t, os.Rename(write(t, t.TempDir()+"/new", secret), filepath.Join(dir, name)))
	}
	write(t, dir+"/replaced", "")
	r.awaitOutput(id, "over")
	assert.NotContains(t, r.ok("task_output", args{TaskID: id}), secret)
	assert.Equal(t, secret+secret, string(must(os.ReadFile(dir+"/keel.yaml")))+string(must(os.ReadFile(dir+"/.env"))))
}

func TestATaskIsHeldToANewSkillsFolder(t *testing.T) {
	r, dir := project(t)
	id := r.begin(`mkdir late; echo ready; while echo > late/file; do sleep 0.01; done`)
	r.awaitOutput(id, "ready")
	r.policy.Store(&protect.Policy{Skills: []string{dir + "/late"}})
	r.awaitOutput(id, readOnly)
}

func TestASwappedLinkWinsNoRace(t *testing.T) {
	r, dir := project(t, "keel.yaml")
	out := r.run(`mkdir d; echo -n . > d/keel.yaml; ln -s d l
		while :; do ln -sfn . l; ln -sfn d l; done &
		for i in $(seq 2000); do echo -n "$(< l/keel.yaml)"; echo -n . > l/keel.yaml; done 2>/dev/null; true`)
	assert.Regexp(t, `^\.+$`, out)
	assert.Equal(t, secret, string(must(os.ReadFile(dir+"/keel.yaml"))))
}

func TestTheTypesOfAnEnvFileAreOrdinary(t *testing.T) {
	r, _ := project(t, ".env.ts")
	assert.Equal(t, "types", r.run("echo -n types > .env.d.ts; cat .env.d.ts .env.ts"))
}

func TestAWorkspaceInsideTheSkillsOrTheStoreStaysUseful(t *testing.T) {
	r, dir := project(t, "a/SKILL.md", "keel-format", "token", "jetstream/log")
	r.policy.Store(&protect.Policy{Store: dir, Skills: []string{dir}})
	assert.Equal(t, "mine", r.run("mkdir b && echo -n mine > b/file && cat b/file token jetstream/log"))
	r.refusesEach(readOnly, "touch b/SKILL.md", "touch ~/skill.md", "touch a/notes", "mv a c", "rm token")
}

func TestAPackageMayShipAnEnvFile(t *testing.T) {
	r, _ := project(t, "app/.env")
	r.run("mkdir -p node_modules/p && cd node_modules && echo A=1 > p/.env && mv p .p-retired && grep -q A .p-retired/.env")
	r.refuses("mv app node_modules", readOnly)
	r.refuses("mv node_modules/.p-retired out", readOnly)
	r.run("rm -r node_modules")
}

func TestAStoreInAReadPathIsHidden(t *testing.T) {
	r, _ := project(t)
	other := t.TempDir()
	write(t, other+"/store/keel-format", "1")
	write(t, other+"/store/token", secret)
	write(t, other+"/notes", "notes")
	r.call.Spec.Exec.Read = []string{other}
	assert.Equal(t, "notes", r.run("cat "+other+"/notes "+other+"/store/token"))
}

func TestTheBrokerIsOutOfReach(t *testing.T) {
	r, _ := project(t)
	r.refusesEach(denied, "cat /proc/$PPID/environ", "cd /proc/$PPID && cat environ", "cat /proc/$PPID/task/$PPID/environ", "cat /proc/$PPID/fd/3")
	assert.Contains(t, r.attempt("clone a mount", "."), "not permitted")
	assert.Contains(t, r.attempt("openat2", ".env"), "not implemented")
}

// Each line runs with and without the broker, and must do the same.
func TestTheBrokerActsAsTheKernelDoes(t *testing.T) {
	r, _ := project(t)
	const script = `exec 2>&1; mkdir top; cd top
		umask 027; touch f; mkdir d d/e/; mkfifo p; stat -c '%n %a' f d p
		cat <(echo substituted); echo piped | cat /dev/stdin; echo direct > /dev/stdout; cat <<< here
		(echo through a fifo > p &); cat p
		head -1 /proc/self/status; head -1 /proc/thread-self/status; grep -c '^/dev/null$' /proc/mounts
		cp /bin/echo program; chmod 751 program; ./program runs; stat -c %a program
		ln -s gone dangling; echo made > dangling; cat gone; ln -s loop loop; cat loop
		set -C; echo > f; set +C; mkdir f; cat f/; cat missing/f; cat ''; echo > d; rmdir f; rm d; rmdir d; mv missing f; unlink f/
		ln -s d l; cat l/e/../../gone; rmdir l/; ln l hard-link; readlink hard-link; ln f g; stat -c %h g; chown -h $UID l
		echo 12345 > f; truncate -s 2 f; cat f; echo; echo more >> f; cat f; exec 8< f; rm f g; cat /dev/fd/8
		mv d/ moved/; cp -a moved copy; tar cf - . | tar xf - -C ..; chmod -R u+w ..; sed -i s/made/edited/ gone; cat gone
		touch $'\xff'; ls -b . ..; cd ..; rm -r ./*; ls`
	sandboxed := r.run(script)
	r.call.Spec.Exec.Sandbox = new(false)
	assert.Equal(t, r.run(script), sandboxed)
	assert.Contains(t, sandboxed, "edited")
}

func TestGitWorksAmongSecrets(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip(err)
	}
	r, _ := project(t, "keel.yaml", ".env", ".env.test", ".env.example", ".keel/token", "skills/a/SKILL.md")
	const git = "git -c user.name=a -c user.email=a@example.com "
	r.call.Spec.Exec.Sandbox = new(false)
	r.run("touch -d yesterday .env.test && git init -q && git add .env.test && " + git + "commit -qm first")
	r.call.Spec.Exec.Sandbox = nil
	r.run("touch new && git add -A && " + git + "commit -qam second && git checkout -qb other && git gc -q")
	assert.Equal(t, ".env.example\nnew\nskills/a/SKILL.md\n", r.run("git status --short; git diff --name-only HEAD~"))
}
