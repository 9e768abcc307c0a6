package loop_test

import (
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A decision that rested on I/O, the clock or chance could not be made again from the log.
func TestTheLoopIsPure(t *testing.T) {
	const keel = "github.com/keel-agents/keel/"
	allowedImports := []string{
		"bytes", "cmp", "crypto/sha256", "encoding/binary", "encoding/hex", "encoding/json", "errors", "fmt", "hash/crc32",
		"maps", "math", "path", "regexp", "slices", "sort", "strconv", "strings", "time",
		"github.com/aymanbagabas/go-udiff",
		keel + "events", keel + "internal/expr", keel + "internal/naming", keel + "internal/text",
		keel + "providers", keel + "skills",
	}
	// These packages have impure parts too, so each name that the loop uses of them is listed.
	allowedNames := map[string]string{
		"time":      "Time Duration Nanosecond Millisecond Second Minute Hour RFC3339",
		"fmt":       "Append Errorf Sprintf",
		"providers": "Backoff Delta Error Fault Incomplete Overflow Request Unavailable",
		"skills":    "Access CheckWait Index ListToolName LoadToolName Skill ToolSpecs",
	}

	pkg, err := build.ImportDir(".", 0)
	require.NoError(t, err)
	assert.Subset(t, allowedImports, pkg.Imports)

	files := token.NewFileSet()
	for _, name := range pkg.GoFiles {
		file, err := parser.ParseFile(files, name, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.GoStmt:
				t.Errorf("%s starts a goroutine", files.Position(node.Pos()))
			case *ast.SelectorExpr:
				if from, ok := node.X.(*ast.Ident); ok && allowedNames[from.Name] != "" {
					assert.Contains(t, strings.Fields(allowedNames[from.Name]), node.Sel.Name, files.Position(node.Pos()).String())
				}
			}
		}
	}
}
