//go:build !linux

package embedded

func removeSharedMemory(string) {}
