package keel_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/keel-agents/keel"

// layers is the table in docs/architecture.md. A package is in the layer of its longest prefix.
var layers = [][]string{
	{"cmd", "internal/e2e", "internal/chaos", "internal/compat"},
	{"host"},
	{"internal/config", "internal/regress", "internal/verified"},
	{""},
	{"agents", "internal/listing", "internal/notify"},
	{"providers", "tools", "skills", "internal/keeltest"},
	{"kv"},
	{"bus", "backtest"},
	{"events", "state"},
	{"internal/expr", "internal/yamljson", "internal/local", "internal/chain"},
	{"internal/text", "internal/naming", "internal/cache", "internal/iterate", "tools/protect"},
}

func layerOf(t *testing.T, pkg string) (layer int, family string) {
	layer = -1
	for i, families := range layers {
		for _, f := range families {
			if (pkg == f || strings.HasPrefix(pkg, f+"/")) && len(f) >= len(family) {
				layer, family = i, f
			}
		}
	}
	require.NotEqual(t, -1, layer, "%s is in no layer", pkg)
	return layer, family
}

func goList(t *testing.T, args ...string) []string {
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	require.NoError(t, err)
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImportsPointDown(t *testing.T) {
	local := func(path string) string { return strings.TrimPrefix(strings.TrimPrefix(path, module), "/") }
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		paths := slices.DeleteFunc(strings.Fields(line), func(path string) bool { return !strings.HasPrefix(path, module) })
		pkg := local(paths[0])
		from, family := layerOf(t, pkg)
		for _, path := range paths[1:] {
			to, other := layerOf(t, local(path))
			if family != other {
				assert.Greater(t, to, from, "%s imports %s", pkg, path)
			}
		}
	}
}

func TestTheClientLinksNoServerAndNoProviderSDK(t *testing.T) {
	for _, dep := range goList(t, "-deps", ".") {
		assert.NotRegexp(t, "nats-server|openai|anthropic|genai|sqlite", dep)
	}
	for _, dep := range goList(t, "-deps", "./providers/...") {
		assert.NotContains(t, dep, "nats", "providers work with no bus")
	}
}

// kctl backtest calls models with no runtime, so kctl has the vendors' SDKs. Nothing else of it may need them.
func TestKctlLinksNoIndexAndOnlyItsMainPackageAProviderSDK(t *testing.T) {
	for _, dep := range goList(t, "-deps", "./cmd/kctl") {
		assert.NotContains(t, dep, "sqlite")
	}
	for _, dep := range goList(t, "-deps", "./cmd/kctl/internal/...", "./cmd/internal/...", "./internal/config", "./internal/regress") {
		assert.NotRegexp(t, "openai-go|genai", dep)
	}
}

func TestOpenAIsRootPackageIsNotLinked(t *testing.T) {
	assert.NotContains(t, goList(t, "-deps", "./cmd/runtime", "./cmd/kctl"), "github.com/openai/openai-go/v3", "it alone takes a minute to compile")
}
