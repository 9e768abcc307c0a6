package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/spf13/pflag"
)

// FromEnv sets each flag that was not given from its twin: --data from KEEL_DATA.
func FromEnv(flags *pflag.FlagSet, getenv func(string) string) error {
	var errs []error
	flags.VisitAll(func(f *pflag.Flag) {
		name := "KEEL_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := getenv(name); value != "" && !f.Changed && f.Name != "help" && f.Name != "version" {
			if err := flags.Set(f.Name, value); err != nil {
				errs = append(errs, Usage(fmt.Errorf("%s: %w", name, err)))
			}
		}
	})
	return errors.Join(errs...)
}

// Credentials is how a command proves itself to NATS. The flags are those of the nats CLI.
type Credentials struct {
	Token string

	user, password, creds, nkey string
	tlsCert, tlsKey, tlsCA      string
	tlsFirst                    bool
	inboxPrefix                 string
}

// Register adds the flags.
func (c *Credentials) Register(flags *pflag.FlagSet) {
	flags.StringVar(&c.Token, "token", "", "NATS token")
	flags.StringVar(&c.user, "user", "", "NATS user name")
	flags.StringVar(&c.password, "password", "", "NATS password")
	flags.StringVar(&c.creds, "creds", "", "NATS credentials `file`")
	flags.StringVar(&c.nkey, "nkey", "", "NATS nkey seed `file`")
	flags.StringVar(&c.tlsCert, "tlscert", "", "TLS client certificate `file`")
	flags.StringVar(&c.tlsKey, "tlskey", "", "TLS client key `file`")
	flags.StringVar(&c.tlsCA, "tlsca", "", "TLS certificate authority `file`")
	flags.BoolVar(&c.tlsFirst, "tlsfirst", false, "begin with the TLS handshake")
	flags.StringVar(&c.inboxPrefix, "inbox-prefix", "", "the `subject` that replies arrive under (default _INBOX)")
}

// Options returns the connection options that the flags ask for.
func (c *Credentials) Options() ([]nats.Option, error) {
	options := []nats.Option{nats.Token(c.Token), nats.UserInfo(c.user, c.password)}
	if c.creds != "" {
		options = append(options, nats.UserCredentials(c.creds))
	}
	if c.nkey != "" {
		option, err := nats.NkeyOptionFromSeed(c.nkey)
		if err != nil {
			return nil, fmt.Errorf("--nkey: %w", err)
		}
		options = append(options, option)
	}
	if c.tlsCert != "" || c.tlsKey != "" {
		options = append(options, nats.ClientCert(c.tlsCert, c.tlsKey))
	}
	if c.tlsCA != "" {
		options = append(options, nats.RootCAs(c.tlsCA))
	}
	if c.tlsFirst {
		options = append(options, nats.TLSHandshakeFirst())
	}
	if c.inboxPrefix != "" {
		options = append(options, nats.CustomInboxPrefix(c.inboxPrefix))
	}
	return options, nil
}
