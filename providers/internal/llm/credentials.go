package llm

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/keel-agents/keel/providers"
)

// credentials is the key, the headers and the query of an endpoint.
type credentials struct {
	fixedKey string
	// rotating, if set, gives the key in place of fixedKey.
	rotating func() (string, error)
	headers  map[string]string
	query    string

	mu sync.Mutex
	// recent is the latest rotating keys: an error may quote one that has since been replaced.
	recent []string
}

const maxRecentKeys = 8

func newCredentials(endpoint providers.Endpoint, query string) *credentials {
	c := &credentials{fixedKey: strings.TrimSpace(endpoint.APIKey), rotating: endpoint.APIKeyFunc, headers: map[string]string{}, query: query}
	for name, value := range endpoint.Headers {
		c.headers[name] = strings.TrimSpace(value)
	}
	return c
}

var (
	headerName = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")
	// transportHeaders belong to net/http, which would drop them or be misled by them.
	transportHeaders = []string{"Host", "Content-Length", "Transfer-Encoding", "Connection", "Accept-Encoding"}
)

// check reports the first mistake, and quotes no value.
func (c *credentials) check() error {
	switch {
	case strings.ContainsFunc(c.fixedKey, unicode.IsControl):
		return errors.New("api_key holds a line break or another control character")
	case c.fixedKey != "" && c.rotating != nil:
		return errors.New("APIKey and APIKeyFunc cannot both be set")
	}
	seen := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(c.headers)) {
		canonical := http.CanonicalHeaderKey(name)
		switch {
		case !headerName.MatchString(name):
			return errors.New("headers: a name has a space, a colon or another character that HTTP does not allow")
		case slices.Contains(transportHeaders, canonical):
			return fmt.Errorf("headers: %s cannot be set; remove it", name)
		case seen[canonical]:
			return fmt.Errorf("headers: %s is set twice, in different letter cases", name)
		case strings.ContainsFunc(c.headers[name], unicode.IsControl):
			return fmt.Errorf("headers: the value of %s holds a line break or another control character", name)
		}
		seen[canonical] = true
	}
	return nil
}

// key returns the key as it is now, which is empty for a server that wants none.
func (c *credentials) key() (string, error) {
	if c.rotating == nil {
		return c.fixedKey, nil
	}
	key, err := c.rotating()
	if err != nil {
		// It is transient, since a file is missing or empty for a moment while it is rewritten.
		return "", Unavailable("cannot read the key: %v (check providers.<name>.api_key_file)", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.recent, key) {
		c.recent = append(c.recent[max(len(c.recent)+1-maxRecentKeys, 0):], key)
	}
	return key, nil
}

// authorize sets a key, in place of any that an SDK set, and then the endpoint's headers and query.
func (c *credentials) authorize(req *http.Request, protocol, key string) {
	req.URL.RawQuery = strings.Trim(req.URL.RawQuery+"&"+c.query, "&")
	header := req.Header
	name, value := "Authorization", "Bearer "+key
	if protocol == "gemini" {
		name, value = "X-Goog-Api-Key", key
	}
	header.Del(name)
	if key != "" {
		header.Set(name, value)
	}
	for name, value := range c.headers {
		// This one is a list, and an option may depend on what the provider has put in it.
		if own := header.Get(name); own != "" && strings.EqualFold(name, "Anthropic-Beta") {
			value = own + "," + value
		}
		header.Set(name, value)
	}
}

// advice says where to look when the service refuses the credentials.
func (c *credentials) advice() string {
	switch {
	case c.rotating != nil:
		return "check the API key in the file of providers.<name>.api_key_file"
	case c.fixedKey != "":
		return "check the API key in providers.<name>.api_key"
	case len(c.headers) > 0:
		return "check providers.<name>.headers, or set providers.<name>.api_key"
	}
	return "no API key was sent: set providers.<name>.api_key"
}

const redacted = "[redacted]"

// redact removes the keys, and the values of the headers and the query, from a message.
func (c *credentials) redact(message string) string {
	c.mu.Lock()
	secrets := append(slices.Clone(c.recent), c.fixedKey)
	c.mu.Unlock()
	for _, value := range c.headers {
		_, token, _ := strings.Cut(value, " ") // what follows Bearer or Basic
		secrets = append(secrets, value, token)
	}
	query, _ := url.ParseQuery(c.query) // It returns all that is well formed.
	for _, values := range query {
		secrets = append(secrets, values...)
	}
	// The longest goes first, since it may hold another.
	slices.SortFunc(secrets, func(a, b string) int { return len(b) - len(a) })
	const shortestRealKey = 8
	for _, secret := range secrets {
		switch {
		case len(secret) >= shortestRealKey:
			message = strings.ReplaceAll(message, secret, redacted)
		case secret != "":
			// A placeholder such as "x" would otherwise be cut out of every word.
			word := regexp.MustCompile(`(^|\W)` + regexp.QuoteMeta(strings.ToValidUTF8(secret, "")) + `($|\W)`)
			message = word.ReplaceAllString(message, "${1}"+redacted+"${2}")
		}
	}
	return message
}
