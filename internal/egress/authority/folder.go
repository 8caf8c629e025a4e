package authority

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const ownFile = "ca.json"

// Folder keeps a host's own authority, and those that its guests have brought. It is safe
// for concurrent use.
type Folder struct {
	// Path is made when it is first needed.
	Path string
	// User owns the files. Nil is the caller.
	User *account.User

	own atomic.Pointer[Authority]
}

// Own returns the host's own authority, which it makes if need be.
func (f *Folder) Own() (*Authority, error) {
	if own := f.own.Load(); own != nil {
		return own, nil
	}
	own, err := f.read(ownFile)
	if errors.Is(err, fs.ErrNotExist) {
		if err := f.makeOwn(); err != nil {
			return nil, fmt.Errorf("make the certificate authority: %w", err)
		}
		own, err = f.read(ownFile)
	}
	if err == nil {
		f.own.Store(own)
	}
	return own, err
}

func (f *Folder) makeOwn() error {
	made, err := New()
	if err != nil {
		return err
	}
	return f.write(ownFile, made)
}

// Find returns the authority of that ID, or [api.ErrNotFound].
func (f *Folder) Find(id string) (*Authority, error) {
	own, err := f.Own()
	if err != nil || id == own.ID() {
		return own, err
	}
	if _, err := hex.DecodeString(id); err != nil {
		return nil, api.ErrNotFound
	}
	found, err := f.read("ca-" + id + ".json")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, api.ErrNotFound
	}
	return found, err
}

// Import keeps another host's authority.
func (f *Folder) Import(stored []byte) (*Authority, error) {
	a, err := Parse(stored)
	if err != nil {
		return nil, fmt.Errorf("another host's certificate authority %w", err)
	}
	return a, f.write("ca-"+a.ID()+".json", a)
}

func (f *Folder) read(name string) (*Authority, error) {
	defer f.User.Act()()
	file, err := os.Open(filepath.Join(f.Path, name))
	if err != nil {
		return nil, fmt.Errorf("open the certificate authority: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxAuthorityBytes))
	if err != nil {
		return nil, fmt.Errorf("read the certificate authority: %w", err)
	}
	a, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s %w", file.Name(), err)
	}
	return a, nil
}

// write leaves the authority of a process that was first.
func (f *Folder) write(name string, a *Authority) error {
	defer f.User.Act()()
	if err := os.MkdirAll(f.Path, 0o700); err != nil {
		return err
	}
	return wholefile.File{Path: filepath.Join(f.Path, name), Existing: wholefile.Keep}.Write(a.stored)
}
