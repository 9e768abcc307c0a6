package keeltest

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// RunWithPrograms is a TestMain's body. It builds main packages into a folder that it puts first
// on PATH, runs the tests with no key in their environment, and returns the exit code.
func RunWithPrograms(m *testing.M, packages ...string) int {
	ForgetKeys()
	bin, err := os.MkdirTemp("", "keel-bin")
	if err != nil {
		fmt.Println(err)
		return 1
	}
	defer os.RemoveAll(bin)
	if err := Build(append([]string{"-o", bin}, packages...)...); err != nil {
		fmt.Println(err)
		return 1
	}
	_ = os.Setenv("PATH", bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	return m.Run()
}

// Build runs go build. It leaves out debug information, which takes most of a link's time.
func Build(args ...string) error {
	out, err := exec.Command("go", append([]string{"build", "-ldflags=-s -w"}, args...)...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("go build: %w\n%s", err, out)
	}
	return nil
}

// ForgetKeys clears the variables by which a test could reach a hosted model, a collector, or another Keel.
func ForgetKeys() {
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		setting := strings.HasPrefix(name, "KEEL_") && !strings.HasPrefix(name, "KEEL_TEST_") && name != "KEEL_CORPUS"
		if setting || strings.HasSuffix(name, "_API_KEY") || strings.HasPrefix(name, "NATS_") || strings.HasPrefix(name, "OTEL_") {
			_ = os.Unsetenv(name)
		}
	}
}
