// Package protect decides which files and ports are off limits to agents, so that an agent cannot raise its
// own privileges. An agent may not read or change the config, a .env file, a store or another caller's
// files, may not change a skill without approval, and may not connect to Keel's own servers.
//
// Begin with [Policy], which lists what one runtime protects. It is all that a program needs to set up the file
// tools, the shell or a registry of skills itself; a host makes its own.
//
// The rest is for those tools. [Policy.Checker] resolves a policy for a workspace, and the [Checker] gives each
// path a [Level]. [Root] then opens the path that was checked, without following a link that was swapped in since.
//
// The check is by path and is made at each use, so it also holds for a file that does not exist yet or has
// just been replaced. Everything that touches files for a model makes it: the file tools, load_skill, the
// reader of AGENTS.md, and the broker of a sandboxed command. So that they all can, this package imports
// nothing else of Keel, not even package tools.
package protect

import (
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
)

// Policy lists what one runtime protects from its agents. Its paths are absolute, and need not exist. The
// zero value still protects what is recognised by name: .env files, stores and callers' folders.
type Policy struct {
	// Config is the config file. It is secret, as are the backups that editors make beside it.
	Config string
	// Store is the runtime's data folder. It is secret.
	Store string
	// Secrets are any other secret files and folders.
	Secrets []string
	// Skills are the folders that are searched for skills, and the links that a search follows.
	Skills []string
	// Servers are where Keel's NATS and HTTP servers listen.
	Servers []netip.AddrPort
}

// Level is how strongly a path is protected. A higher level allows less, so max combines two.
type Level int

// The levels, from the lowest.
const (
	// None is for a path that may be read and changed.
	None Level = iota
	// Skill may be read. Only a file tool may change it, in a call that a person approved.
	Skill
	// Secret may be neither read nor changed.
	Secret
)

// Checker checks paths against a [Policy], for one workspace. It is safe for concurrent use.
//
// Its methods take absolute paths whose folders have been resolved, as by [Resolve]. The last element may
// itself be a link.
type Checker struct {
	workspace, tempDir string
	// config is the config's path and, in case that is a link, its target.
	config  []string
	store   pathSet
	secrets pathSet
	// skills is found on first use: there may be thousands, and most calls only read.
	skills func() *skillSet
}

// Checker resolves the policy's links as they are now, so take a new checker for each call of a tool.
//
// tempDir is a command's private temp folder, or "". Keel loads nothing from there, so names such as .env are
// not protected inside it.
func (p Policy) Checker(workspace, tempDir string) *Checker {
	c := &Checker{workspace: resolveOrKeep(workspace), tempDir: resolveOrKeep(tempDir)}
	c.store.add(p.Store)
	c.config = c.secrets.add(p.Config)
	for _, path := range p.Secrets {
		c.secrets.add(path)
	}
	// These are known by name or by folder, but a link may lead from them, or a hard link to them.
	for _, path := range slices.Concat(envFilesIn(workspace), envFilesIn(folderOf(p.Config)), storeEntriesIn(p.Store)) {
		if !c.holdsOwnFolders(path) {
			c.secrets.add(path)
		}
	}
	c.skills = sync.OnceValue(func() *skillSet { return findSkills(p.Skills, c.workspace) })
	return c
}

// LevelOf returns the protection of the file or folder at path.
func (c *Checker) LevelOf(path string) Level {
	switch {
	case c.IsSecret(path):
		return Secret
	case c.skills().contains(path):
		return Skill
	}
	return None
}

// LevelOfEntry is for creating, removing or replacing a directory entry. Unlike [Checker.LevelOf], it also
// protects each folder and link on the way to a protected path: replacing one with a link would redirect the
// runtime to a file of the agent's.
func (c *Checker) LevelOfEntry(path string) Level {
	switch {
	case c.secrets.onRoute(path), c.store.onRoute(path):
		return Secret
	case c.skills().onRoute(path):
		return max(Skill, c.LevelOf(path))
	}
	return c.LevelOf(path)
}

// LevelOfMove returns the highest level that a rename touches, at either end and anywhere inside a folder. To
// check the removal of a folder, pass its path twice. It returns an error if it cannot list the whole folder.
func (c *Checker) LevelOfMove(from, to string) (Level, error) {
	source, target, err := c.transferLevels(from, to)
	return max(source, target), err
}

// LevelOfCopy is like [Checker.LevelOfMove], but the source is only read.
func (c *Checker) LevelOfCopy(from, to string) (Level, error) {
	source, target, err := c.transferLevels(from, to)
	if source == Secret {
		return Secret, err
	}
	return target, err
}

func (c *Checker) transferLevels(from, to string) (source, target Level, err error) {
	source, target = c.LevelOfEntry(from), c.LevelOfEntry(to)
	err = filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case max(source, target) == Secret:
			return fs.SkipAll
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err == nil && isSpecialName(entry.Name()):
			source, target = max(source, c.LevelOf(path)), max(target, c.LevelOf(to+path[len(from):]))
		}
		return err
	})
	return source, target, err
}

// IsSecret reports whether path, or a folder above it, may not be read. It is cheaper than [Checker.LevelOf],
// since it need not look for skills.
func (c *Checker) IsSecret(path string) bool {
	if depth := callersDepth(path); depth == 0 || depth == 1 {
		return true // Even above the workspace, since its entries are other callers' names.
	}
	for current := range ancestors(path) {
		info, _ := os.Lstat(current) // One that is missing is checked by its name.
		if c.IsSecretChild(current, info) {
			return true
		}
	}
	return false
}

