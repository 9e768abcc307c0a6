package config

import (
	"fmt"
	"os"
	"strings"
	"unicode"

	"github.com/keel-agents/keel/internal/text"
)

// maxKeyFile is ample for a signed token.
const maxKeyFile = 64 << 10

// KeyFiles returns the absolute path of each provider's api_key_file, which agents must be kept from.
func (c Config) KeyFiles() (paths []string) {
	for _, entry := range sorted(c.File.Providers) {
		if path := c.keyFile(entry); path != "" {
			paths = append(paths, path)
		}
	}
	return paths
}

// keyFile returns "" for an entry that has none.
func (c Config) keyFile(entry Provider) string {
	path := strings.TrimSpace(entry.APIKeyFile)
	if path == "" {
		return ""
	}
	return c.fromConfigDir(path)
}

// readKey returns the key that a file holds now, less white space around it. An error
// never quotes the content.
func readKey(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	// Reading a pipe or a device could block for ever.
	if !info.Mode().IsRegular() || info.Size() > maxKeyFile {
		return "", fmt.Errorf("%s is not a regular file of at most %d KiB", path, maxKeyFile>>10)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	content, err := text.Decode(data)
	key := strings.TrimSpace(content)
	if err != nil || key == "" || strings.ContainsFunc(key, unicode.IsControl) {
		return "", fmt.Errorf("%s must hold the key alone, as one line of text", path)
	}
	return key, nil
}
