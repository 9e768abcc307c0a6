package proctree

import (
	"errors"
	"fmt"
	"os"

	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/walls"
)

// The first versions of Landlock that can do each thing.
const (
	abiRenames = 2
	abiTCP     = 4
	abiSignals = 6
	abiSockets = 9
)

// CanSandbox says why no command can be given a [Sandbox] here.
func CanSandbox() error {
	if err := needLandlock(abiRenames, "the sandbox needs Linux 5.19 or later, with Landlock enabled"); err != nil {
		return err
	}
	if auditArch == 0 {
		return errors.New("the sandbox needs an amd64 or arm64 processor")
	}
	return try(Sandbox{})
}

// CanIsolate says why no command can be given namespaces here.
func CanIsolate() error { return try(Sandbox{Isolate: true}) }

// CanWall says why no command can be given [Walls] here.
func CanWall() error {
	return try(Sandbox{Walls: &Walls{Rule: func() walls.Rule { return walls.Rule{} }}})
}

// CanWallServers says why no command with a network can be kept from Keel's servers here.
func CanWallServers() error {
	if err := needLandlock(abiTCP, "this kernel's Landlock does not limit TCP (Linux 6.7 does)"); err != nil {
		return err
	}
	borrowed, err := borrow(os.Getpid(), unix.Stderr)
	if err != nil {
		return fmt.Errorf("the system call pidfd_getfd is refused: %w", err)
	}
	return unix.Close(borrowed)
}

// CanLimitSignals says why a sandboxed command can signal other processes here.
func CanLimitSignals() error {
	return needLandlock(abiSignals, "this kernel's Landlock does not limit signals (Linux 6.12 does)")
}

// CanLimitSockets says why, without namespaces, a sandboxed command can connect to any Unix socket here.
func CanLimitSockets() error {
	return needLandlock(abiSockets, "this kernel's Landlock does not limit Unix sockets")
}

func needLandlock(version int, lack string) error {
	if abi, _ := ll.LandlockGetABIVersion(); abi < version {
		return errors.New(lack)
	}
	return nil
}

// try runs a command that opens a file, since a container or a security module can refuse at any step.
func try(s Sandbox) error {
	s.Read = []string{"/"}
	tree, err := Start(Command{Args: []string{"/bin/sh", "-c", "exec < /dev/null"}, Dir: "/", Sandbox: &s})
	if err != nil {
		return err
	}
	if exit := tree.Wait(); exit.Code != 0 {
		return fmt.Errorf("a command in it cannot open a file (%s)", exit)
	}
	return nil
}
