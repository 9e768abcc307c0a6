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

	"github.com/keel-agents/keel/tools/protect"
)

// The sandbox has two Landlock layers. One thread of the supervisor enters the outer layer, which grants the
// paths of the [Sandbox], and starts the launcher. The launcher enters the inner layer, installs the seccomp
// filter, and executes the command. The thread stays on as the command's broker. Because the layers nest, the
// broker can read the command's memory and the command cannot read the broker's.

const (
	launcherName = "keel-sandbox"
	// brokerFD is the confiner's socket to the broker.
	brokerFD = 5
)

// Init functions run locked to one thread, so the restrictions that launch puts on its thread pass to the
// command.
func init() { runAsHelper(launcherName, launch) }

func spawnSandboxed(req request, attr *syscall.SysProcAttr, policies *currentPolicy) (int, error) {
	var pid int
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // It is never unlocked: no other goroutine may run in the sandbox.
		child, listener, err := startLauncher(req, attr)
		pid = child
		started <- err
		if err == nil && req.Sandbox.hasProtection() {
			newBroker(listener, req.Sandbox, policies).serve()
		}
		select {} // The end of this thread would kill the command.
	}()
	if err := <-started; err != nil {
		return 0, err
	}
	return pid, nil
}

// startLauncher returns once the command is running. Under [Protection], the command's system calls then wait
// at listener.
func startLauncher(req request, attr *syscall.SysProcAttr) (pid, listener int, err error) {
	if err := enterOuterLayer(req.Sandbox); err != nil {
		return 0, 0, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, 0, err
	}
	defer unix.Close(pair[0])
	theirs := os.NewFile(uintptr(pair[1]), "broker")
	cmd := &exec.Cmd{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, ExtraFiles: []*os.File{theirs}, SysProcAttr: attr}
	launcher, err := startHelper(launcherName, cmd, req)
	theirs.Close()
	if err != nil {
		return 0, 0, err
	}
	defer closeAll(launcher.requests, launcher.reports)
	// The pipe closes with no report when the launcher executes the command.
	if r, err := launcher.next(); err == nil {
		return 0, 0, errors.Join(errors.New(r.Failure), cmd.Wait())
	}
	if req.Sandbox.hasProtection() {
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
		return 0, errors.New(launcherName + " ended before it started the command")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return 0, err
	}
	return fds[0], nil
}

