//go:build !linux && !darwin

package files

import (
	"errors"
	"os"
)

// copyAttributes always fails here, so a file is overwritten in place, and keeps its owner, ACL and links.
func copyAttributes(_, _ *os.File) error { return errors.ErrUnsupported }
