package keeltest

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"
)

// Main is the body of a TestMain, and returns the exit code. It runs the tests with no key in their
// environment, after it has built any main packages into a folder that it puts first on PATH.
//
// Most tests spend their time waiting for a timer or a process, so unless -parallel
// says otherwise, twice as many run at once as there are cores.
func Main(m *testing.M, programs ...string) int {
	ForgetKeys()
	_ = flag.Set("test.parallel", strconv.Itoa(2*runtime.GOMAXPROCS(0))) // The command line is parsed later, and wins.
	if len(programs) == 0 {
		return m.Run()
	}
	bin, err := os.MkdirTemp("", "keel-bin")
	if err != nil {
		fmt.Println(err)
		return 1
	}
	defer os.RemoveAll(bin)
	if err := Build(append([]string{"-o", bin}, programs...)...); err != nil {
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
