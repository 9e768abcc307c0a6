//go:build !linux

package process

import "errors"

var errNoSandbox = errors.New("the sandbox needs Linux")

// CanSandbox says why no command can be given a [Sandbox] here.
func CanSandbox() error { return errNoSandbox }

// CanIsolate says why no command can be given namespaces here.
func CanIsolate() error { return errNoSandbox }

// CanWall says why no command can be given [Walls] here.
func CanWall() error { return errNoSandbox }

// CanWallServers says why no command with a network can be kept from Keel's servers here.
func CanWallServers() error { return errNoSandbox }

// CanLimitSignals says why a sandboxed command can signal other processes here.
func CanLimitSignals() error { return errNoSandbox }

// CanLimitSockets says why, without namespaces, a sandboxed command can connect to any Unix socket here.
func CanLimitSockets() error { return errNoSandbox }

// WrapGit does nothing, as no command has [Walls] here.
func WrapGit(Env, string) {}
