package config

import "regexp"

var (
	// secretKey matches the keys whose values are secret.
	secretKey = regexp.MustCompile(`\.(api_key|secret)$|\.(headers|env)\.`)
	// onlyVariable is a value that the environment gives whole, as in "Bearer ${TOKEN}". A default is written out.
	onlyVariable = regexp.MustCompile(`^(\w+ )?\$\{(env:)?\w+(:-)?\}$`)
	// inlineSecret is a password in a URL, or a key in a query or an argument, under any key of a connection.
	inlineSecret = regexp.MustCompile(`(?i)://[^/\s@$]+(@|:[^/\s@$]+@)|(key|token|secret|password)(=[^$]|$)`)
	// commentedSecret is a key that was put aside with a #.
	commentedSecret = regexp.MustCompile(`#.*\b(api_key|secret): *["']?[^$"'\s]`)
)

// spellsSecret reports whether a value, as it is written under a key, gives a secret away.
func spellsSecret(key, value string) bool {
	if secretKey.MatchString(key) {
		return value != "" && !onlyVariable.MatchString(value)
	}
	return connectionKey.MatchString(key) && inlineSecret.MatchString(value)
}
