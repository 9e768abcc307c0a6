package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"example.com/examples/internal/demo"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
)

// serveKeel is `runtime --config FILE --data DIR --http ADDRESS`, with the offline model added.
// It serves until its standard input closes, and so never outlives the example.
func serveKeel(dir, address string) error {
	errorsOnly := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	h, err := host.Start(context.Background(), host.Options{
		Config: filepath.Join(dir, "project", "keel.yaml"), Data: filepath.Join(dir, "store"), HTTP: address, HTTPToken: os.Getenv("KEEL_HTTP_TOKEN"),
		Logger: errorsOnly, Providers: demo.Providers(scripted.React(offline)),
	})
	if err != nil {
		return err
	}
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, h.Close())
}

// keelProcess is this executable again, as Keel. It keeps its store and its address through a restart.
type keelProcess struct {
	dir, address, token string
	env                 []string
	cmd                 *exec.Cmd
}

func newKeelProcess(dir string, env []string) (*keelProcess, error) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	token := rand.Text()
	return &keelProcess{dir: dir, address: free.Addr().String(), token: token, env: append(env, "KEEL_HTTP_TOKEN="+token)}, free.Close()
}

func (k *keelProcess) url() string { return "http://" + k.address }

// start returns once Keel is ready.
func (k *keelProcess) start(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, self, "keel", k.dir, k.address)
	cmd.Env, cmd.Stderr = append(os.Environ(), k.env...), os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		return err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	if !bufio.NewScanner(out).Scan() {
		return fmt.Errorf("starting Keel: %w", cmd.Wait())
	}
	k.cmd = cmd
	demo.Say("Keel is process %d.", cmd.Process.Pid)
	return nil
}

func (k *keelProcess) kill() {
	_ = k.cmd.Process.Kill()
	_ = k.cmd.Wait() // It reports the kill.
}

// awaitParked returns once a run waits.
func (k *keelProcess) awaitParked(ctx context.Context) error {
	for {
		runs, err := request(ctx, http.MethodGet, k.url()+"/v1/runs?status=waiting", k.token, "")
		if err != nil || strings.Contains(string(runs), `"waiting"`) {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}
