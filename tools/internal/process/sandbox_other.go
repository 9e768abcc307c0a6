//go:build !linux

package process

import "errors"

var errNoSandbox = errors.New("the sandbox needs Linux")

// CanSandbox always fails, since the sandbox needs Linux.
func CanSandbox() error { return errNoSandbox }

// CanIsolate always fails, since the sandbox needs Linux.
func CanIsolate() error { return errNoSandbox }

// CanProtectFiles always fails, since the sandbox needs Linux.
func CanProtectFiles() error { return errNoSandbox }

// CanProtectServers always fails, since the sandbox needs Linux.
func CanProtectServers() error { return errNoSandbox }

// CanLimitSignals always fails, since the sandbox needs Linux.
func CanLimitSignals() error { return errNoSandbox }

// CanLimitSockets always fails, since the sandbox needs Linux.
func CanLimitSockets() error { return errNoSandbox }

// WrapGit does nothing, as no command has [Protection] here.
func WrapGit(Env, string) {}
