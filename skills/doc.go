// Package skills finds, parses and serves skills: instructions that an agent loads on demand, or when a
// trigger fires. A skill is a folder with a SKILL.md, or a [Skill] value that Go code registers.
//
// To define a skill in Go, begin with [Skill] and [Trigger]. To follow how skills reach a model, begin with
// [Registry]: it scans folders (scan.go), parses each SKILL.md (frontmatter.go, metadata.go, parse.go), and
// publishes an immutable [Index]. The index answers searches (search.go), writes the skills' part of a
// system prompt (prompt.go), and carries out list_skills and load_skill (tools.go, resources.go, scripts.go,
// permissions.go).
//
// Package triggers, beneath this one, turns events and schedules into prompts.
//
// # The file
//
// A SKILL.md is UTF-8 or UTF-16, with any line ends. Its front matter ends at the first line that is only
// ---. So that skills written for other clients load:
//
//   - A one-line value that is not valid YAML, such as "description: Use when: asked", is plain text.
//   - Unknown keys are ignored, and so is one of Keel's in another shape, such as "trigger: command" or
//     "dependencies: [pandas>=2]".
//   - A tools list that names no existing tool is ignored, unless the skill has one of Keel's triggers, or
//     the list names an MCP server's tool.
//
// A trigger that is written for Keel is strict: an unknown key or a bad value is an error, with its line. A
// key that is both at the top level and under metadata is read from the top level, unless it has another
// client's shape there. Under metadata, tools may be names between commas or spaces. An empty tools list
// leaves only the two skill tools.
//
// # Discovery
//
// The search finds SKILL.md in any letter case. It follows links and enters dot folders, but not .git or
// node_modules. A skill may hold further skills, except under its references, templates, scripts and assets.
//
// Two skills with one id are both left out at start-up, and after an edit the one that was there stays. A
// missing or forbidden dependency, or a cycle, fails a run that the skill leads. Start-up fails if an agent's
// permissions name a skill that is missing or left out. The last good version of a broken skill includes its
// body, unless the file is over 4 KiB, has no trigger and has not been used yet.
//
// Runs that start together share one scan of the disk, which began after all of their prompts were stored.
//
// # In a run
//
// The skills' ids and descriptions take at most 8 kB of the system prompt. Past that the descriptions are
// shortened, and then only the first skills are listed and the model is told to search. The leading skill's
// body follows those of its dependencies.
//
// A pattern may match inside a word, and ignores Unicode form and runs of white space. Of two that are as
// long, the lesser id wins. A skill with disable-model-invocation is not matched by a sub-agent's task, and
// its files can be read only in a run that it leads or whose leading skill depends on it.
//
// list_skills returns up to 25 skills, best match first. load_skill with an id returns the body, examples,
// dependencies and declared permissions, and a line on each file. If that is over max_load_bytes, it returns
// the headings with their offsets. With a path, it returns a page of a text file, or lists a folder. It does
// not read .git, a file such as .envrc, a protected file, or an inner skill that the run may not use.
//
// # Declared permissions
//
// They are a mapping, or a list such as [filesystem:read, exec]. load_skill says whether each is granted,
// needs approval or is denied:
//
//   - tools, mcps, subagents, skills and a tool's name are checked against what the run has. A pattern gets
//     the worst result of those that it matches.
//   - filesystem is read, write, or anything else for both, and stands for read_file and write_file.
//   - exec and shell stand for exec.
//   - network stands for download_file, or for exec if commands may use the network.
//
// A value of false or none asks for nothing, and any other word is reported as unknown. Paths, hosts and
// commands after a word are shown, but not checked.
package skills
