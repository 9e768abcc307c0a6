package process

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/protect"
)

// A sandbox has two layers. One thread of the supervisor enters the outer, which has the paths of
// the [Sandbox], and starts the confiner. That enters the inner, and becomes the command. The
// thread stays as the command's broker: it can reach into the command, and the command not into it.

const (
	confinerName = "keel-sandbox"
	// brokerFD is the confiner's socket to the broker.
	brokerFD = 5
)

// Init functions run locked to one thread, and so what confine does to its thread
// passes to the command.
func init() { become(confinerName, confine) }

func spawnConfined(o order, attr *syscall.SysProcAttr, rules *currentRule) (int, error) {
	var pid int
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // For good: no other goroutine may run in the sandbox.
		child, listener, err := startConfiner(o, attr)
		pid = child
		started <- err
		if err == nil && o.Sandbox.hasWalls() {
			newBroker(listener, o.Sandbox, rules).serve()
		}
		select {} // The end of this thread would kill the command.
	}()
	if err := <-started; err != nil {
		return 0, err
	}
	return pid, nil
}

// startConfiner returns once the command runs. With walls, its system calls then wait at listener.
func startConfiner(o order, attr *syscall.SysProcAttr) (pid, listener int, err error) {
	if err := enterOuter(o.Sandbox); err != nil {
		return 0, 0, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, 0, err
	}
	defer unix.Close(pair[0])
	theirs := os.NewFile(uintptr(pair[1]), "broker")
	cmd := &exec.Cmd{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, ExtraFiles: []*os.File{theirs}, SysProcAttr: attr}
	confiner, err := startHelper(confinerName, cmd, o)
	theirs.Close()
	if err != nil {
		return 0, 0, err
	}
	defer closeAll(confiner.orders, confiner.reports)
	// The pipe closes without a word when the confiner becomes the command.
	if r, err := confiner.next(); err == nil {
		return 0, 0, errors.Join(errors.New(r.Failure), cmd.Wait())
	}
	if o.Sandbox.hasWalls() {
		listener, err = receiveFD(pair[0])
	}
	return cmd.Process.Pid, listener, err
}

func receiveFD(socket int) (int, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := unix.Recvmsg(socket, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return 0, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:size])
	if len(messages) == 0 {
		return 0, errors.New(confinerName + " ended before it started the command")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return 0, err
	}
	return fds[0], nil
}

func enterOuter(s *Sandbox) error {
	if s.Isolate {
		if err := coverUp(s.Sockets); err != nil {
			return fmt.Errorf("set up the sandbox's mounts: %w", err)
		}
	}
	if err := dropPrivileges(); err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	config := landlock.V9.BestEffort()
	if s.Network {
		config.HandledAccessNet = 0
	}
	self, _ := executable() // It cannot fail on Linux.
	readDirs, readFiles := byKind(s.Read)
	writeDirs, writeFiles := byKind(s.Write)
	return restrict(config,
		landlock.RODirs(readDirs...),
		landlock.ROFiles(append(readFiles, self)...),
		landlock.RWDirs(writeDirs...).WithRefer().WithResolveUnix(),
		landlock.RWFiles(writeFiles...).WithIoctlDev().WithResolveUnix(),
	)
}

func confine(o order, _ parent) error {
	syscall.CloseOnExec(brokerFD)
	if err := os.Chdir(o.Dir); o.Dir != "" && err != nil {
		return err
	}
	if err := enterInner(o.Sandbox); err != nil {
		return err
	}
	listener, err := installFilter(o.Sandbox)
	if err != nil {
		return fmt.Errorf("install the seccomp filter: %w", err)
	}
	if o.Sandbox.hasWalls() {
		if err := unix.Sendmsg(brokerFD, []byte{0}, unix.UnixRights(listener), nil, 0); err != nil {
			return err
		}
	}
	return fmt.Errorf("run %s: %w", o.Path, syscall.Exec(o.Path, o.Args, o.Env))
}

// enterInner takes away what the broker does for the command, so that a way around the broker leads nowhere.
func enterInner(s *Sandbox) error {
	config := landlock.V9.BestEffort()
	config.HandledAccessFS, config.HandledAccessNet = ll.AccessFSMakeBlock|ll.AccessFSRefer, 0
	if s.Walls == nil {
		return restrict(config, landlock.PathAccess(ll.AccessFSRefer, "/"))
	}
	config.HandledAccessFS |= ll.AccessFSWriteFile | ll.AccessFSTruncate | ll.AccessFSRemoveDir | ll.AccessFSRemoveFile |
		ll.AccessFSMakeChar | ll.AccessFSMakeDir | ll.AccessFSMakeReg | ll.AccessFSMakeFifo | ll.AccessFSMakeSym
	if s.Walls.Servers {
		config.HandledAccessNet = ll.AccessNetConnectTCP
	}
	return restrict(config)
}

// restrict binds the calling thread alone.
func restrict(config landlock.Config, rules ...landlock.Rule) error {
	ruleset, flags, err := config.NewRulesetFD(rules...)
	if err == nil {
		defer unix.Close(ruleset)
		err = ll.LandlockRestrictSelf(ruleset, flags)
	}
	if err != nil {
		return fmt.Errorf("enter the sandbox: %w", err)
	}
	return nil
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

// isolate gives a supervisor the namespaces that its sandbox asks for.
func isolate(attr *syscall.SysProcAttr, s *Sandbox) {
	if s == nil || !s.Isolate {
		return
	}
	attr.Cloneflags = unix.CLONE_NEWNS
	if !s.Network {
		attr.Cloneflags |= unix.CLONE_NEWNET
	}
	// Root needs no user namespace, and in one would lose the files of other users.
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
	}
}

// coverUp mounts over sockets, and folders of them. Landlock then forbids the command to undo that.
func coverUp(paths []string) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	for _, path := range paths {
		info, err := os.Stat(path)
		switch {
		case err != nil:
			continue // The command cannot reach it either.
		case info.IsDir():
			err = unix.Mount("tmpfs", path, "tmpfs", unix.MS_RDONLY, "")
		default:
			err = unix.Mount(os.DevNull, path, "", unix.MS_BIND, "")
		}
		if err != nil {
			return fmt.Errorf("cover %s: %w", path, err)
		}
	}
	return nil
}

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
	return try(Sandbox{Walls: &Walls{Rule: func() protect.Policy { return protect.Policy{} }}})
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
