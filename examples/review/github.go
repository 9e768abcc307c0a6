package main

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
)

// commits is the repository's history: main, and then two pull requests against it.
var commits = []struct{ ref, total string }{
	{"refs/heads/main", "total() {\n  expr \"$1\" \\* \"$2\"\n}\n"},
	{"refs/pull/1/head", "total() {\n  echo $(($1 * $2))\n}\n"},
	{"refs/pull/2/head", "total() {\n  eval \"expr $1 + $2\"\n}\n"},
}

const testScript = `. ./total.sh
got=$(total 3 4)
[ "$got" = 12 ] || { echo "FAIL: total 3 4 is $got, not 12"; exit 1; }
echo PASS
`

// createOrigin makes a git repository that has pull requests as GitHub keeps them.
func createOrigin(ctx context.Context, dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	git := func(args ...string) error {
		cmd := exec.CommandContext(ctx, "git", append([]string{"-c", "user.name=Example", "-c", "user.email=example@example.com"}, args...)...)
		cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH"), "GIT_CONFIG_NOSYSTEM=1"} // Your own settings stay out of it.
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("git %s: %w\n%s", args[0], err, out)
		}
		return nil
	}
	if err := git("init", "-q", "-b", "scratch"); err != nil {
		return err
	}
	for _, commit := range commits {
		for name, content := range map[string]string{"total.sh": commit.total, "test.sh": testScript} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
				return err
			}
		}
		for _, args := range [][]string{{"add", "."}, {"commit", "-qm", commit.ref}, {"update-ref", commit.ref, "HEAD"}, {"reset", "-q", "--hard", "main"}} {
			if err := git(args...); err != nil {
				return err
			}
		}
	}
	return nil
}

type pullRequest struct {
	Number int `json:"number"`
}

// deliver sends the webhook that GitHub sends for a new pull request, and prints the answer.
func deliver(ctx context.Context, url, secret string, number, want int) error {
	body := fmt.Appendf(nil, `{"action": "opened", "number": %d}`, number)
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write(body)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("X-GitHub-Event", "pull_request")
	req.Header.Set("X-GitHub-Delivery", fmt.Sprint("delivery-", number))
	req.Header.Set("X-Hub-Signature-256", "sha256="+hex.EncodeToString(mac.Sum(nil)))
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if res.StatusCode != want {
		return fmt.Errorf("the webhook was answered with %s, and not %d", res.Status, want)
	}
	fmt.Println("webhook   ", res.Status)
	return nil
}
