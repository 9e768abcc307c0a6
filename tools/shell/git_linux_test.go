package shell_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func needsProgram(t *testing.T, name string) string {
	path, err := exec.LookPath(name)
	if err != nil {
		t.Skip(err)
	}
	return path
}

// asUser runs a command outside the sandbox.
func (r *rig) asUser(command string) string {
	r.t.Helper()
	cmd := exec.Command("sh", "-ec", command)
	cmd.Dir, cmd.Env = r.call.Workspace, []string{"PATH=" + os.Getenv("PATH")}
	out, err := cmd.CombinedOutput()
	require.NoError(r.t, err, string(out))
	return string(out)
}

// repository returns a project that has committed "code" and the tracked files, each with the text "old".
func repository(t *testing.T, tracked ...string) (r *rig, dir string) {
	needsProgram(t, "git")
	r, dir = project(t)
	for _, name := range append(tracked, "code") {
		write(t, dir+"/"+name, "old\n")
	}
	r.asUser("git init -q; git config user.name a; git config user.email a@example.com; git add -A; git commit -qm first")
	return r, dir
}

func TestGitTidiesAroundUntrackedProtectedFiles(t *testing.T) {
	protected := append([]string{"skills/a/SKILL.md", ".env-prod", "odd [*] name/.env"}, secretFiles...)
	for _, tidy := range []string{
		"git stash -u", "env -i PATH=$PATH git clean -fd", "git clean -fdx", "cd app; git -C .. clean -ffdx",
		"git stash -u; git stash pop; test -e new -a -e app/new; git clean -fd",
		"printf 'new\n.keel\n.env\n' > .git/info/exclude; git clean -fdX",
	} {
		t.Run(tidy, func(t *testing.T) {
			r, dir := repository(t)
			for _, name := range protected {
				write(t, dir+"/"+name, secret)
			}
			write(t, dir+"/.keel/.gitignore", "*")
			assert.NotContains(t, r.run("set -e; touch new app/new; "+tidy), "warning")
			assert.NoFileExists(t, dir+"/new")
			assert.NoFileExists(t, dir+"/app/new")
			for _, name := range protected {
				assert.Equal(t, secret, string(must(os.ReadFile(dir+"/"+name))))
			}
		})
	}
}

func TestGitRefusesToStashAllBeforeItBegins(t *testing.T) {
	r, dir := repository(t)
	write(t, dir+"/.keel/token", secret)
	r.refuses("touch new; git stash -a", "use --include-untracked")
	assert.Empty(t, r.asUser("test -e new; git stash list"))
}

func TestGitSkipsTrackedSecrets(t *testing.T) {
	for name, c := range map[string]struct{ change, status string }{
		"just committed": {"true", ""},
		"touched":        {"touch -d tomorrow .env.test app/.env keel.yaml", ""},
		"edited":         {"echo " + secret + " | tee .env.test app/.env keel.yaml", " M .env.test\n M app/.env\n M keel.yaml\n"},
		"user's mark":    {"git update-index --skip-worktree app/.env; echo " + secret + " | tee .env.test app/.env", " M .env.test\n"},
	} {
		t.Run(name, func(t *testing.T) {
			r, _ := repository(t, ".env.test", "app/.env", "keel.yaml")
			r.asUser(c.change)
			const state = "cat .env.test app/.env keel.yaml; git ls-files -v; ls .git/index*"
			before := r.asUser(state)
			out := r.run(`set -e; echo 1 >> code; git status --short; git diff --name-only; git diff HEAD --name-only; git grep -l ^1
				git diff > ~/patch; git stash -q; git diff --exit-code; git stash pop -q; git commit -qam second
				echo 2 >> code; git add -A; git commit -qm third; echo 3 >> code; git reset -q --hard; git checkout -q -- .
				echo 4 >> code; (cd app; git rebase -q --autostash --force-rebase HEAD~); git restore .; git status --short`)
			assert.Regexp(t, "^ M code\ncode\ncode\ncode\n", out)
			assert.NotRegexp(t, `\.env|keel\.yaml|error`, out)
			assert.Equal(t, before, r.asUser(state))
			assert.Equal(t, c.status, r.asUser("git status --short"))
			assert.Equal(t, "code\n", r.asUser("git diff --name-only HEAD~2 HEAD"))
		})
	}
}

func TestGitCommitsASkillButDoesNotResetIt(t *testing.T) {
	r, _ := repository(t, "skills/a/SKILL.md", "skills/a/gone")
	r.asUser("echo new > skills/a/SKILL.md; rm skills/a/gone")
	r.run("set -e; echo 1 >> code; git stash; git stash pop; git reset --hard; git commit -am second")
	assert.Equal(t, "new\n", r.asUser("git status --short; git show HEAD:skills/a/SKILL.md"))
}

func TestGitSearchesPastUnchangedSecrets(t *testing.T) {
	r, _ := repository(t, ".env.test", "keel.yaml")
	r.asUser("touch -d yesterday .env.test keel.yaml; git update-index --refresh")
	assert.Equal(t, "code\n", r.run("git grep -l old"))
}

func TestGitNeverRecordsAPlaceholder(t *testing.T) {
	r, dir := repository(t, ".env.test")
	write(t, dir+"/.env.test", secret)
	write(t, dir+"/.env", secret)
	before := r.asUser("git ls-files -s")
	for _, git := range []string{"git", needsProgram(t, "git")} {
		for _, command := range []string{"add -f .env", "add .env.test", "add -A", "commit -am x", "update-index --add .env .env.test", "diff"} {
			out, err := r.try(git + " " + command)
			if err != nil {
				out += err.Error()
			}
			assert.NotRegexp(t, secret+"|Bus error|short read", out)
			assert.Equal(t, before, r.asUser("git ls-files -s"), command)
		}
	}
}

func TestGitTakesOffTheMarksThatAKillLeft(t *testing.T) {
	r, dir := repository(t, ".env.test")
	write(t, dir+"/.env.test", secret)
	write(t, dir+"/.git/hooks/pre-commit", "#!/bin/sh\nkill -9 $(cut -d' ' -f4 /proc/$PPID/stat); exit 1")
	r.run("git commit --allow-empty -m second; true")
	require.Empty(t, r.asUser("git status --short"))
	r.run("git add -A")
	assert.Equal(t, " M .env.test\n", r.asUser("git status --short"))
}

func TestStatAndOpenAgreeOnASecret(t *testing.T) {
	for program, command := range map[string]string{
		"cp":    "cp -r . ~/copy; cp -a . .env .keel/token ~/copy",
		"tar":   "tar cf - . | tar xf - -C ~/copy",
		"rsync": "rsync -a . ~/copy",
	} {
		t.Run(program, func(t *testing.T) {
			needsProgram(t, program)
			r, _ := project(t, "keel.yaml", ".env", "app/.env.local", ".keel/token")
			r.asUser("touch -d @1000 .env")
			assert.Equal(t, "0 1000\n0\n", r.run("set -eo pipefail; stat -c '%s %Y' .env; stat -c %s keel.yaml; mkdir ~/copy; "+
				command+"; diff -r -x token . ~/copy; find ~/copy -type f -exec cat {} +"))
		})
	}
}

func TestAChildsEndDoesNotInterruptStat(t *testing.T) {
	needsProgram(t, "dash")
	r, _ := project(t, "file")
	assert.Equal(t, "(no output)", r.run(`dash -c 'for i in $(seq 300); do true & for j in 1 2 3 4 5; do [ -f file ] || echo missed; done; done; wait'`))
}
