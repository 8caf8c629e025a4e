// Package wholefile writes files that are whole, or not there.
package wholefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Existing says what becomes of a file that has the name already.
type Existing int

// The choices.
const (
	Replace Existing = iota
	// Refuse gives an error that wraps [fs.ErrExist].
	Refuse
	// Keep leaves it, as when another process was first.
	Keep
)

// File says how to write one. Only Path is required.
type File struct {
	Path     string
	Existing Existing
	// Mode defaults to 0600.
	Mode fs.FileMode
	// Temporary is its name until it is whole, on the same file system. The default is
	// beside it, and starts with [Prefix].
	Temporary string
	// Volatile skips the syncs, for a file that need not outlast the host.
	Volatile bool
}

// Prefix starts the name of what a crash can leave behind.
const Prefix = ".new"

// Write writes data.
func (f File) Write(data []byte) error {
	return f.Fill(func(out *os.File) error {
		_, err := out.Write(data)
		return err
	})
}

// Fill has fill write the file, which is open for reading too.
func (f File) Fill(fill func(*os.File) error) error {
	out, err := f.create()
	if err != nil {
		return err
	}
	err = fill(out)
	if err == nil && f.Mode != 0 {
		err = out.Chmod(f.Mode)
	}
	if err == nil && !f.Volatile {
		err = out.Sync()
	}
	err = errors.Join(err, out.Close())
	if err == nil {
		err = f.place(out.Name())
	}
	if err != nil || f.Existing != Replace {
		_ = os.Remove(out.Name()) // it is harmless if it stays
	}
	if err != nil || f.Volatile {
		return err
	}
	return SyncFolder(filepath.Dir(f.Path))
}

func (f File) create() (*os.File, error) {
	if f.Temporary == "" {
		return os.CreateTemp(filepath.Dir(f.Path), Prefix)
	}
	return os.OpenFile(f.Temporary, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
}

func (f File) place(temporary string) error {
	if f.Existing == Replace {
		return os.Rename(temporary, f.Path)
	}
	err := os.Link(temporary, f.Path)
	if f.Existing == Keep && errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

// SyncFolder makes the names in a folder durable.
func SyncFolder(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
