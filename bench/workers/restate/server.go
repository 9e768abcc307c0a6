package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/bench/internal/work"
)

// The ports are free, because the network is this process's own.
const node, admin, ingress = "127.0.0.1:5122", "127.0.0.1:9070", "127.0.0.1:8080"

const config = `
disable-telemetry = true
log-filter = "error"
default-num-partitions = 1
listen-mode = "tcp"
bind-address = "` + node + `"
advertised-address = "http://` + node + `"

[admin]
bind-address = "` + admin + `"
disable-web-ui = true

[ingress]
bind-address = "` + ingress + `"

[log-server]
rocksdb-disable-wal-fsync = %t
`

// startServer refuses to run where there is a way out: Restate looks for a newer
// release at every start, whatever its config says.
func startServer(setup work.Setup) (stop func() error, err error) {
	if err := raiseLoneLoopback(); err != nil {
		return nil, err
	}
	path := filepath.Join(setup.Dir, "restate.toml")
	if err := os.WriteFile(path, fmt.Appendf(nil, config, !setup.Flush), 0o600); err != nil {
		return nil, err
	}
	server := exec.Command(setup.Server, "--no-logo", "--config-file", path)
	server.Dir, server.Env, server.Stdout, server.Stderr = setup.Dir, []string{"HOME=" + setup.Dir}, os.Stderr, os.Stderr
	return func() error {
		err := server.Process.Kill()
		_ = server.Wait() // It says that the server was killed.
		return err
	}, server.Start()
}

// raiseLoneLoopback knows a new network namespace by every interface being down, even loopback.
func raiseLoneLoopback() error {
	interfaces, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 {
			return errors.New("this worker must be started in a new network namespace")
		}
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	loopback, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	loopback.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, loopback)
}
