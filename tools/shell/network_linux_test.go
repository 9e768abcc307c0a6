package shell_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/shell"
)

const succeeded = "<nil>"

// ways are what a command can try that no shell can. The test's own executable runs them.
var ways = map[string]func(argument string) error{
	"tcp": func(to string) error {
		_, err := net.Dial("tcp", to)
		return err
	},
	"udp":          send(unix.SOCK_DGRAM, 0, 0),
	"fast open":    send(unix.SOCK_STREAM, 0, unix.MSG_FASTOPEN),
	"blocking tcp": connect(unix.IPPROTO_TCP),
	"mptcp":        connect(unix.IPPROTO_MPTCP),
	"io_uring": func(string) error {
		var params [120]byte
		_, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
		return errnoOrNil(errno)
	},
	"bind": func(path string) error {
		_, err := net.Listen("unix", path)
		return err
	},
	"talk to itself": func(network string) error {
		listener, err := net.Listen(network, map[string]string{"unix": "socket", "tcp": "127.0.0.1:0"}[network])
		if err == nil {
			_, err = net.Dial(network, listener.Addr().String())
		}
		return err
	},
	"clone a mount": func(path string) error {
		_, err := unix.OpenTree(unix.AT_FDCWD, path, 0)
		return err
	},
	"openat2": func(path string) error {
		_, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{})
		return err
	},
}

func errnoOrNil(errno unix.Errno) error {
	if errno != 0 {
		return errno
	}
	return nil
}

func onSocket(kind, protocol int, use func(fd int, to unix.Sockaddr) error) func(string) error {
	return func(address string) error {
		fd, err := unix.Socket(unix.AF_INET, kind, protocol)
		if err != nil {
			return err
		}
		to := netip.MustParseAddrPort(address)
		return use(fd, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})
	}
}

func connect(protocol int) func(string) error {
	return onSocket(unix.SOCK_STREAM, protocol, unix.Connect)
}

func send(kind, protocol, flags int) func(string) error {
	return onSocket(kind, protocol, func(fd int, to unix.Sockaddr) error { return unix.Sendto(fd, []byte("hi"), flags, to) })
}

// attempt returns the error of one of the ways, in a command.
func (r *rig) attempt(way, argument string) string {
	r.t.Helper()
	self := must(os.Executable())
	r.call.Spec.Exec.Read = []string{filepath.Dir(self)}
	return r.run(fmt.Sprintf("KEEL_TEST_WAY=%q %s %q 2>/dev/null", way, self, argument))
}

func listen(t *testing.T) netip.AddrPort {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.Addr().(*net.TCPAddr).AddrPort()
}

func TestWithoutNetworkNoSocketLeadsOut(t *testing.T) {
	needs(t, process.CanSandbox)
	r, server := newRig(t, shell.Options{}), listen(t).String()
	for _, way := range []string{"tcp", "udp", "mptcp", "fast open"} {
		assert.Contains(t, r.attempt(way, server), "permission denied", way)
	}
	assert.Contains(t, r.attempt("io_uring", ""), "not implemented")
	assert.Equal(t, succeeded, r.attempt("talk to itself", "unix"))
}

func TestWithNetworkOnlyKeelIsOutOfReach(t *testing.T) {
	needs(t, process.CanSandbox, process.CanProtectFiles, process.CanProtectServers)
	r, keel, other := newRig(t, shell.Options{}), listen(t), listen(t)
	// The second stands for a server elsewhere, whose port means nothing here.
	r.policy.Store(&protect.Policy{Servers: []netip.AddrPort{keel, netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), other.Port())}})
	r.call.Spec.Exec.Network = true
	for _, way := range []string{"tcp", "blocking tcp"} {
		assert.Equal(t, succeeded, r.attempt(way, other.String()))
		for _, host := range []string{"127.0.0.1", "0.0.0.0"} {
			assert.Contains(t, r.attempt(way, fmt.Sprint(host, ":", keel.Port())), "permission denied")
		}
	}
	r.refuses(fmt.Sprint("echo > /dev/tcp/::ffff:127.0.0.1/", keel.Port()), "/dev/tcp")
	assert.Contains(t, r.attempt("mptcp", keel.String()), "not supported")
	assert.Contains(t, r.attempt("fast open", keel.String()), "not supported")
	assert.Contains(t, r.attempt("io_uring", ""), "not implemented")
	assert.Equal(t, succeeded, r.attempt("udp", other.String()))
	assert.Equal(t, succeeded, r.attempt("talk to itself", "tcp"))
	assert.Equal(t, succeeded, r.attempt("talk to itself", "unix"))
}
