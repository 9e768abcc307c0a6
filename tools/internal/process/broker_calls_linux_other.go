//go:build linux && !amd64 && !arm64

package process

// auditArch says that there is no filter, and so no sandbox, for this processor.
const auditArch = 0

const sysFstatat = 0

func openFlags() map[uint32]uint32       { return nil }
func legacyHandlers() map[uint32]handler { return nil }
