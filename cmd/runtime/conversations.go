package main

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/keel-agents/keel/internal/naming"
)

// conversation is the record by which a later chat finds a session: which store has it, since a folder
// may have several, and whether it is the latest. It cannot be in a store, which only one process can open.
type conversation struct {
	Agent   string `json:"agent"`
	Session string `json:"session"`
	// Folder is the absolute path that the chat worked in.
	Folder string `json:"folder"`
	// Store is the number of a chat's own store, or 0 for the main one.
	Store int `json:"store,omitempty"`
	// Used is when it last had a prompt.
	Used time.Time `json:"used"`
}

// conversations is a folder with a file for each.
type conversations string

func (dir conversations) path(agent, session string) string {
	return filepath.Join(string(dir), naming.Digest(agent, session)+".json")
}

// save replaces the file in one step, so that another chat reads all of it or none.
func (dir conversations) save(c conversation) error {
	c.Used = time.Now()
	data, err := json.Marshal(c)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return err
	}
	path := dir.path(c.Agent, c.Session)
	if err := os.WriteFile(path+".tmp", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".tmp", path)
}

// find returns the record of a session, and whether there is one.
func (dir conversations) find(agent, session string) (conversation, bool) {
	return readConversation(dir.path(agent, session))
}

// latest returns the last conversation that an agent had in a folder. Its Session is "" if there is none.
func (dir conversations) latest(agent, folder string) (latest conversation, err error) {
	entries, err := os.ReadDir(string(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return latest, nil
	}
	for _, entry := range entries {
		c, ok := readConversation(filepath.Join(string(dir), entry.Name()))
		if ok && c.Agent == agent && c.Folder == folder && c.Used.After(latest.Used) {
			latest = c
		}
	}
	return latest, err
}

func readConversation(path string) (c conversation, ok bool) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &c)
	}
	return c, err == nil
}