// enterOuterLayer confines the calling thread, and all that it starts, to the sandbox's paths.
func enterOuterLayer(s *Sandbox) error {
	if s.Isolate {
		if err := maskPaths(s.Sockets); err != nil {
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
	readDirs, readFiles := splitDirsAndFiles(s.Read)
	writeDirs, writeFiles := splitDirsAndFiles(s.Write)
	return restrict(config,
		landlock.RODirs(readDirs...),
		landlock.ROFiles(append(readFiles, self)...),
		landlock.RWDirs(writeDirs...).WithRefer().WithResolveUnix(),
		landlock.RWFiles(writeFiles...).WithIoctlDev().WithResolveUnix(),
	)
}

// launch is the launcher's main function. It returns only if it could not execute the command.
func launch(req request, _ parent) error {
	syscall.CloseOnExec(brokerFD)
	if req.Dir != "" {
		if err := os.Chdir(req.Dir); err != nil {
			return err
		}
	}
	if err := enterInnerLayer(req.Sandbox); err != nil {
		return err
	}
	listener, err := installFilter(req.Sandbox)
	if err != nil {
		return fmt.Errorf("install the seccomp filter: %w", err)
	}
	if req.Sandbox.hasProtection() {
		if err := unix.Sendmsg(brokerFD, []byte{0}, unix.UnixRights(listener), nil, 0); err != nil {
			return err
		}
	}
	return fmt.Errorf("run %s: %w", req.Path, syscall.Exec(req.Path, req.Args, req.Env))
}

// enterInnerLayer denies the command the operations that the broker makes for it, so that a call which slips
// past the seccomp filter still fails.
func enterInnerLayer(s *Sandbox) error {
	config := landlock.V9.BestEffort()
	config.HandledAccessFS, config.HandledAccessNet = ll.AccessFSMakeBlock|ll.AccessFSRefer, 0
	if s.Protection == nil {
		return restrict(config, landlock.PathAccess(ll.AccessFSRefer, "/"))
	}
	config.HandledAccessFS |= ll.AccessFSWriteFile | ll.AccessFSTruncate | ll.AccessFSRemoveDir | ll.AccessFSRemoveFile |
		ll.AccessFSMakeChar | ll.AccessFSMakeDir | ll.AccessFSMakeReg | ll.AccessFSMakeFifo | ll.AccessFSMakeSym
	if s.Protection.Servers {
		config.HandledAccessNet = ll.AccessNetConnectTCP
	}
	return restrict(config)
}

// restrict applies Landlock to the calling thread only.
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

// splitDirsAndFiles leaves out the paths that cannot be reached.
func splitDirsAndFiles(paths []string) (dirs, files []string) {
	for _, path := range paths {
		info, err := os.Stat(path)
		switch {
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

// maskPaths mounts over sockets, and folders of them. Landlock then stops the command from unmounting those.
func maskPaths(paths []string) error {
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

// CanSandbox returns nil if a command can be given a [Sandbox] on this machine, and otherwise the reason.
// Each of the Can functions answers in this way, and most run a process to find out.
func CanSandbox() error {
	if err := needLandlock(abiRenames, "the sandbox needs Linux 5.19 or later, with Landlock enabled"); err != nil {
		return err
	}
	if auditArch == 0 {
		return errors.New("the sandbox needs an amd64 or arm64 processor")
	}
	return probe(Sandbox{})
}

// CanIsolate checks for the namespaces that [Sandbox.Isolate] needs.
func CanIsolate() error { return probe(Sandbox{Isolate: true}) }

// CanProtectFiles checks that the broker works, which [Protection] needs.
func CanProtectFiles() error {
	return probe(Sandbox{Protection: &Protection{Policy: func() protect.Policy { return protect.Policy{} }}})
}

// CanProtectServers checks for what [Protection.Servers] needs.
func CanProtectServers() error {
	if err := needLandlock(abiTCP, "this kernel's Landlock does not limit TCP (Linux 6.7 does)"); err != nil {
		return err
	}
	duplicate, err := duplicateFD(os.Getpid(), unix.Stderr)
	if err != nil {
		return fmt.Errorf("the system call pidfd_getfd is refused: %w", err)
	}
	return unix.Close(duplicate)
}

// CanLimitSignals checks that Landlock keeps a command from signalling processes outside its sandbox.
func CanLimitSignals() error {
	return needLandlock(abiSignals, "this kernel's Landlock does not limit signals (Linux 6.12 does)")
}

// CanLimitSockets checks that Landlock keeps a command from connecting to Unix sockets outside its paths.
func CanLimitSockets() error {
	return needLandlock(abiSockets, "this kernel's Landlock does not limit Unix sockets")
}

func needLandlock(version int, lack string) error {
	if abi, _ := ll.LandlockGetABIVersion(); abi < version {
		return errors.New(lack)
	}
	return nil
}

// probe runs a command that opens a file in the sandbox. Version numbers are not enough, since a container or
// a security module can refuse any step.
func probe(s Sandbox) error {
	s.Read = []string{"/"}
	tree, err := Start(Command{Args: []string{"/bin/sh", "-c", "exec < /dev/null"}, Dir: "/", Sandbox: &s})
	if err != nil {
		return err
	}
	exit := tree.Wait()
	if exit.Code != 0 {
		return fmt.Errorf("a command in it cannot open a file (%s)", exit)
	}
	return nil
}
