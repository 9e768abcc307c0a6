//go:build !linux

package proctree

import "errors"

var errNoSandbox = errors.New("the sandbox needs Linux")

// CanSandbox says why no command can be given a [Sandbox] here.
func CanSandbox() error { return errNoSandbox }

// SandboxGaps says what a [Sandbox] cannot enforce here.
func SandboxGaps() error { return errNoSandbox }

// CanIsolate says why no command can be given namespaces here.
func CanIsolate() error { return errNoSandbox }
