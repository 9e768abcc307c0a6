package kv

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
)

// logins is a bucket of its own, which viewers cannot read and backups leave out. Its values
// bypass [encode] and [decode], which could copy a token into a blob or a report of damage.
const logins bucket = "KEEL_LOGINS"

// LoginStream is the stream of the bucket that holds each [Login].
const LoginStream = "KV_" + string(logins)

// Login is what a browser login to an MCP server has granted, and what is needed to refresh it.
// The zero value means that there is none.
type Login struct {
	// ID differs for each login, and stays the same through refreshes.
	ID string `json:"id"`
	// Resource is a digest of the server's address. The tokens must go to no other.
	Resource string `json:"resource"`

	TokenURL     string `json:"token_url"`
	ClientID     string `json:"client_id"`
	ClientSecret string `json:"client_secret,omitempty"`
	// AuthStyle is an oauth2.AuthStyle.
	AuthStyle int `json:"auth_style,omitempty"`

	AccessToken  string `json:"access_token,omitempty"`
	RefreshToken string `json:"refresh_token,omitempty"`
	// Expiry is the access token's. It is zero if the issuer gave none.
	Expiry time.Time `json:"expiry,omitzero"`
}

// Login returns the login to an MCP server, and the revision for [Store.SaveLogin]. One that is
// missing or corrupt is the zero value, and no error.
func (s *Store) Login(ctx context.Context, server string) (Login, uint64, error) {
	msg, err := s.bus.Streams.Last(ctx, LoginStream, loginSubject(server))
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return Login{}, 0, nil
	}
	if err != nil {
		return Login{}, 0, err
	}
	var env envelope
	var login Login
	err = unmarshal(msg.Data, &env)
	if err == nil && env.Format > valueFormat {
		return Login{}, 0, fmt.Errorf("read %s: format %d was %w", msg.Subject, env.Format, bus.ErrNewerFormat)
	}
	if err == nil {
		err = unmarshal(env.Value, &login)
	}
	if err != nil {
		login = Login{} // Logging in again replaces it.
	}
	return login, msg.Seq, nil
}

// SaveLogin stores a login if the server's is still at revision, and otherwise returns
// [bus.ErrConflict]. The zero value logs out. The first login creates the bucket.
func (s *Store) SaveLogin(ctx context.Context, server string, login Login, revision uint64) error {
	if revision == 0 {
		if err := s.ensureLateBucket(ctx, logins, "The tokens of logins to MCP servers"); err != nil {
			return err
		}
	}
	packed, err := marshal(login)
	if err != nil {
		return err
	}
	data, err := marshal(envelope{Format: valueFormat, Value: packed})
	if err != nil {
		return err
	}
	_, err = s.bus.Streams.Swap(ctx, LoginStream, &nats.Msg{Subject: loginSubject(server), Data: data}, revision)
	return err
}

func loginSubject(server string) string { return logins.subject(naming.Escape(server)) }

// WithLoginLease calls work with the lease of a server's login, as [bus.Leases.With] does.
func (s *Store) WithLoginLease(ctx context.Context, server string, work func(context.Context)) error {
	return s.bus.Leases.With(ctx, "login-"+naming.Digest(server), work)
}
