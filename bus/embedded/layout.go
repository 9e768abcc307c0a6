package embedded

import (
	"io/fs"
	"os"
	"path/filepath"

	"github.com/nats-io/nats-server/v2/server"
)

// The server's names for its folders, which it does not export.
const (
	// streamsDir is in the account's folder, and the others are in a stream's.
	streamsDir   = "streams"
	blocksDir    = "msgs"
	consumersDir = "obs"
	batchesDir   = "batches"
)

// dataPath returns the server's folder in a store. The server takes each entry of it for an account.
func dataPath(store string) string { return filepath.Join(store, server.JetStreamStoreDir) }

// accountPath returns the folder of the only account. Keel's scratch files go there.
func accountPath(store string) string {
	return filepath.Join(dataPath(store), server.DEFAULT_GLOBAL_ACCOUNT)
}

func streamsPath(store string) string { return filepath.Join(accountPath(store), streamsDir) }

// subdirs returns the paths of the folders in a folder. One that is missing has none.
func subdirs(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() == fs.ModeDir {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}
