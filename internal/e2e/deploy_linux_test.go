package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/keeltest"
)

const manifests = "../../packaging/kubernetes/"

// container runs the Dockerfile's command as far as a machine with no container engine can: as the
// image's user, with only its variables, with no namespaces, and with its paths inside a folder.
type container struct {
	*rig
	root, url  string
	entrypoint []string
	uid        int
	// inside turns the image's paths and its port into the test's.
	inside *strings.Replacer
	env    []string
}

// instruction returns the arguments of an instruction in the Dockerfile's last stage.
func instruction(t testing.TB, name string) string {
	file, err := os.ReadFile("../../Dockerfile")
	require.NoError(t, err)
	all := regexp.MustCompile(`(?m)^`+name+` (.*)$`).FindAllStringSubmatch(string(file), -1)
	require.NotEmpty(t, all, name)
	return all[len(all)-1][1]
}

func newContainer(t *testing.T) *container {
	root, err := os.MkdirTemp("/tmp", "keel-image") // TMPDIR may be closed to other users.
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(root)) })
	c := &container{rig: newRig(t, "", callsFromPrompt), root: root, uid: os.Geteuid()}
	address := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	c.url = "http://" + address
	c.inside = strings.NewReplacer("/var/", c.root+"/var/", "/srv/", c.root+"/srv/", "/etc/", c.root+"/etc/", "0.0.0.0:8420", address, "127.0.0.1:8420", address)
	c.env = append(strings.Fields(c.inside.Replace(instruction(t, "ENV"))), "PATH=/usr/bin:/bin", "KEEL_LISTEN="+c.rig.url)
	require.NoError(t, json.Unmarshal([]byte(instruction(t, "ENTRYPOINT")), &c.entrypoint))
	user, _, _ := strings.Cut(instruction(t, "USER"), ":")
	uid, err := strconv.Atoi(user)
	require.NoError(t, err)
	require.Positive(t, uid)
	if c.uid == 0 {
		c.uid = uid
	}

	volume := c.inside.Replace(instruction(t, "VOLUME"))
	c.dir = c.inside.Replace(instruction(t, "WORKDIR"))
	require.NoError(t, cmp.Or(os.MkdirAll(volume, 0o755), os.MkdirAll(c.dir, 0o755)))
	if err := os.Chown(volume, c.uid, -1); err != nil {
		t.Skipf("this machine has no user %d: %v", c.uid, err)
	}
	c.do(0, "sh", "-c", `cp "$(command -v runtime)" "$(command -v kctl)" "$0"`, root)

	runtime.LockOSThread() // The thread ends with the test, and its filters with it.
	const namespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID
	require.NoError(t, cmp.Or(keeltest.RefuseSyscall(unix.SYS_CLONE, namespaces, 0), keeltest.RefuseSyscall(unix.SYS_UNSHARE, 0, 0)))
	return c
}

// mountConfig puts keel.yaml behind two links, as Kubernetes does with a ConfigMap.
func (c *container) mountConfig(content string) {
	require.NoError(c.t, cmp.Or(
		os.Mkdir(filepath.Join(c.dir, "..1"), 0o755),
		os.WriteFile(filepath.Join(c.dir, "..1", "keel.yaml"), []byte(c.inside.Replace(content)), 0o644),
		os.Symlink("..1", filepath.Join(c.dir, "..data")),
		os.Symlink("..data/keel.yaml", filepath.Join(c.dir, "keel.yaml")),
	))
	c.do(0, "chmod", "-R", "a+rX", c.root)
}

func (c *container) exec(args ...string) *process {
	cmd := exec.Command(filepath.Join(c.root, args[0]), args[1:]...)
	cmd.Dir, cmd.Env = c.dir, c.env
	if c.uid != os.Geteuid() {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(c.uid), Gid: uint32(c.uid)}}
	}
	return c.startCommand(cmd)
}

// start returns once a probe passes. It names another host, as the kubelet does.
func (c *container) start(probe string) *process {
	p := c.exec(c.entrypoint...)
	keeltest.Eventually(c.t, "the probe to pass", func() bool {
		status, _ := c.send(http.MethodGet, probe, "", "")
		return status == http.StatusOK
	})
	return p
}

func (c *container) send(method, url, token, body string) (status int, answer string) {
	req, err := http.NewRequestWithContext(c.ctx, method, url, strings.NewReader(body))
	require.NoError(c.t, err)
	req.Host = "keel:8420"
	if token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	read, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(read)
}

func (c *container) kctl(args ...string) string {
	p := c.exec(append([]string{"kctl", "--server", c.rig.url}, args...)...)
	require.Zero(c.t, c.exitCode(p), args)
	return p.stdout.String()
}

