package tree

import (
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strconv"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// openFolder saves walking from the root for each of a folder's entries.
type openFolder struct {
	name string
	root *os.Root
	file *os.File
}

func (f *openFolder) close() {
	if f.root != nil {
		_, _ = f.root.Close(), f.file.Close() // nothing was written through them
	}
}

// enter returns a folder under the root, good until the next call.
func (u *unpacker) enter(name string) (*openFolder, error) {
	if u.current.name == name {
		return &u.current, nil
	}
	root, err := u.root.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	file, err := root.Open(".")
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	u.current.close()
	u.current = openFolder{name, root, file}
	return &u.current, nil
}

func (u *unpacker) folder(e *protocol.Entry) error {
	parent, err := u.enter(path.Dir(string(e.Name)))
	if err != nil {
		return err
	}
	name := path.Base(string(e.Name))
	if err := parent.root.Mkdir(name, 0o700); err != nil {
		if info, missing := parent.root.Lstat(name); missing != nil || !info.IsDir() {
			return err
		}
	}
	u.folders = append(u.folders, e)
	return nil
}

func (u *unpacker) finishFolder(e *protocol.Entry) error {
	folder, err := u.enter(string(e.Name))
	if err != nil {
		return err
	}
	if err := u.setOwner(folder, "."); err != nil {
		return err
	}
	if err := folder.setTime(".", e); err != nil {
		return err
	}
	return folder.root.Chmod(".", e.Mode&u.Modes)
}

func (u *unpacker) symlink(e *protocol.Entry) error {
	return u.replace(string(e.Name), func(folder *openFolder, temporary string) error {
		if err := folder.root.Symlink(string(e.Target), temporary); err != nil {
			return err
		}
		if err := u.setOwner(folder, temporary); err != nil {
			return err
		}
		return folder.setTime(temporary, e)
	})
}

func (u *unpacker) file(e *protocol.Entry) error {
	return u.replace(string(e.Name), func(folder *openFolder, temporary string) error {
		f, err := folder.root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := u.content(f); err != nil {
			return err
		}
		// The owner goes before the mode, since a change of owner clears setuid.
		if err := u.setOwner(folder, temporary); err != nil {
			return err
		}
		if err := f.Chmod(e.Mode & u.Modes); err != nil {
			return err
		}
		if err := f.Close(); err != nil {
			return err
		}
		return folder.setTime(temporary, e)
	})
}

func (u *unpacker) content(f *os.File) error {
	b := protocol.NewBuffer()
	defer b.Free()
	for body := u.conn.Body(); ; {
		n, err := body.Read(b[:])
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		if err := u.charge(int64(n)); err != nil {
			return err
		}
		if _, err := f.Write(b[:n]); err != nil {
			return err
		}
	}
}

// replace has create make a file beside name, and renames it into place.
func (u *unpacker) replace(name string, create func(folder *openFolder, temporary string) error) error {
	folder, err := u.enter(path.Dir(name))
	if err != nil {
		return err
	}
	temporary := ".bulkhead-" + strconv.FormatUint(rand.Uint64(), 36)
	if err = create(folder, temporary); err == nil {
		err = folder.root.Rename(temporary, path.Base(name))
		if errors.Is(err, fs.ErrExist) {
			err = syscall.EISDIR // which is all that a rename does not replace
		}
	}
	if err != nil {
		_ = folder.root.Remove(temporary) // it may not have been made
	}
	return err
}

func (u *unpacker) setOwner(folder *openFolder, name string) error {
	if u.UID < 0 {
		return nil
	}
	return folder.root.Lchown(name, u.UID, u.GID)
}

// nanoOf keeps clear of the larger numbers, which have special meanings.
func nanoOf(e *protocol.Entry) int64 { return min(max(e.Nano, 0), 999_999_999) }
