package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/nats-io/nats.go"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers/scripted"
)

// serveKeel is `runtime --nats URL --config FILE`, with the offline model added.
// It serves until its standard input closes, and so never outlives the example.
func serveKeel(url, config string) error {
	h, err := host.Start(context.Background(), host.Options{
		NATS: url, Config: config, Logger: demo.Logger(), Providers: demo.Providers(scripted.React(offline)),
	})
	if err != nil {
		return err
	}
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, h.Close())
}

// answerApprovals is a back office. All that it has of Keel is the client, on a connection of its own.
func answerApprovals(url string, approve bool) error {
	ctx := context.Background()
	nc, err := nats.Connect(url)
	if err != nil {
		return err
	}
	defer nc.Close()
	client, err := keel.New(nc)
	if err != nil {
		return err
	}
	answer, reason := client.Deny, "Finance must look at it first."
	if approve {
		answer, reason = client.Approve, ""
	}
	for call, err := range client.Approvals(ctx, keel.ApprovalFilter{}) {
		if err != nil {
			return err
		}
		if err := answer(ctx, call.Run, keel.Verdict{CallID: call.CallID, By: "back-office", Reason: reason}); err != nil {
			return err
		}
	}
	return nil
}

// program is this executable again, as another process.
func program(ctx context.Context, args ...string) *exec.Cmd {
	self, err := os.Executable()
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Stderr, cmd.Err = os.Stderr, errors.Join(cmd.Err, err)
	return cmd
}

// startKeel returns once Keel is ready, with a function that sends it SIGKILL.
func startKeel(ctx context.Context, url, config string) (kill func(), err error) {
	cmd := program(ctx, "keel", url, config)
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	if !bufio.NewScanner(out).Scan() {
		return nil, fmt.Errorf("starting Keel: %w", cmd.Wait())
	}
	demo.Say("Keel is process %d.", cmd.Process.Pid)
	return func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // It reports the kill.
	}, nil
}