// IsSecretChild is [Checker.IsSecret] for a path whose folder is known not to be secret, as in a directory
// walk. info is the path's Lstat, or nil if it does not exist.
func (c *Checker) IsSecretChild(path string, info fs.FileInfo) bool {
	if c.secrets.has(path, info) || slices.ContainsFunc(c.config, func(config string) bool { return isCopyOf(config, path) }) {
		return true
	}
	if Within(c.tempDir, path) {
		return false
	}
	folder, name := filepath.Dir(path), foldName(filepath.Base(path))
	switch {
	case name == storeMarker, isTemp(name):
		return true
	case callersDepth(path) >= 0:
		return !c.holdsOwnFolders(path)
	case slices.Contains(storeEntries, name) && mayBeStore(folder):
		return true
	case name == usualConfig && isProject(folder):
		return true
	case IsEnvFile(name):
		return !c.isInstalled(path) && !c.holdsOwnFolders(path)
	default:
		// A store that holds the workspace, as with --data ., keeps only its own entries secret.
		return c.isStore(path, info) && !c.holdsOwnFolders(path)
	}
}

func (c *Checker) isStore(path string, info fs.FileInfo) bool {
	return c.store.has(path, info) || (info == nil || info.IsDir()) && exists(filepath.Join(path, storeMarker))
}

// isInstalled reports whether path is inside an installed package, such as one in node_modules. Some ship a
// .env that holds no secret, and protecting it would break installing and removing them.
func (c *Checker) isInstalled(path string) bool {
	for folder := range ancestors(path) {
		if slices.Contains(packageFolders, filepath.Base(folder)) && !Within(folder, c.workspace) {
			return true
		}
	}
	return false
}

// holdsOwnFolders reports whether path contains the workspace or the temp folder. Making such a folder secret
// would lock the agent out of its own files.
func (c *Checker) holdsOwnFolders(path string) bool {
	return Within(path, c.workspace) || Within(path, c.tempDir)
}

// skillSet is the paths that hold skills, or where a new one would be discovered.
type skillSet struct {
	pathSet
	// shared are the skill search paths that contain the workspace, and so cannot be protected whole. If
	// there is one, every SKILL.md is protected wherever it is, since a link could make it discoverable.
	shared []string
	// linked returns the skill files that have hard links, through which they could be changed from anywhere.
	linked func() []fs.FileInfo
}

func findSkills(paths []string, workspace string) *skillSet {
	s := &skillSet{pathSet: pathSet{names: map[string]bool{}, via: map[string]bool{}}}
	var dedicated []string
	for _, path := range paths {
		target := resolveOrKeep(path)
		switch {
		case Within(target, workspace):
			s.shared = append(s.shared, s.addRoute(path))
		case s.isSharedLink(path):
		default:
			s.add(path)
			dedicated = append(dedicated, target)
		}
	}
	s.linked = sync.OnceValue(func() []fs.FileInfo { return linkedFiles(dedicated) })
	return s
}

// isSharedLink tells the workspace's own links, such as those of a build, from those of a skills folder.
func (s *skillSet) isSharedLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil && foldName(filepath.Base(path)) != skillFile && s.isBelowShared(resolveParent(path))
}

func (s *skillSet) isBelowShared(path string) bool {
	return slices.ContainsFunc(s.shared, func(folder string) bool { return folder != path && Within(folder, path) })
}

func (s *skillSet) contains(path string) bool {
	if len(s.shared) > 0 && foldName(filepath.Base(path)) == skillFile {
		return true
	}
	for current := range ancestors(path) {
		info, _ := os.Lstat(current) // One that is missing is checked by its name.
		switch {
		case s.has(current, info):
			return true
		case s.isBelowShared(current) && holdsSkillFile(current):
			return true
		case foldName(filepath.Base(current)) == usualSkills && isProject(filepath.Dir(current)):
			return true
		case hasHardLinks(info) && slices.ContainsFunc(s.linked(), func(file fs.FileInfo) bool { return os.SameFile(file, info) }):
			return true
		}
	}
	return false
}

func holdsSkillFile(folder string) bool {
	return slices.ContainsFunc([]string{"SKILL.md", "skill.md", "Skill.md"}, func(name string) bool { return exists(filepath.Join(folder, name)) })
}

// linkedFiles returns the files under folders that have hard links. It lists them on another goroutine,
// because the caller may be the broker's thread, whose sandbox hides those folders.
func linkedFiles(folders []string) (files []fs.FileInfo) {
	var listing sync.WaitGroup
	listing.Go(func() {
		for _, folder := range folders {
			_ = filepath.WalkDir(folder, func(path string, _ fs.DirEntry, _ error) error {
				if info, _ := os.Lstat(path); hasHardLinks(info) {
					files = append(files, info)
				}
				return nil // What cannot be listed is no skill.
			})
		}
	})
	listing.Wait()
	return files
}

// IsServer reports whether a TCP connection to an address would reach one of Keel's servers. A server on this
// machine is matched under all of the machine's addresses, so that another interface is no way in. The same
// port on another machine does not match.
func (p Policy) IsServer(to netip.AddrPort) bool {
	return slices.ContainsFunc(p.Servers, func(server netip.AddrPort) bool {
		a, b := canonical(server.Addr()), canonical(to.Addr())
		return server.Port() == to.Port() && (a == b || isLocal(a) && isLocal(b))
	})
}

func canonical(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// isLocal reports whether addr is this machine's. If the interfaces cannot be listed it reports true, which
// refuses the connection.
func isLocal(addr netip.Addr) bool {
	if addr.IsLoopback() || addr.IsUnspecified() {
		return true
	}
	own, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(own, func(a net.Addr) bool {
		prefix, err := netip.ParsePrefix(a.String())
		return err == nil && canonical(prefix.Addr()) == addr
	})
}
