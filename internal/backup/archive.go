package backup

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/keel-agents/keel/bus"
)

// Archive is a backup that has been read through, and found whole.
type Archive struct {
	files    fs.FS
	manifest manifest
}

// Open checks an archive against its checksums and its manifest.
func Open(r io.ReaderAt, size int64) (*Archive, error) {
	files, err := zip.NewReader(r, size)
	if err != nil {
		return nil, errors.New("it is not an archive of kctl backup's, or is cut short")
	}
	a := &Archive{files: files}
	raw, err := fs.ReadFile(files, manifestName)
	if err == nil {
		err = json.Unmarshal(raw, &a.manifest)
	}
	switch {
	case a.manifest.Format > archiveFormat: // Whether or not the rest could be read.
		return nil, fmt.Errorf("it has format %d, which was %w", a.manifest.Format, bus.ErrNewerFormat)
	case err != nil:
		return nil, fmt.Errorf("it is not an archive of kctl backup's, or is damaged: %w", err)
	case len(a.manifest.Streams) == 0:
		return nil, errors.New("it holds no streams")
	}
	for _, s := range a.manifest.Streams {
		name := s.Config.Name
		if !bus.IsKeels(name) {
			return nil, fmt.Errorf("it holds the stream %q, which is not Keel's", name)
		}
		if err := bus.CheckFormatMark(s.Config.Metadata[bus.FormatKey]); err != nil {
			return nil, err
		}
		if err = a.read(name+snapshotEntry, discard); err == nil && replacesValues(s.Config) {
			err = a.read(name+laterEntry, discard)
		}
		if err != nil {
			return nil, fmt.Errorf("its copy of %s is damaged: %w", name, err)
		}
	}
	if err := a.read(turnsEntry, discard); err != nil {
		return nil, fmt.Errorf("its copy of the latest turns is damaged: %w", err)
	}
	return a, nil
}

// Summary says what the archive holds.
func (a *Archive) Summary() Summary { return a.manifest.summary() }

func (a *Archive) read(entry string, use func(io.Reader) error) error {
	f, err := a.files.Open(entry)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

func discard(r io.Reader) error {
	_, err := io.Copy(io.Discard, r)
	return err
}
