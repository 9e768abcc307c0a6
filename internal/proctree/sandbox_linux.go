package proctree

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"
)

// confinerName is a helper that confines itself and then becomes the command.
// The supervisor stays outside, where the command can neither trace nor signal it.
const confinerName = "keel-sandbox"

// The first versions of Landlock that can do each thing.
const (
	abiRenames = 2
	abiTCP     = 4
	abiSignals = 6
)

// Init functions run locked to one thread, and so what confine does to its thread
// passes to the command.
func init() { become(confinerName, confine) }

// CanSandbox says why no command can be given a [Sandbox] here.
func CanSandbox() error {
	if abi, _ := ll.LandlockGetABIVersion(); abi < abiRenames {
		return errors.New("the sandbox needs Linux 5.19 or later, with Landlock enabled")
	}
	return nil
}

// SandboxGaps says what a [Sandbox] cannot enforce here.
func SandboxGaps() error {
	switch abi, _ := ll.LandlockGetABIVersion(); {
	case abi < abiTCP:
		return errors.New("this kernel's Landlock limits neither TCP (Linux 6.7 does) nor signals (6.12 does)")
	case abi < abiSignals:
		return errors.New("this kernel's Landlock does not limit signals (Linux 6.12 does)")
	}
	return nil
}

// CanIsolate says why no command can be given namespaces here. It has to try,
// since a container or a security module can refuse at any step.
func CanIsolate() error {
	process, err := spawnConfined(order{Sandbox: &Sandbox{Isolate: true}}, &syscall.SysProcAttr{})
	if err == nil {
		_, err = process.Wait()
	}
	return err
}

func spawnConfined(o order, attr *syscall.SysProcAttr) (*os.Process, error) {
	if o.Sandbox.Isolate {
		unshare(attr, o.Sandbox.Network)
	}
	cmd := &exec.Cmd{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, SysProcAttr: attr}
	confiner, err := startHelper(confinerName, cmd, o)
	if err != nil {
		return nil, err
	}
	defer closeAll(confiner.orders, confiner.reports)
	// The pipe closes without a word when the confiner becomes the command.
	if r, err := confiner.next(); err == nil {
		return nil, errors.Join(errors.New(r.Failure), cmd.Wait())
	}
	return cmd.Process, nil
}

func confine(o order, _ parent) error {
	if o.Sandbox.Isolate {
		if err := mountOver(o.Sandbox, o.Dir); err != nil {
			return fmt.Errorf("set up the sandbox's mounts: %w", err)
		}
	}
	if o.Path == "" {
		return nil // CanIsolate has its answer.
	}
	if err := os.Chdir(o.Dir); o.Dir != "" && err != nil {
		return err
	}
	if err := dropPrivileges(); err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	if err := restrict(o.Sandbox); err != nil {
		return fmt.Errorf("enter the sandbox: %w", err)
	}
	return fmt.Errorf("run %s: %w", o.Path, syscall.Exec(o.Path, o.Args, o.Env))
}

// dropPrivileges leaves root only what it needs to work on the files of other
// users. The rest would let it read any process's memory, or reach under a mount.
func dropPrivileges() error {
	const forFiles = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var held, kept [2]unix.CapUserData
	if err := unix.Capget(&header, &held[0]); err != nil {
		return err
	}
	kept[0].Permitted = held[0].Permitted & forFiles
	kept[0].Effective = kept[0].Permitted
	if err := unix.Capset(&header, &kept[0]); err != nil {
		return err
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}

func restrict(s *Sandbox) error {
	if err := CanSandbox(); err != nil {
		return err
	}
	config := landlock.V9.BestEffort()
	if s.Network {
		config.HandledAccessNet = 0
	}
	readDirs, readFiles := byKind(s.Read)
	writeDirs, writeFiles := byKind(s.Write)
	ruleset, flags, err := config.NewRulesetFD(
		landlock.RODirs(readDirs...),
		landlock.ROFiles(readFiles...),
		landlock.RWDirs(writeDirs...).WithRefer().WithResolveUnix(),
		landlock.RWFiles(writeFiles...).WithIoctlDev().WithResolveUnix(),
	)
	if err != nil {
		return err
	}
	return ll.LandlockRestrictSelf(ruleset, flags)
}

// byKind leaves out the paths that cannot be reached.
func byKind(paths []string) (dirs, files []string) {
	for _, path := range paths {
		switch info, err := os.Stat(path); {
		case err != nil:
		case info.IsDir():
			dirs = append(dirs, path)
		default:
			files = append(files, path)
		}
	}
	return dirs, files
}
