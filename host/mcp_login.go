package host

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/url"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
)

const (
	// mcpLoginTimeout is how long a person has to finish a login in the browser.
	mcpLoginTimeout = 10 * time.Minute
	// maxMCPLogins bounds the logins that a process has begun and not finished.
	maxMCPLogins = 32
)

// serveLogins takes the requests of kctl mcp login and logout. One process handles each, and the
// others find the result in the store.
func (s *mcpServers) serveLogins(ctx context.Context, b *bus.Bus) ([]*nats.Subscription, error) {
	pending := make(chan struct{}, maxMCPLogins)
	logins, loginErr := b.Requests.Serve(bus.MCPSubject("login", ""), "keel", func(name string, redirectURL []byte) ([]byte, error) {
		select {
		case pending <- struct{}{}:
			return s.beginLogin(ctx, b, name, string(redirectURL), func() { <-pending })
		default:
			return nil, errors.New("too many logins are unfinished; each ends after ten minutes")
		}
	})
	logouts, logoutErr := b.Requests.Serve(bus.MCPSubject("logout", ""), "keel", func(name string, _ []byte) ([]byte, error) {
		return []byte("{}"), s.manager.Logout(ctx, name)
	})
	return []*nats.Subscription{logins, logouts}, errors.Join(loginErr, logoutErr)
}

// beginLogin starts a login, and returns a [bus.MCPLogin] once it needs the browser. The login goes on
// in the background, until the browser's redirect comes on a subject of its own. It then calls release.
func (s *mcpServers) beginLogin(ctx context.Context, b *bus.Bus, name, redirectURL string, release func()) ([]byte, error) {
	var (
		id       = rand.Text()
		visit    = make(chan string, 1)
		redirect = make(chan url.Values, 1)
		done     = make(chan struct{})
		loginErr error
	)
	sub, err := b.Requests.Serve(bus.MCPSubject("redirect", id), "", func(_ string, body []byte) ([]byte, error) {
		query, err := url.ParseQuery(string(body))
		if err != nil {
			return nil, errors.New("the body must be the query of the browser's redirect")
		}
		select {
		case redirect <- query:
		default: // A repeat gets the outcome of the first.
		}
		<-done
		if loginErr != nil {
			return nil, loginErr
		}
		status, err := s.awaitStatus(ctx, name)
		if err != nil {
			return nil, err
		}
		return json.Marshal(status)
	})
	if err != nil {
		release()
		return nil, err
	}
	s.syncing.Go(func() {
		defer release()
		loginCtx, cancel := context.WithTimeout(ctx, mcpLoginTimeout)
		defer cancel()
		loginErr = s.manager.Login(loginCtx, name, redirectURL, func(ctx context.Context, authorizationURL string) (url.Values, error) {
			visit <- authorizationURL
			select {
			case query := <-redirect:
				return query, nil
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		})
		close(done)
		b.Requests.Drain(ctx, sub)
	})
	select {
	case authorizationURL := <-visit:
		return json.Marshal(bus.MCPLogin{ID: id, URL: authorizationURL})
	case <-done:
		return nil, loginErr
	}
}
