// Package walls is the one rule that keeps an agent from raising its own rights: it may not
// read or change the config, a .env file or a store, and may not change a skill.
//
// The rule is about places, and is asked at each use, so it holds for a file that is yet to
// be made, or that has just been replaced. Whatever touches files for a model asks it: the
// file tools, load_skill, the reader of AGENTS.md, and the supervisor of a sandboxed command.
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

// Policy is what one runtime keeps from its agents. Its paths are absolute, and need not
// exist. The zero value still covers what is known by its name: .env files and stores.
type Policy struct {
	// Config is secret, with the copies that editors make beside it.
	Config string
	// Store is the runtime's own.
	Store string
	// Secrets are other files and folders.
	Secrets []string
	// Skills are the folders that are searched for skills, and the links that a search follows.
	Skills []string
	// Servers are where Keel's NATS and HTTP servers listen.
	Servers []netip.AddrPort
}

// Level is how a place is protected. A greater one allows less.
type Level int

// The kinds.
const (
	// None may be read and changed.
	None Level = iota
	// Skill may be read. Only a file tool may change it, in a call that a person approved.
	Skill
	// Secret may be neither read nor changed.
	Secret
)

// Checker is a [Policy] with its links followed, for one workspace. Its methods take absolute
// paths that pass through no link, though they may name one.
type Checker struct {
	workspace, scratch string
	// config is the config's own place, and the one that it leads to.
	config  []string
	store   places
	secrets places
	// skills is found on first use: there may be thousands, and most calls only read.
	skills func() *skillPlaces
}

// Checker follows the rule's links as they are now. Scratch is a command's temp folder, or "".
// Nothing is loaded from there, so a name such as .env means nothing in it.
func (r Policy) Checker(workspace, scratch string) *Checker {
	w := &Checker{workspace: resolved(workspace), scratch: resolved(scratch)}
	w.store.add(r.Store)
	w.config = w.secrets.add(r.Config)
	for _, path := range r.Secrets {
		w.secrets.add(path)
	}
	// These are known by name or by folder, but a link may lead from them, or a hard link to them.
	for _, path := range slices.Concat(envFilesIn(workspace), envFilesIn(folderOf(r.Config)), storeEntriesIn(r.Store)) {
		if !w.holdsOwnFolders(path) {
			w.secrets.add(path)
		}
	}
	w.skills = sync.OnceValue(func() *skillPlaces { return findSkills(r.Skills, w.workspace) })
	return w
}

// LevelOf returns the kind of a place.
func (w *Checker) LevelOf(path string) Level {
	switch {
	case w.IsSecret(path):
		return Secret
	case w.skills().cover(path):
		return Skill
	}
	return None
}

// LevelOfEntry is for creating, removing or replacing the name itself. It also counts what is
// reached through it, which a link in its place would redirect.
func (w *Checker) LevelOfEntry(path string) Level {
	switch {
	case w.secrets.reachedThrough(path), w.store.reachedThrough(path):
		return Secret
	case w.skills().reachedThrough(path):
		return max(Skill, w.LevelOf(path))
	}
	return w.LevelOf(path)
}

// LevelOfMove is for moving from one name to another, with all that a folder holds.
// To remove a folder, give its name twice. It fails if it cannot list all of the folder.
func (w *Checker) LevelOfMove(from, to string) (Level, error) {
	source, target, err := w.ofTransfer(from, to)
	return max(source, target), err
}

// LevelOfCopy is like [Checker.LevelOfMove], but the source is only read.
func (w *Checker) LevelOfCopy(from, to string) (Level, error) {
	source, target, err := w.ofTransfer(from, to)
	if source == Secret {
		return Secret, err
	}
	return target, err
}

func (w *Checker) ofTransfer(from, to string) (source, target Level, err error) {
	source, target = w.LevelOfEntry(from), w.LevelOfEntry(to)
	err = filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case max(source, target) == Secret:
			return fs.SkipAll
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err == nil && isTelling(entry.Name()):
			source, target = max(source, w.LevelOf(path)), max(target, w.LevelOf(to+path[len(from):]))
		}
		return err
	})
	return source, target, err
}

// IsSecret is quicker than [Checker.LevelOf], and is all that reading needs.
func (w *Checker) IsSecret(path string) bool {
	for place := range upFrom(path) {
		info, _ := os.Lstat(place) // One that is missing is judged by its name.
		if w.IsSecretChild(place, info) {
			return true
		}
	}
	return false
}

