package agents

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/tools"
)

func workspaceTemplate(source string) (*expr.Template, error) {
	return expr.ParseTemplate(source, "session", "agent", "state")
}

// enter gives a call its session's folder, and creates that if the tool is to work in it.
func (p *pinned) enter(call *tools.Call, tool events.ToolSpec) error {
	dir, err := p.workspace.Render(expr.Vars{"session": expr.String(call.Session), "agent": expr.String(call.Agent), "state": call.State}, folderName)
	if dir != "" {
		call.Workspace = filepath.Clean(dir)
	}
	if err == nil && dir != "" && tool.OnHost {
		err = os.MkdirAll(dir, 0o750)
	}
	if err != nil && tool.OnHost {
		return fmt.Errorf("the agent's workspace: %w", err)
	}
	return nil
}

// folderName makes any text one name, which is no other text's and leads nowhere else.
func folderName(_, value string) (string, error) {
	const longest = 128
	switch name := naming.Escape(value); {
	case name == "":
		return "", errors.New("it is empty")
	case len(name) > longest:
		return name[:longest] + "~" + naming.Digest(value), nil
	default:
		return name, nil
	}
}
