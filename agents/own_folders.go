package agents

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// OwnFolders returns the folders in which, under an agent's workspace, only a user can have worked,
// or only a tenant if of has no user. sessions is theirs. A folder that others may share is left out.
func OwnFolders(spec events.AgentSpec, of events.Owner, sessions []events.Ref) (folders []string) {
	if !strings.Contains(spec.Workspace, "{{") {
		switch {
		case !spec.FolderPerCaller || spec.Workspace == "":
			return nil
		case of.User == "":
			return []string{filepath.Dir(CallerFolder(spec.Workspace, of))}
		}
		return []string{CallerFolder(spec.Workspace, of)}
	}
	upToOwner, namesOwner := cutAfterOwner(spec.Workspace, of)
	spec.Workspace = upToOwner
	agent, err := loop.Compile("", spec)
	if err != nil {
		return nil // No run could use it either.
	}
	// The first stands for the sessions that were deleted earlier.
	for _, session := range append([]events.Ref{{Agent: spec.Name, Session: "-", Owner: of}}, sessions...) {
		folder, err := agent.Folder(session, nil)
		hashed := strings.Contains(folder, "-"+naming.Digest(session.Tenant, session.User))
		if err == nil && session.Agent == spec.Name && (namesOwner || hashed) {
			folders = append(folders, filepath.Clean(folder))
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}

// cutAfterOwner returns a workspace's template up to where it has named a user or a tenant, or all of
// it if it does not. Only whole folders' names count, and work/{{ caller.user }} is shared by all tenants.
func cutAfterOwner(template string, of events.Owner) (upToOwner string, found bool) {
	tenant, user := false, of.User == ""
	parts := strings.Split(template, string(filepath.Separator))
	for i, part := range parts {
		part = strings.ReplaceAll(part, " ", "")
		tenant, user = tenant || part == "{{caller.tenant}}", user || part == "{{caller.user}}"
		if tenant && user && !slices.Contains(parts[i:], "..") {
			return strings.Join(parts[:i+1], string(filepath.Separator)), true
		}
	}
	return template, false
}
