//go:build unix

package e2e

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const withJetStream = "jetstream {store_dir: $STORE}\n"

// startNATS starts a NATS server on the rig's address.
func (r *rig) startNATS(config string) keeltest.NATS {
	var port int
	_, err := fmt.Sscanf(r.url, "127.0.0.1:%d", &port)
	require.NoError(r.t, err)
	return keeltest.Configured(r.t, port, config)
}

func TestTheDocumentedPermissionsAreEnough(t *testing.T) {
	doc, err := os.ReadFile("../../docs/operations.md")
	require.NoError(t, err)
	_, block, _ := strings.Cut(string(doc), "```text\n")
	block, _, _ = strings.Cut(block, "```")

	r := newRig(t, strings.Replace(sealing, "    permissions: {",
		"    max_running: 4\n    wait_on: [shop.shipped]\n    approve: [pay]\n    permissions: {skills: {allow: [\"*\"]}, ", 1), callsOrCounts)
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, "skills/orders"), 0o700))
	r.write("skills/orders/SKILL.md", "---\nname: orders\ndescription: Sees to orders.\ntrigger: {type: event, event: shop.orders, reply: shop.seen}\n---\nSee to it.\n")
	r.startNATS(withJetStream + block + `authorization {users: [
		{user: worker, password: p, permissions: $WORKER}, {user: publisher, password: p, permissions: $PUBLISHER},
		{user: viewer, password: p, permissions: $VIEWER}, {user: admin, password: p}]}`)
	as := func(user string, args ...string) []string { return append(args, "--user", user, "--password", "p") }
	kctl := func(user string, args ...string) string {
		out, complaints := r.do(0, "kctl", as(user, args...)...)
		assert.NotContains(t, complaints, "Violation", args)
		return strings.TrimSpace(out)
	}
	r.nc = keeltest.NATS{URL: "admin:p@" + r.url}.Connect(t)
	r.markFormat1()
	worker := r.spawn("runtime", as("worker", "--nats", r.url)...)
	r.await(&worker.stdout, "Keel is ready")
	r.service("shop.pay", func(*nats.Msg) string { return "paid" })
	watching := r.spawn("kctl", as("viewer", "watch")...)
	kctl("worker", "keys", "add", "ann", "--role", "user")
	readingKeys := r.spawn("kctl", as("viewer", "keys", "list")...)
	r.await(&readingKeys.stderr, "Violation")
	assert.NotContains(t, readingKeys.stdout.String(), "ann")

	paying := kctl("publisher", "ask", "--detach", "--session", "s", "pay {}")
	keeltest.Eventually(t, "an approval", func() bool { return strings.Contains(kctl("viewer", "approvals"), paying) })
	kctl("admin", "approve", paying)
	waiting := kctl("publisher", "ask", "--detach", `wait_for_event {"subject":"shop.shipped","timeout":"1s"}`)
	seen, err := r.nc.SubscribeSync("shop.seen")
	require.NoError(t, err)
	kctl("admin", "emit", "shop.orders", "{}")
	_, err = seen.NextMsgWithContext(r.ctx)
	require.NoError(t, err)
	reply, err := keeltest.NATS{URL: "publisher:p@" + r.url}.Connect(t).RequestWithContext(r.ctx, "keel.ask.default.s", []byte(strings.Repeat("long ", 70_000)))
	require.NoError(t, err)
	assert.Contains(t, string(reply.Data), `"status":"completed"`)

	for _, run := range []string{paying, waiting} {
		assert.Equal(t, events.StatusCompleted, parseEvents(t, kctl("viewer", "watch", "--json", run)).Ended().Status)
	}
	assert.Contains(t, kctl("viewer", "runs"), "long long")
	assert.Contains(t, kctl("viewer", "replay", paying), "paid")
	assert.Contains(t, kctl("viewer", "triggers"), "orders")
	assert.Contains(t, kctl("viewer", "tools"), "pay")

	keeltest.AwaitSealed(t, r.nc)
	assert.Contains(t, kctl("viewer", "replay", "--verify", paying), paying)
	assert.Contains(t, kctl("viewer", "session", "show", "s"), "pay {}")
	r.stop(worker)
	assert.Contains(t, kctl("viewer", "runs"), "long long", "with no runtime, the archive is read")
	assert.NotContains(t, worker.stderr.String()+watching.stderr.String(), "Violation")

	for user, subject := range map[string]string{"viewer": "keel.prompt.default", "publisher": "keel.log.r.default.s.run.started"} {
		nc := keeltest.NATS{URL: user + ":p@" + r.url}.Connect(t)
		require.NoError(t, nc.Publish(subject, nil))
		keeltest.Eventually(t, "a refusal", func() bool { return nc.LastError() != nil })
		assert.ErrorIs(t, nc.LastError(), nats.ErrPermissionViolation)
	}
	_, complaint := r.do(1, "runtime", as("viewer", "--nats", r.url)...)
	assert.Contains(t, complaint, "a worker's permissions")
}

