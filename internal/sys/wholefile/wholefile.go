// Package wholefile writes small private files that are whole and durable, or not there.
package wholefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Write has place, such as os.Link or os.Rename, give a synced file of data the name path.
func Write(path string, data []byte, place func(from, to string) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	f, err := os.CreateTemp(dir.Name(), ".new")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := place(f.Name(), path); err != nil {
		return err
	}
	return dir.Sync()
}

// FirstWins is a place for Write that leaves a file that another process has made.
func FirstWins(from, to string) error {
	if err := os.Link(from, to); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
