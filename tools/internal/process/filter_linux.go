package process

import (
	"maps"
	"slices"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// newestCall is the last system call that was reviewed for this filter. Later ones fail with ENOSYS, since
// one of them could open a file.
const newestCall = unix.SYS_RSEQ_SLICE_YIELD

// A check is BPF for one system call. Every way through it returns.
type check []bpf.Instruction

var (
	allow  = check{bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}}
	notify = check{bpf.RetConstant{Val: unix.SECCOMP_RET_USER_NOTIF}}
)

func fail(errno unix.Errno) check {
	return check{bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(errno)}}
}

// The fields of struct seccomp_data. Of an argument they load the low half, which is all of an int.
var callNumber, callArch = bpf.LoadAbsolute{Off: 0, Size: 4}, bpf.LoadAbsolute{Off: 4, Size: 4}

func argument(n uint32) bpf.LoadAbsolute { return bpf.LoadAbsolute{Off: 16 + 8*n, Size: 4} }

func when(field bpf.LoadAbsolute, test bpf.JumpTest, value uint32, then, otherwise check) check {
	return slices.Concat(check{field, bpf.JumpIf{Cond: test, Val: value, SkipFalse: uint8(len(then))}}, then, otherwise)
}

func whenAny(field bpf.LoadAbsolute, values []uint32, then, otherwise check) check {
	for _, value := range values {
		otherwise = when(field, bpf.JumpEqual, value, then, otherwise)
	}
	return otherwise
}

// installFilter applies the seccomp filter to the calling thread and all that it starts. Under [Protection]
// it returns the descriptor on which the broker receives calls.
func installFilter(s *Sandbox) (listener int, err error) {
	checks, flags := socketChecks(s.Network), 0
	if s.Protection != nil {
		maps.Copy(checks, brokerChecks(s.Protection))
		// A signal must not restart a call that the broker has begun to carry out.
		flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	}
	program := allow
	for number, c := range checks {
		program = when(callNumber, bpf.JumpEqual, number, c, program)
	}
	// The 32-bit ABIs have other numbers for the same calls: x32 has high ones, and the rest another arch.
	program = when(callNumber, bpf.JumpGreaterThan, newestCall, fail(unix.ENOSYS), program)
	program = when(callArch, bpf.JumpNotEqual, auditArch, fail(unix.ENOSYS), program)

	raw, err := bpf.Assemble(program)
	if err != nil {
		return 0, err
	}
	filter := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, uintptr(flags), uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// socketChecks allow only the sockets that are known. Landlock overlooks UDP, and
// the protocols that speak TCP under another name, such as Multipath TCP and SMC.
func socketChecks(network bool) map[uint32]check {
	internet := fail(unix.EACCES)
	if network {
		protocols := []uint32{0, unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}
		internet = whenAny(argument(2), protocols, allow, fail(unix.EPROTONOSUPPORT))
	}
	socket := whenAny(argument(0), []uint32{unix.AF_UNIX, unix.AF_NETLINK}, allow,
		whenAny(argument(0), []uint32{unix.AF_INET, unix.AF_INET6}, internet, fail(unix.EAFNOSUPPORT)))
	// TCP Fast Open connects with no call of connect.
	send := func(flags uint32) check {
		return when(argument(flags), bpf.JumpBitsSet, unix.MSG_FASTOPEN, fail(unix.EOPNOTSUPP), allow)
	}
	return map[uint32]check{
		unix.SYS_SOCKET: socket, unix.SYS_SOCKETPAIR: socket,
		unix.SYS_SENDTO: send(3), unix.SYS_SENDMSG: send(2), unix.SYS_SENDMMSG: send(3),
		unix.SYS_IO_URING_SETUP: fail(unix.ENOSYS), // A ring's requests pass no filter.
	}
}

// brokerChecks divert system calls on paths to the broker, and refuse the others that could have the same
// effect.
func brokerChecks(w *Protection) map[uint32]check {
	checks := map[uint32]check{}
	for number := range allHandlers() {
		checks[number] = notify
	}
	if !w.Servers {
		delete(checks, unix.SYS_CONNECT)
	}
	// O_PATH gives no access, and the broker could not hand such a descriptor over.
	for number, flags := range openFlags() {
		checks[number] = when(argument(flags), bpf.JumpBitsSet, unix.O_PATH, allow, notify)
	}
	checks[unix.SYS_RT_SIGACTION] = when(argument(0), bpf.JumpEqual, uint32(unix.SIGCHLD), notify, allow)
	// This is how libc asks about a descriptor, which is already a placeholder if it needs one.
	for number, flags := range map[uint32]uint32{sysFstatat: 3, unix.SYS_STATX: 2} {
		checks[number] = when(argument(flags), bpf.JumpBitsSet, unix.AT_EMPTY_PATH, allow, notify)
	}
	for errno, numbers := range map[unix.Errno][]uint32{
		// Programs fall back on openat.
		unix.ENOSYS: {unix.SYS_OPENAT2, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_FILE_SETATTR},
		// An access list is an attribute. Programs fall back on chmod.
		unix.EOPNOTSUPP: {
			unix.SYS_SETXATTR, unix.SYS_LSETXATTR, unix.SYS_FSETXATTR, unix.SYS_SETXATTRAT,
			unix.SYS_REMOVEXATTR, unix.SYS_LREMOVEXATTR, unix.SYS_FREMOVEXATTR, unix.SYS_REMOVEXATTRAT,
		},
		// In a namespace of the command's own, these would give a file another path. Landlock refuses the other mounts.
		unix.EPERM: {unix.SYS_CHROOT, unix.SYS_OPEN_TREE, unix.SYS_OPEN_TREE_ATTR, unix.SYS_FSOPEN, unix.SYS_FSPICK, unix.SYS_FSMOUNT},
	} {
		for _, number := range numbers {
			checks[number] = fail(errno)
		}
	}
	// After the broker died, a command with its own listener could approve its own calls.
	checks[unix.SYS_SECCOMP] = when(argument(1), bpf.JumpBitsSet, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, fail(unix.EBUSY), allow)
	// The broker could not read the paths of a process that is not dumpable, so this succeeds and does nothing.
	checks[unix.SYS_PRCTL] = when(argument(0), bpf.JumpEqual, unix.PR_SET_DUMPABLE, fail(0), allow)
	return checks
}