func TestTheImagesCommandRunsWithNoRightsAndNoNamespaces(t *testing.T) {
	c := newContainer(t)
	c.mountConfig(`
providers:
  main: {type: openai-chat, base_url: "` + c.model.URL + `"}
agents:
  default:
    model: main/m
    workspace: /var/lib/keel/workspace
    permissions: {tools: {allow: [write_file, read_file]}}
    auto_approve: [write_file]
`)
	healthCheck := c.inside.Replace(regexp.MustCompile(`http://[^"]+`).FindString(instruction(t, "HEALTHCHECK")))
	first := c.start(healthCheck)
	status, _ := c.send(http.MethodGet, c.url+"/v1/runs", "", "")
	assert.Equal(t, http.StatusUnauthorized, status)
	c.kctl("ask", "--session", "s", `write_file {"path": "a.txt", "content": "kept"}`)
	first.kill()

	second := c.start(healthCheck)
	assert.Contains(t, c.kctl("ask", "--session", "s", `read_file {"path": "a.txt"}`), "kept")
	assert.Equal(t, 2, strings.Count(c.kctl("runs"), "completed"))
	second.signal(syscall.SIGTERM)
	assert.Zero(t, c.exitCode(second))
}

// podSpec is what the test needs of a workload's manifest.
type podSpec struct {
	Containers []struct {
		Env            []struct{ Name, Value string }
		ReadinessProbe struct {
			HTTPGet struct{ Path string } `yaml:"httpGet"`
		} `yaml:"readinessProbe"`
	}
}

func TestThePodsOfTheManifestsAnswer(t *testing.T) {
	for _, file := range []string{"node/statefulset.yaml", "workers/deployment.yaml"} {
		t.Run(file, func(t *testing.T) {
			var workload struct {
				Spec struct{ Template struct{ Spec podSpec } }
			}
			manifest, err := os.ReadFile(manifests + file)
			require.NoError(t, cmp.Or(err, yaml.Unmarshal(manifest, &workload)))
			config, err := os.ReadFile(manifests + filepath.Dir(file) + "/keel.yaml")
			require.NoError(t, err)
			c, pod := newContainer(t), workload.Spec.Template.Spec.Containers[0]
			c.mountConfig(string(config))
			c.env = append(c.env, "KEEL_HTTP_TOKEN=from-the-secret")
			for _, variable := range pod.Env {
				switch variable.Name {
				case "KEEL_NATS":
					variable.Value = keeltest.Cluster(t).URL
				case "KEEL_CREDS": // That cluster asks for none. TestEachWayToProveOneself covers them.
					continue
				}
				c.env = append(c.env, variable.Name+"="+variable.Value)
			}
			c.start(c.url + pod.ReadinessProbe.HTTPGet.Path)
			status, answer := c.send(http.MethodPost, c.url+"/v1/agents/default/runs?wait=true", "from-the-secret", "hello")
			assert.Equal(t, http.StatusOK, status)
			assert.Contains(t, answer, `"completed"`)
		})
	}
}

// A real API server checks every field, and holds the pods to the "restricted" security standard.
func TestKubernetesAcceptsTheManifests(t *testing.T) {
	bin := os.Getenv("KEEL_TEST_KUBERNETES")
	if bin == "" || testing.Short() {
		t.Skip("it needs kubectl, kube-apiserver and etcd, in the folder that KEEL_TEST_KUBERNETES names")
	}
	r := newRig(t, "", nil)
	etcd, peers, port := fmt.Sprint("http://127.0.0.1:", keeltest.FreePort(t)), fmt.Sprint("http://127.0.0.1:", keeltest.FreePort(t)), fmt.Sprint(keeltest.FreePort(t))
	r.spawn(bin+"/etcd", "--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", peers)
	r.write("tokens", "secret,admin,1,system:masters\n")
	r.spawn(bin+"/kube-apiserver", "--etcd-servers", etcd, "--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--secure-port", port,
		"--endpoint-reconciler-type", "none", "--cert-dir", ".", "--token-auth-file", "tokens", "--service-cluster-ip-range", "10.0.0.0/24",
		"--service-account-issuer", "test", "--service-account-key-file", "apiserver.key", "--service-account-signing-key-file", "apiserver.key")
	kubectl := func(args ...string) (string, error) {
		flags := []string{"--server", "https://127.0.0.1:" + port, "--token", "secret", "--certificate-authority", "apiserver.crt", "--cache-dir", "cache", "--kubeconfig", os.DevNull}
		out, err := r.command(bin+"/kubectl", append(flags, args...)...).CombinedOutput()
		return string(out), err
	}
	keeltest.Eventually(t, "the API server", func() bool {
		_, err := kubectl("get", "--raw", "/readyz")
		return err == nil
	})
	for _, name := range []string{"node", "workers"} {
		folder, err := filepath.Abs(manifests + name)
		require.NoError(t, err)
		for _, args := range [][]string{
			{"create", "namespace", name},
			{"label", "namespace", name, "pod-security.kubernetes.io/warn=restricted"},
			{"apply", "--namespace", name, "--kustomize", folder, "--validate=strict", "--warnings-as-errors"},
		} {
			out, err := kubectl(args...)
			require.NoError(t, err, out)
		}
	}
}