func TestEachWayToProveOneself(t *testing.T) {
	t.Parallel()
	for name, setUp := range map[string]func(*rig) (server string, flags []string){
		"token": func(*rig) (string, []string) {
			return "authorization {token: t}", []string{"--token", "t", "--inbox-prefix", "_MINE"}
		},
		"nkey": func(r *rig) (string, []string) {
			user := newKey(r.t, nkeys.CreateUser)
			r.write("seed", user.seed)
			return "authorization {users: [{nkey: " + user.public + "}]}", []string{"--nkey", "seed"}
		},
		"creds": (*rig).writeCreds,
		"tls":   (*rig).writeCertificate,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, config, echo)
			server, flags := setUp(r)
			r.startNATS(withJetStream + server)
			_, complaint := r.do(1, "runtime", "--nats", r.url)
			assert.Contains(t, complaint, "--"+name)
			r.await(&r.spawn("runtime", append(flags, "--nats", r.url)...).stdout, "Keel is ready")
			said, _ := r.do(0, "kctl", append(flags, "ask", "hello")...)
			assert.Contains(t, said, "hello")
		})
	}
}

type key struct {
	nkeys.KeyPair
	public, seed string
}

func newKey(t testing.TB, create func() (nkeys.KeyPair, error)) key {
	pair, err := create()
	require.NoError(t, err)
	public, _ := pair.PublicKey()
	seed, _ := pair.Seed()
	return key{pair, public, string(seed)}
}

func (r *rig) writeCreds() (server string, flags []string) {
	sign := func(claims jwt.Claims, by key) string {
		token, err := claims.Encode(by)
		require.NoError(r.t, err)
		return token
	}
	operator, user := newKey(r.t, nkeys.CreateOperator), newKey(r.t, nkeys.CreateUser)
	system, account := newKey(r.t, nkeys.CreateAccount), newKey(r.t, nkeys.CreateAccount)
	limited := jwt.NewAccountClaims(account.public)
	limited.Limits.JetStreamTieredLimits = jwt.JetStreamTieredLimits{"R1": {DiskStorage: 64 << 20, Streams: 25, Consumer: 100}}
	creds, err := jwt.FormatUserConfig(sign(jwt.NewUserClaims(user.public), account), []byte(user.seed))
	require.NoError(r.t, err)
	r.write("creds", string(creds))
	return fmt.Sprintf("operator: %q\nsystem_account: %q\nresolver: MEMORY\nresolver_preload: {%s: %q, %s: %q}",
		sign(jwt.NewOperatorClaims(operator.public), operator), system.public,
		system.public, sign(jwt.NewAccountClaims(system.public), operator), account.public, sign(limited, operator)), []string{"--creds", "creds"}
}

// writeCertificate makes one that is its own authority, and serves both ends.
func (r *rig) writeCertificate() (server string, flags []string) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(r.t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true}
	template.Subject.CommonName = "test"
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(r.t, err)
	secret, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(r.t, err)
	r.write("pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}))+string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret})))
	return fmt.Sprintf("tls {cert_file: %[1]q, key_file: %[1]q, ca_file: %[1]q, verify: true}", filepath.Join(r.dir, "pem")),
		[]string{"--tlsca", "pem", "--tlscert", "pem", "--tlskey", "pem"}
}

func TestWorkersWaitForANATSThatIsNotUpYet(t *testing.T) {
	r := newRig(t, config, callsOrCounts)
	workers := []*process{r.spawn("runtime", "--nats", r.url, "--roles", "agents"), r.spawn("runtime", "--nats", r.url, "--roles", "tools,triggers")}
	for _, worker := range workers {
		r.await(&worker.stderr, "waiting for NATS")
	}
	r.nc = r.startNATS(withJetStream).Connect(t)
	r.service("shop.pay", func(*nats.Msg) string { return "paid" })
	for _, worker := range workers {
		r.await(&worker.stdout, "Keel is ready")
	}
	said, _ := r.do(0, "kctl", "ask", "--json", "pay {}")
	assert.Equal(t, "paid", keeltest.All[events.ToolResult](parseEvents(t, said))[0].Output)
}
