package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/keel-agents/keel/events"
)

// client is someone outside Keel, who has only its HTTP address and a key.
type client struct {
	name, url, key string
	// user is whom a backend's key speaks for.
	user string
}

// forUser returns a backend's client for one of its signed-in users.
func (c client) forUser(user string) client {
	c.name, c.user = c.name+"/"+user, user
	return c
}

func (c client) send(ctx context.Context, method, path, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+c.key)
	if c.user != "" {
		req.Header.Set("Keel-User", c.user)
	}
	return http.DefaultClient.Do(req)
}

// try makes a request, and prints its status.
func (c client) try(ctx context.Context, what, method, path string) error {
	resp, err := c.send(ctx, method, path, "")
	if err != nil {
		return err
	}
	fmt.Printf("%-11s %s: %s\n", c.name, what, resp.Status)
	return resp.Body.Close()
}

// ask prompts the session "main", and follows the run until it ends or waits. It returns the run's path.
func (c client) ask(ctx context.Context, text string) (run string, err error) {
	fmt.Printf("%-11s asks: %s\n", c.name, text)
	prompt, _ := json.Marshal(map[string]string{"text": text, "session": "main"}) // Strings always encode.
	resp, err := c.send(ctx, http.MethodPost, "/v1/agents/support/runs", string(prompt))
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusAccepted {
		return "", fmt.Errorf("the prompt got %s", resp.Status)
	}
	run = resp.Header.Get("Location")
	return run, c.await(ctx, run, "approval.requested,run.ended")
}

// await prints a run's first event of some types.
func (c client) await(ctx context.Context, run, types string) error {
	resp, err := c.send(ctx, http.MethodGet, run+"/events?types="+types, "")
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
			return c.show([]byte(data))
		}
	}
	return fmt.Errorf("the run's events ended early (%s)", resp.Status)
}

func (c client) show(data []byte) error {
	var e events.Event
	if err := json.Unmarshal(data, &e); err != nil {
		return err
	}
	switch d := e.Data.(type) {
	case events.ApprovalRequested:
		fmt.Printf("%-11s sees: %s waits, self: %t\n", c.name, d.Name, d.Self)
	case events.RunEnded:
		fmt.Printf("%-11s sees: %s %q\n", c.name, d.Status, d.Output)
		if d.Error != nil {
			return d.Error
		}
	}
	return nil
}
