package main

import (
	"cmp"
	"os"

	"github.com/keel-agents/keel/internal/config"
)

// configPath finds the config as the runtime does, or returns "" if there is none.
func configPath(flag string) string {
	path := cmp.Or(flag, os.Getenv("KEEL_CONFIG"))
	if _, err := os.Stat(config.DefaultPath); path == "" && err == nil {
		return config.DefaultPath
	}
	return path
}
