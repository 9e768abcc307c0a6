// Package shell provides the built-in tools that run commands: exec, and exec_async with task_output and
// task_stop for background tasks. A host sets them up, and an agent gets them by naming them in its config.
//
// Begin with [New] and [Shell.Tools]. shell.go runs a command, command.go reads its arguments and hands it to
// an interpreter, sandbox.go decides its environment and what it may reach, and task.go keeps background
// tasks on the bus.
//
// Commands run under a supervisor, which is the program's own executable started again. It takes over during
// package initialisation, so main needs no call, but the init functions of packages that do not import this
// one may run in it.
//
// # Commands
//
// A command runs in bash, or sh if there is none, or PowerShell on Windows. Standard output and error come
// back together, and lose their middle past max_tool_output. An exit code other than 0 is an error. A timeout
// ends the call as unknown, with the output so far. A call may ask for a shorter timeout than the agent's.
// The environment has PATH, HOME, TMPDIR, the user's name, locale and time zone, and what env names.
//
// Each session has a private temp folder. In the sandbox it is also HOME, so caches go there, and git finds
// the user's name and address but no credentials. It is removed after an hour without a command, and when the
// runtime stops.
//
// # Background tasks
//
// A task ends when its command does, so a server must run in the foreground. No other session can see or stop
// it. Its output and its end are one message at keel.task.<agent>.<session>.<id> in KEEL_TASKS, so any
// process can read or stop it. After a crash, or while its runtime is cut off from NATS, it reads as ended,
// less up to a second of output.
//
// # Stopping
//
// All that a command started gets SIGTERM, and SIGKILL within a second. The supervisor, keel-supervisor in
// ps, adopts orphans on Linux, so only work that is handed to another service escapes, or all of it if the
// supervisor itself gets kill -9. On macOS a process that leaves the process group also escapes. On Windows a
// job object kills at once, and misses a child that starts before the command joins the job. The macOS and
// Windows code has not been run.
//
// Init functions may run inside the sandbox, so they should not print, open ports or need files.
//
// # The sandbox
//
// A command may read and run the system's folders, the folders on PATH and the libraries beside them,
// rustup's toolchains and, without network, Go's module cache. The system's password and key files are
// hidden, as are the usual sockets of Docker, Podman, systemd and D-Bus. read or write grants one of those by
// naming that very path, but nothing grants what package protect protects. The target of a link on PATH, or a
// .git outside the workspace, may need a grant.
//
// A command cannot read other processes' memory or environment, or gain privileges. Root keeps only its
// rights over files. Without network it can open only Unix and netlink sockets. With network it still cannot
// connect to this runtime, the user's other runtimes or the servers of --nats, but it can reach a Go
// program's own server for Host.Handler. It can change the times of the user's files, and plant a file that
// the user later renames to the config.
//
// io_uring, openat2, setting extended attributes, Multipath TCP and TCP Fast Open are off, and 32-bit
// programs cannot run. A hidden file is empty to stat as well, so cp -r, tar and rsync copy it as an empty
// file. A git checkout that changes a skill fails, as does a build that copies .env anywhere but TMPDIR. A
// handler of SIGCHLD always gets SA_RESTART. Another signal whose handler lacks that can make a call on a
// file fail with "Interrupted system call".
//
// Each part needs something of the system. Without it, a command waits for approval, and then runs with as
// much of the sandbox as there is.
//
//   - Paths, and having no network, need Linux 5.19 on amd64 or arm64, with Landlock and seccomp.
//   - Protected files need seccomp's notifications, and process_vm_readv on a child, but no namespaces.
//   - Keel's ports, if the agent has network, need Linux 6.7 and pidfd_getfd, which a container may allow
//     only with CAP_SYS_PTRACE.
//   - The sockets of services, if any exists, need Landlock's version 9, or else mount namespaces.
//   - Blocking signals needs Linux 6.12. Without it there is only a warning at start-up.
//
// # Git
//
// The git on a command's PATH is a wrapper. To status, diff, add and commit, a hidden file is ignored if it
// is untracked, and otherwise unchanged. stash, clean, reset, restore, checkout and rebase leave hidden files
// and skills as they are. What must change a protected file fails, such as a checkout of a branch where it
// differs. So does git stash --all while there is an untracked one, but --include-untracked works.
//
// For a tracked file that the user has changed, the wrapper sets skip-worktree while git runs. After a kill
// -9, the mark stays until the next add, commit or stash in the sandbox.
//
// Git that is run by its full path has no wrapper, and may fail on these files. Another program that commits,
// such as one built on libgit2, sees a tracked hidden file as emptied. So does git in a copy of the
// repository.
package shell
