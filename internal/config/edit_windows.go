package config

import (
	"io/fs"
	"os"

	"github.com/gofrs/flock"
)

// lockFor locks a file beside it, since the file itself is replaced.
func lockFor(path string) *flock.Flock { return flock.New(path + ".lock") }

// keepOwner has nothing to do: a new file takes its rights from its folder.
func keepOwner(*os.File, fs.FileInfo) {}
