package terminal

import "golang.org/x/sys/unix"

const getMode, setMode, flushAndSetMode = unix.TCGETS, unix.TCSETS, unix.TCSETSF
