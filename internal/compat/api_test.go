package compat

import (
	"bytes"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheGoNamesThatTheDocsShowAreKept(t *testing.T) {
	var existing, documented []string
	shown := wordsInUserDocs(t)
	for _, pkg := range publicPackages(t, "./...") {
		for _, name := range pkg.Scope().Names() {
			if !token.IsExported(name) {
				continue
			}
			for _, line := range describe(pkg.Scope().Lookup(name)) {
				assert.NotContains(t, line, "internal/", "users cannot name this type")
				existing = append(existing, shortPath(pkg)+": "+line)
				if shown[declaredName.FindStringSubmatch(line)[1]] {
					documented = append(documented, shortPath(pkg)+": "+line)
				}
			}
		}
	}
	checkListing(t, "api.txt", existing, documented)
}

var (
	// declaredName finds what a line of describe declares.
	declaredName = regexp.MustCompile(`^(?:method \S+ |field \S+\.\(?|\w+ )(\w+)`)
	markdownCode = regexp.MustCompile("(?s)```go\n.*?```|`[^`\n]+`")
	word         = regexp.MustCompile(`\w+`)
)

// wordsInUserDocs returns the words of the code in the manual and the examples. It goes
// by spelling alone, so a name may be promised that they show only for another type.
func wordsInUserDocs(t *testing.T) map[string]bool {
	forDevelopers := []string{"architecture.md", "performance.md"}
	words := map[string]bool{}
	for _, pattern := range []string{"README.md", "docs/*.md", "example_test.go", "*/example_test.go", "examples/*/*.go", "examples/internal/*/*.go"} {
		paths, err := filepath.Glob(filepath.Join("..", "..", pattern))
		require.NoError(t, err)
		for _, path := range paths {
			if slices.Contains(forDevelopers, filepath.Base(path)) {
				continue
			}
			code, err := os.ReadFile(path)
			require.NoError(t, err)
			if filepath.Ext(path) == ".md" {
				code = bytes.Join(markdownCode.FindAll(code, -1), []byte(" "))
			}
			for _, w := range word.FindAll(code, -1) {
				words[string(w)] = true
			}
		}
	}
	return words
}

// publicPackages loads the packages that match a pattern and that another module can import.
func publicPackages(t *testing.T, pattern string) (public []*types.Package) {
	private := regexp.MustCompile(`/(internal|cmd|examples)(/|$)`)
	args := []string{"list", "-export", "-f", "{{.ImportPath}}\t{{.Dir}}\t{{.Export}}"}
	for _, path := range lines(goTool(t, "list", pattern)) {
		if !private.MatchString(path) {
			args = append(args, path)
		}
	}
	for _, line := range lines(goTool(t, args...)) {
		fields := strings.Split(line, "\t")
		dependOn(t, fields[1])
		open := func(string) (io.ReadCloser, error) { return os.Open(fields[2]) }
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import(fields[0])
		require.NoError(t, err)
		public = append(public, pkg)
	}
	return public
}

func shortPath(pkg *types.Package) string {
	return strings.TrimPrefix(strings.TrimPrefix(pkg.Path(), "github.com/keel-agents/"), "keel/")
}

// describe gives a line to each thing that a program can depend on.
func describe(object types.Object) []string {
	name, in := object.Name(), object.Pkg()
	switch object := object.(type) {
	case *types.Const:
		if name == "Version" || strings.HasSuffix(name, "Model") && object.Type() == types.Typ[types.UntypedString] {
			return []string{"const " + name} // Its value moves with releases, or with a vendor.
		}
		return []string{fmt.Sprintf("const %s %s = %s", name, spell(object.Type(), in), object.Val().ExactString())}
	case *types.Func:
		return []string{"func " + name + strings.TrimPrefix(spell(object.Type(), in), "func")}
	case *types.TypeName:
		if object.IsAlias() {
			return []string{"type " + name + " = " + spell(types.Unalias(object.Type()), in)}
		}
		return describeType(object.Type(), in)
	}
	return []string{"var " + name + " " + spell(object.Type(), in)}
}

func describeType(typ types.Type, in *types.Package) (all []string) {
	name := spell(typ, in)
	if shape, ok := typ.Underlying().(*types.Struct); ok {
		all = append(all, "type "+name+" struct")
		for field := range shape.Fields() {
			if field.Exported() {
				label := field.Name()
				if field.Embedded() {
					label = "(" + label + ")"
				}
				all = append(all, fmt.Sprintf("field %s.%s %s", name, label, spell(field.Type(), in)))
			}
		}
	} else {
		// An interface is one line, since a method more breaks those who implement it.
		all = append(all, "type "+name+" "+spell(typ.Underlying(), in))
	}
	onValue := types.NewMethodSet(typ)
	for method := range types.NewMethodSet(types.NewPointer(typ)).Methods() {
		if fn := method.Obj(); fn.Exported() {
			receiver := name
			if onValue.Lookup(fn.Pkg(), fn.Name()) == nil {
				receiver = "*" + name
			}
			all = append(all, fmt.Sprintf("method (%s) %s%s", receiver, fn.Name(), strings.TrimPrefix(spell(fn.Type(), in), "func")))
		}
	}
	return all
}

// parameterName finds what may change freely in a signature.
var parameterName = regexp.MustCompile(`(\(|, )[a-z_#~]\w* `)

func spell(typ types.Type, in *types.Package) string {
	return parameterName.ReplaceAllString(types.TypeString(typ, func(pkg *types.Package) string {
		if pkg == in {
			return ""
		}
		return shortPath(pkg)
	}), "$1")
}
