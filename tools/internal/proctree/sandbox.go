package proctree

import "github.com/keel-agents/keel/internal/walls"

// Sandbox is all that a confined command may reach. Its paths are absolute, and
// those that do not exist are ignored.
type Sandbox struct {
	// Read may be read and run. Write may also be changed.
	Read, Write []string
	// Network allows TCP and UDP.
	Network bool
	// Isolate gives the command namespaces of its own, which [CanIsolate] must allow.
	Isolate bool
	// Sockets are covered up, with Isolate. Early versions of Landlock let a command connect to any.
	Sockets []string
	// Walls, if it is not nil, holds even within Read and Write. [CanWall] must allow it.
	Walls *Walls
}

// Walls is the rule for a command, by which its supervisor judges each use of a file.
type Walls struct {
	// Rule is asked again every second, for as long as the command runs.
	Rule func() walls.Rule
	// Scratch is the command's own temp folder.
	Scratch string
	// Servers also keeps it from the rule's servers. [CanWallServers] must allow that.
	Servers bool
}

func (s *Sandbox) hasWalls() bool { return s != nil && s.Walls != nil }
