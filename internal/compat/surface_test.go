package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestTheConfigKeysAreKept(t *testing.T) {
	keys := configKeys(reflect.TypeFor[config.File](), "")
	checkListing(t, "config.txt", keys, keys) // kctl schema shows every one.
}

func configKeys(typ reflect.Type, path string) (keys []string) {
	switch typ.Kind() {
	case reflect.Pointer, reflect.Slice:
		return configKeys(typ.Elem(), path)
	case reflect.Map:
		return configKeys(typ.Elem(), path+"*.")
	case reflect.Struct:
		for field := range typ.Fields() {
			if key, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); key != "" && key != "-" {
				keys = append(append(keys, path+key), configKeys(field.Type, path+key+".")...)
			}
		}
	}
	return keys
}

// The tests of httpapi hold openapi.yaml to the routes that are served.
func TestTheRoutesAreKept(t *testing.T) {
	source, err := os.ReadFile("../../host/internal/httpapi/openapi.yaml")
	require.NoError(t, err)
	var spec struct {
		Paths map[string]map[string]yaml.Node
	}
	require.NoError(t, yaml.Unmarshal(source, &spec))
	var routes []string
	for path, methods := range spec.Paths {
		for method := range methods {
			if method != "parameters" {
				routes = append(routes, path+" "+strings.ToUpper(method))
			}
		}
	}
	checkListing(t, "routes.txt", routes, routes)
}

// built is the folder with kctl and runtime, which all the tests share. TestMain removes it.
var built struct {
	once sync.Once
	dir  string
}

// commands returns a folder with kctl and runtime, and builds them the first time.
func commands(t *testing.T) string {
	built.once.Do(func() {
		var err error
		built.dir, err = os.MkdirTemp("", "keel-compat-")
		require.NoError(t, err)
		for _, dir := range []string{"../../cmd/kctl", "../../cmd/kctl/internal/backup", "../../cmd/runtime", "../../cmd/internal/cli"} {
			dependOn(t, dir)
		}
		goTool(t, "build", "-o", built.dir, "./cmd/kctl", "./cmd/runtime")
	})
	return built.dir
}

// kctl runs the command with an empty environment, and returns all that it printed.
func kctl(t *testing.T, args ...string) (output string, exitCode int) {
	path := filepath.Join(commands(t), "kctl")
	cmd := exec.CommandContext(keeltest.Context(t), path, args...)
	cmd.Dir, cmd.Env = t.TempDir(), []string{}
	out, err := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState, err)
	return string(out), cmd.ProcessState.ExitCode()
}

func TestTheCommands(t *testing.T) {
	bin := commands(t)
	t.Run("keep their flags", func(t *testing.T) {
		inHelp := append(usage(t, bin, "kctl"), usage(t, bin, "runtime")...)
		checkListing(t, "commands.txt", inHelp, inHelp)
	})
	t.Run("refuse a newer store", func(t *testing.T) { commandsRefuseANewerStore(t, bin) })
}

var (
	helpSection = regexp.MustCompile(`(?m)^(.*Commands|Flags):\n((?:  .*\n)+)`)
	helpEntry   = regexp.MustCompile(`(?m)^ {2,6}((?:-\w, )?[\w-]+)`)
)

// usage lists a command, its flags and the commands beneath it, as its help does.
func usage(t *testing.T, bin, command string) []string {
	words := strings.Fields(command)
	help, err := exec.CommandContext(t.Context(), filepath.Join(bin, words[0]), append(words[1:], "--help")...).Output()
	require.NoError(t, err, command)
	all := []string{command}
	for _, section := range helpSection.FindAllStringSubmatch(string(help), -1) {
		for _, entry := range helpEntry.FindAllStringSubmatch(section[2], -1) {
			for name := range strings.SplitSeq(entry[1], ", ") {
				switch {
				case name == "help", name == "--help", name == "-h":
				case section[1] == "Flags":
					all = append(all, command+" "+name)
				default:
					all = append(all, usage(t, bin, command+" "+name)...)
				}
			}
		}
	}
	return all
}
