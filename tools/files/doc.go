// Package files provides the built-in tools that read, search and change files. They cannot leave the agent's
// workspace, by a path or by a link, and cannot touch the runtime's config, secrets or store. A host sets
// them up, and an agent gets them by naming them in its config.
//
// Begin with [Tools], which lists them. Each is a method of workspace, and workspace.go turns a model's path
// into a checked name. Every write goes through the journal in journal.go, so a crash leaves all of a change
// or none of it. draft.go keeps a file's owner, links and attributes, and encoding.go its encoding and line
// endings.
//
// # Paths and crashes
//
// A path starts at the workspace. An absolute path or a link works if it stays inside. After a crash, a call
// is made again only if the tool reads or is mkdir, since a second try could undo a later change.
//
// Package protect decides which files are off limits, under any link or letter case, and whether or not they
// exist. A folder that holds such a file cannot be moved or removed either. .env.example, .env.sample,
// .env.template and .env.d.ts are ordinary files, and so is a .env in node_modules or site-packages. A .env
// outside the top of the workspace and the config's folder is known only by its name, so another name for the
// same file is open.
//
// # Writing
//
// A file is written beside its destination, flushed and renamed, and missing folders are created. It keeps
// its owner, group, mode, hard links, extended attributes and, except on macOS, its ACL.
//
// A rename cannot keep hard links, or another user's ownership unless the runtime is root. Such a file, and
// any on Windows, is overwritten in place, so a reader may see a part of the change. Its old and new content
// are flushed beside it first, so that a failure can be undone and a crash repaired. A file that also has a
// name outside the workspace, as in a pnpm project, is replaced by a rename, so that no change leaves the
// workspace. On Windows that change is refused.
//
// Changes to one workspace take turns, across all the processes of a host. Other programs do not take that
// lock. While a change is under way, .keel-journal.tmp lists its drafts. After a crash, the next start or
// file tool finishes the change if every draft was whole, and otherwise removes them. It leaves a file that
// has been edited since.
//
// If the old_text of an edit matches twice, the error names the lines. If it does not match, the error quotes
// the nearest text.
//
// # Encodings
//
// Each line keeps its ending, and LF in old_text matches any. A byte order mark is kept. write_file also
// keeps UTF-32, and UTF-16 with no mark, which edit refuses as binary.
//
// A file has another encoding, such as Shift-JIS or Latin-1, if it is not valid UTF-8, is ISO-2022, or is all
// ASCII and declares one as XML, HTML, CSS and Python do. Only ASCII can be put in such a file. edit refuses
// a match that may split a character, and write_file refuses a new line with a ?, which read_file shows for
// other characters. To change a file's format, convert it with a command, or remove it first.
//
// # Searching
//
// glob and find_text skip .git, and what the workspace's .gitignore files and .git/info/exclude ignore, even
// if git tracks it. They follow no links, but always enter the path that they are given. find_text skips
// binary files, and matches RE2 patterns line by line. It shows 300 bytes around a match, and searches a line
// of over 256 KiB in overlapping pieces.
//
// # Downloads
//
// download_file refuses loopback, private, link-local, carrier-grade NAT, multicast and reserved addresses,
// also when they are wrapped in IPv6. It checks the address that it is about to connect to, after DNS and at
// every redirect. It ignores HTTP_PROXY, which would hide that address. A download passes through the
// system's temp folder, so one that fails leaves the file as it was.
package files
