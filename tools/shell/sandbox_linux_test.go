package shell_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/shell"
)

const denied = "Permission denied"

func needs(t *testing.T, checks ...func() error) {
	for _, check := range checks {
		if err := check(); err != nil {
			t.Skip(err)
		}
	}
}

func TestTheSandboxKeepsToItsPaths(t *testing.T) {
	needs(t, process.CanSandbox)
	r := newRig(t, shell.Options{})
	outside := write(t, filepath.Join(t.TempDir(), "file"), "text")
	r.run(`mkdir a b && touch a/f && ln a/f b/f && mv a/f "$TMPDIR" && touch ~/f && head -c1 /dev/urandom > /dev/null`)
	r.refuses("cat "+outside, denied)
	r.refuses("ln -s "+outside+" link && cat link", denied)
	r.refuses("ls ..", denied)

	r.call.Spec.Exec.Read = []string{outside, "/no/such/path"}
	assert.Equal(t, "text", r.run("cat "+outside))
	r.refuses("echo > "+outside, denied)

	r.call.Spec.Exec.Write = []string{filepath.Dir(outside)}
	r.run("rm " + outside)

	r.call.Spec.Exec.Read, r.call.Spec.Exec.Write, r.call.Spec.Exec.Sandbox = nil, nil, new(false)
	r.run("touch " + outside)
}

func TestALinkWidensNoGrant(t *testing.T) {
	needs(t, process.CanSandbox)
	r := newRig(t, shell.Options{})
	outside := write(t, filepath.Join(t.TempDir(), "file"), "text")
	r.call.Spec.Exec.Write = []string{filepath.Join(r.call.Workspace, "out")}
	r.run("ln -s " + filepath.Dir(outside) + " out")
	r.refuses("cat out/file", denied)

	r.call.Spec.Exec.Write = []string{r.run(`printf %s "${HOME%/*}"`)}
	r.run(`rm -r ~ && ln -s ` + filepath.Dir(outside) + ` ~`)
	r.refuses("cat ~/file", denied)
}

func TestSessionsDoNotShareAHome(t *testing.T) {
	needs(t, process.CanSandbox)
	r := newRig(t, shell.Options{})
	file := r.run(`touch ~/f && printf %s ~/f`)
	r.call.Session = "another"
	r.refuses("cat "+file, denied)
}

func TestProgramsOnPathRunAndTheirNeighboursStayShut(t *testing.T) {
	needs(t, process.CanSandbox)
	home := t.TempDir()
	write(t, home+"/.tool/bin/greet", "#!/bin/sh\ncat "+write(t, home+"/.tool/lib/words", "hello"))
	path := strings.Join([]string{home + "/.tool/bin", home, home + "/bin", os.Getenv("PATH")}, ":")
	r := newRig(t, shell.Options{Env: map[string]string{"HOME": home, "PATH": path}})
	assert.Equal(t, "hello", r.run("greet"))
	r.refuses("cat "+write(t, home+"/.tool/credentials", "key"), denied)
	r.refuses("cat "+write(t, home+"/lib/notes", "mine"), denied)
}

func TestTCPNeedsNetwork(t *testing.T) {
	needs(t, process.CanSandbox, process.CanLimitSignals)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	connect := "echo > /dev/tcp/" + strings.Replace(listener.Addr().String(), ":", "/", 1)

	r := newRig(t, shell.Options{})
	r.refuses(connect, denied)
	r.call.Spec.Exec.Network = true
	r.run(connect)
}

func TestUDPNeedsNetwork(t *testing.T) {
	needs(t, process.CanSandbox)
	listener, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	send := "echo > /dev/udp/" + strings.Replace(listener.LocalAddr().String(), ":", "/", 1)

	r := newRig(t, shell.Options{})
	r.refuses(send, denied)
	r.call.Spec.Exec.Network = true
	r.run(send)
}

func TestTheRuntimeIsOutOfReach(t *testing.T) {
	needs(t, process.CanSandbox, process.CanLimitSignals)
	r := newRig(t, shell.Options{})
	for _, pid := range []string{fmt.Sprint(os.Getpid()), "$PPID"} {
		r.refuses("wc -c /proc/"+pid+"/environ", denied)
		r.refuses("kill -0 "+pid, "not permitted")
	}
	assert.Regexp(t, `^CapEff:\s+0+[0b]\n$`, r.run("grep CapEff /proc/self/status"))
}

func TestEverydayProgramsWorkInTheSandbox(t *testing.T) {
	home := t.TempDir()
	write(t, home+"/.gitconfig", "[user]\nname = Ada \\\"L\\\" King\nemail = ada@example.com\n[github]\ntoken = hunter2\n")
	r := newRig(t, shell.Options{Env: map[string]string{"HOME": home}})
	write(t, r.call.Workspace+"/package.json", `{"scripts": {"test": "node -p 6*7"}}`)
	for program, c := range map[string]struct{ command, want string }{
		"git": {`git init -q && git add -A && git commit -qm first && git log --format=%an`, `Ada "L" King`},
		"go":  {`go mod init m && echo 'package main; func main() { println(6*7) }' > m.go && go build -n . && echo built`, "built"},
		"npm": {`npm test`, "42"},
	} {
		t.Run(program, func(t *testing.T) {
			if _, err := exec.LookPath(program); err != nil {
				t.Skip(err)
			}
			out, err := r.try(c.command)
			require.NoError(t, err)
			assert.Contains(t, out, c.want)
		})
	}
	if process.CanSandbox() == nil {
		assert.NotContains(t, r.run("cat ~/.gitconfig"), "hunter2")
	}
}