// IsSecretChild is [Checker.IsSecret] for what is found in a folder that is not secret. Info is nil if nothing is there.
func (w *Checker) IsSecretChild(path string, info fs.FileInfo) bool {
	if w.secrets.has(path, info) || slices.ContainsFunc(w.config, func(config string) bool { return isCopyOf(config, path) }) {
		return true
	}
	if Within(w.scratch, path) {
		return false
	}
	switch folder, name := filepath.Dir(path), fold(filepath.Base(path)); {
	case name == storeMark, isDraft(name):
		return true
	case slices.Contains(storeEntries, name) && mayBeStore(folder):
		return true
	case name == usualConfig && isProject(folder):
		return true
	case IsEnvFile(name):
		return !w.isInstalled(path) && !w.holdsOwnFolders(path)
	default:
		// A store that holds the workspace, as with --data ., keeps only its own entries secret.
		return w.isStore(path, info) && !w.holdsOwnFolders(path)
	}
}

func (w *Checker) isStore(path string, info fs.FileInfo) bool {
	return w.store.has(path, info) || (info == nil || info.IsDir()) && exists(filepath.Join(path, storeMark))
}

// isInstalled reports whether a place is among installed packages. Some ship
// a .env, which holds nobody's secret, and must come and go with its package.
func (w *Checker) isInstalled(path string) bool {
	for folder := range upFrom(path) {
		if slices.Contains(packageFolders, filepath.Base(folder)) && !Within(folder, w.workspace) {
			return true
		}
	}
	return false
}

func (w *Checker) holdsOwnFolders(path string) bool {
	return Within(path, w.workspace) || Within(path, w.scratch)
}

// skillPlaces is where skills are, or would be found.
type skillPlaces struct {
	places
	// shared are the searched folders that hold the workspace, and so cannot be closed whole.
	// With one, every SKILL.md is protected, wherever it is, since a link can bring it in.
	shared []string
	// linked returns the skills' files that have a second name, which may be anywhere.
	linked func() []fs.FileInfo
}

func findSkills(paths []string, workspace string) *skillPlaces {
	s := &skillPlaces{places: places{names: map[string]bool{}, passed: map[string]bool{}}}
	var closed []string
	for _, path := range paths {
		switch target := resolved(path); {
		case Within(target, workspace):
			s.shared = append(s.shared, s.pass(path))
		case s.isSharedLink(path):
		default:
			s.add(path)
			closed = append(closed, target)
		}
	}
	s.linked = sync.OnceValue(func() []fs.FileInfo { return linkedFiles(closed) })
	return s
}

// isSharedLink tells the workspace's own links, such as those of a build, from those of a skills folder.
func (s *skillPlaces) isSharedLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil && fold(filepath.Base(path)) != skillFile && s.isBelowShared(ownPlace(path))
}

func (s *skillPlaces) isBelowShared(path string) bool {
	return slices.ContainsFunc(s.shared, func(folder string) bool { return folder != path && Within(folder, path) })
}

func (s *skillPlaces) cover(path string) bool {
	if len(s.shared) > 0 && fold(filepath.Base(path)) == skillFile {
		return true
	}
	for place := range upFrom(path) {
		info, _ := os.Lstat(place) // One that is missing is judged by its name.
		switch {
		case s.has(place, info):
			return true
		case s.isBelowShared(place) && holdsSkillFile(place):
			return true
		case fold(filepath.Base(place)) == usualSkills && isProject(filepath.Dir(place)):
			return true
		case hasOtherNames(info) && slices.ContainsFunc(s.linked(), func(file fs.FileInfo) bool { return os.SameFile(file, info) }):
			return true
		}
	}
	return false
}

func holdsSkillFile(folder string) bool {
	return slices.ContainsFunc([]string{"SKILL.md", "skill.md", "Skill.md"}, func(name string) bool { return exists(filepath.Join(folder, name)) })
}

// linkedFiles lists from a goroutine of its own, since its caller's thread may be in a sandbox that lacks the folders.
func linkedFiles(folders []string) (files []fs.FileInfo) {
	var listing sync.WaitGroup
	listing.Go(func() {
		for _, folder := range folders {
			_ = filepath.WalkDir(folder, func(path string, _ fs.DirEntry, _ error) error {
				if info, _ := os.Lstat(path); hasOtherNames(info) {
					files = append(files, info)
				}
				return nil // What cannot be listed is no skill.
			})
		}
	})
	listing.Wait()
	return files
}

// IsServer reports whether a TCP connection to an address would reach one of Keel's servers.
// A server of this machine is kept under all of the machine's addresses. Its port on another machine is not.
func (r Policy) IsServer(to netip.AddrPort) bool {
	return slices.ContainsFunc(r.Servers, func(server netip.AddrPort) bool {
		a, b := plain(server.Addr()), plain(to.Addr())
		return server.Port() == to.Port() && (a == b || isLocal(a) && isLocal(b))
	})
}

func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// isLocal errs towards true.
func isLocal(addr netip.Addr) bool {
	if addr.IsLoopback() || addr.IsUnspecified() {
		return true
	}
	own, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(own, func(a net.Addr) bool {
		prefix, err := netip.ParsePrefix(a.String())
		return err == nil && plain(prefix.Addr()) == addr
	})
}
