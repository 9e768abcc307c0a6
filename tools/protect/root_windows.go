package protect

import (
	"io/fs"
	"os"
	"syscall"
)

// Windows has no sandbox, so a command that could swap or link a file could as well change it.

// Rename moves a file, folder or link.
func (r Root) Rename(from, to string) error { return r.root.Rename(from, to) }

func hasHardLinks(fs.FileInfo) bool { return false }

// LinkCount returns how many names an open file has.
func LinkCount(file *os.File) (int, error) {
	var info syscall.ByHandleFileInformation
	err := syscall.GetFileInformationByHandle(syscall.Handle(file.Fd()), &info)
	return int(info.NumberOfLinks), err
}
