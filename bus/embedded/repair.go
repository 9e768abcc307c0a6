package embedded

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/minio/highwayhash"
	"github.com/nats-io/nats-server/v2/server"
)

// repair cleans up after a kill or a power cut, where the server does not. The caller must hold the lock.
func repair(dir string) error {
	removeSharedMemory(dir)
	var errs []error
	// The server would take a probe that was left here, its own or the first release's, for an account that has failed.
	entries, _ := os.ReadDir(dataPath(dir))
	for _, entry := range entries {
		if name := entry.Name(); name == probeFile || strings.HasPrefix(name, "_test_") {
			errs = append(errs, os.Remove(filepath.Join(dataPath(dir), name)))
		}
	}
	for _, stream := range subdirs(streamsPath(dir)) {
		name := filepath.Base(stream)
		// None of a staged batch was acknowledged, and every prefix of one is valid. The first release made this a link.
		errs = append(errs, os.RemoveAll(filepath.Join(stream, batchesDir)), repairChecksum(stream, name))
		for _, consumer := range subdirs(filepath.Join(stream, consumersDir)) {
			errs = append(errs, repairChecksum(consumer, name+"/"+filepath.Base(consumer)))
		}
	}
	return errors.Join(errs...)
}

// repairChecksum finishes a write of a stream's or consumer's config. The server replaces the config
// and then its checksum, and after a stop between the two it would skip that stream for good.
func repairChecksum(dir, name string) error {
	configPath, sumPath := filepath.Join(dir, server.JetStreamMetaFile), filepath.Join(dir, server.JetStreamMetaFileSum)
	config, err := os.ReadFile(configPath)
	if err == nil && len(config) == 0 {
		return os.Remove(configPath) // Only its name was flushed, so the creation was never acknowledged.
	}
	if err != nil || !json.Valid(config) {
		return unlessGone(err)
	}
	key := sha256.Sum256([]byte(name))
	hash, err := highwayhash.New64(key[:])
	if err != nil {
		return err
	}
	_, _ = hash.Write(config)
	want := hex.EncodeToString(hash.Sum(nil))
	if sum, _ := os.ReadFile(sumPath); string(sum) == want {
		return nil
	}
	// A checksum that was written after its config shows damage, which must not be hidden.
	sum, err := os.Stat(sumPath)
	if err == nil && sum.Size() > 0 && !modifiedSince(configPath, sum.ModTime()) {
		return nil
	}
	return os.WriteFile(sumPath, []byte(want), 0o600)
}
