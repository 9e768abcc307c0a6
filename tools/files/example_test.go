package files_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/protect"
)

// A program that has no host gives the tools a policy of its own.
func ExampleTools() {
	workspace, err := os.MkdirTemp("", "workspace")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(workspace)

	policy := protect.Policy{Secrets: []string{filepath.Join(workspace, "keys")}}
	for _, tool := range files.Tools(func() protect.Policy { return policy }) {
		if tool.Spec().Name != "mkdir" {
			continue
		}
		for _, path := range []string{"notes", "keys"} {
			call := tools.Call{Workspace: workspace, Arguments: json.RawMessage(`{"path":"` + path + `"}`)}
			_, err := tool.Call(context.Background(), call)
			fmt.Println(path, "allowed:", err == nil)
		}
	}
	// Output:
	// notes allowed: true
	// keys allowed: false
}
