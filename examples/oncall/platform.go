package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"
)

// platform is the team's own systems: its alerting, its jobs, its deployments and its chat.
// It imports nothing of Keel, and speaks only HTTP.
type platform struct {
	*httptest.Server
	alertsSecret, chatSecret string

	jobs                 chan job
	chat                 chan message
	seen                 sync.Map // The webhook-id of each message so far.
	diagnoses, rollbacks atomic.Int32
}

func newPlatform() *platform {
	p := &platform{
		alertsSecret: rand.Text(), chatSecret: "whsec_" + base64.StdEncoding.EncodeToString([]byte(rand.Text())),
		jobs: make(chan job, 100), chat: make(chan message, 100),
	}
	routes := http.NewServeMux()
	routes.HandleFunc("POST /diagnose", p.diagnose)
	routes.HandleFunc("POST /roll-back", p.rollBack)
	routes.HandleFunc("POST /chat", p.receive)
	p.Server = httptest.NewServer(routes)
	return p
}

// settings is the variables that project/keel.yaml reads.
func (p *platform) settings() []string {
	return []string{"PLATFORM_URL=" + p.URL, "ALERTS_SECRET=" + p.alertsSecret, "CHAT_SECRET=" + p.chatSecret}
}

// alert sends what Alertmanager would for one pod, less the fields that nothing here reads.
func (p *platform) alert(ctx context.Context, keelURL, service string, pod int) error {
	labels := fmt.Sprintf(`{"alertname": "HighErrorRate", "service": %q, "pod": "%s-%d"}`, service, service, pod)
	body := fmt.Sprintf(`{"version": "4", "status": "firing", "commonLabels": %s, "alerts": [{"status": "firing", "labels": %[1]s}]}`, labels)
	return post(ctx, keelURL+"/v1/hooks/alerts", p.alertsSecret, body)
}

// job is a diagnosis that is under way.
type job struct {
	Service   string `json:"service"`
	resultURL string
}

// diagnose only acknowledges. The result comes later, from [job.finish].
func (p *platform) diagnose(w http.ResponseWriter, r *http.Request) {
	j := job{resultURL: r.Header.Get("Keel-Result-Url")}
	if err := json.NewDecoder(r.Body).Decode(&j); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	p.diagnoses.Add(1)
	p.jobs <- j
	w.WriteHeader(http.StatusAccepted)
}

// finish needs no credential but the URL, which serves this one call.
func (j job) finish(ctx context.Context) error {
	return post(ctx, j.resultURL, "", `{"cause": "release v42 leaks database connections", "last_good_release": "v41"}`)
}

func (p *platform) rollBack(w http.ResponseWriter, _ *http.Request) {
	p.rollbacks.Add(1)
	fmt.Fprint(w, "done")
}

// message is what the templates under notify make.
type message struct {
	Text     string `json:"text"`
	Link     string `json:"link"`
	Approval bool   `json:"approval"`
}

// receive takes a delivery as any receiver should: it checks the signature, and drops repeats.
func (p *platform) receive(w http.ResponseWriter, r *http.Request) {
	m, err := p.verified(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if _, repeat := p.seen.LoadOrStore(r.Header.Get("webhook-id"), true); !repeat {
		p.chat <- m
	}
}

func (p *platform) verified(r *http.Request) (m message, _ error) {
	verifier, err := standard.NewWebhook(p.chatSecret)
	if err != nil {
		return m, err
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return m, err
	}
	if err := verifier.Verify(body, r.Header); err != nil {
		return m, err
	}
	err = json.Unmarshal(body, &m)
	return m, err
}

// post sends JSON, with a bearer token unless that is empty.
func post(ctx context.Context, url, token, body string) error {
	_, err := request(ctx, http.MethodPost, url, token, body)
	return err
}

func request(ctx context.Context, method, url, token, body string) (answer []byte, _ error) {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	if token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	req.Close = true // A connection that is kept would outlive the process that is killed.
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	answer, err = io.ReadAll(resp.Body)
	if resp.StatusCode >= http.StatusMultipleChoices {
		return nil, fmt.Errorf("%s: %s", resp.Status, answer)
	}
	return answer, err
}
