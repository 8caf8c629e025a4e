package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
)

// folder keeps each object as a file. It is opened anew for each call, as an
// [os.Root], so that no link in it leads elsewhere on the host.
type folder struct {
	name string
	// reached is set in a process that is about to give up root.
	reached *account.Folder
}

func (f *folder) handOver(u account.User) (err error) {
	if err := f.prepare(); err != nil {
		return err
	}
	entries := []string{identityKey, probeKey, checkKey, sealedKey, sharedDir, sandboxesDir, logsDir, layersDir, condemnedDir, uploadsDir, partialDir}
	entries = append(entries, checkpointsDir, catalogDir)
	if err := account.HandOver(f.name, u, entries); err != nil {
		return err
	}
	f.reached, err = account.Reach(f.name, &u)
	return err
}

// with acts as the folder's user, since another host's daemon may have been given it.
func (f *folder) with(ctx context.Context, use func(*os.Root) error) (err error) {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	defer account.Root.Act()()
	place := f.reached
	if place == nil {
		if place, err = account.OpenFolder(f.name); err != nil {
			return err
		}
		defer place.Close()
	}
	defer place.User.Act()()
	root, err := os.OpenRoot(place.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %w", errAbsent, err)
	}
	if err != nil {
		return err
	}
	defer root.Close()
	return use(root)
}

func (f *folder) get(ctx context.Context, key string, offset int64) (r io.ReadCloser, err error) {
	err = f.with(ctx, func(root *os.Root) error {
		// Opening a FIFO would wait, and opening a device can act on it.
		if err := checkRegular(root, key); err != nil {
			return err
		}
		file, err := root.OpenFile(key, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
		if errors.Is(err, fs.ErrNotExist) {
			return errAbsent
		}
		if err == nil {
			r = struct {
				io.Reader
				io.Closer
			}{interruptible{ctx, io.NewSectionReader(file, offset, math.MaxInt64-offset)}, file}
		}
		return err
	})
	return r, err
}

func checkRegular(root *os.Root, key string) error {
	info, err := root.Lstat(key)
	if errors.Is(err, fs.ErrNotExist) {
		return errAbsent
	}
	if err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is %w: it is not a regular file", key, store.ErrCorrupt)
	}
	return err
}

func (f *folder) has(ctx context.Context, key string) (bool, error) {
	// An NFS client may answer a stat from its cache, but not an open.
	r, err := f.get(ctx, key, 0)
	if errors.Is(err, errAbsent) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, r.Close()
}

func (f *folder) put(ctx context.Context, key string, data *io.SectionReader, ifAbsent bool) error {
	return f.with(ctx, func(root *os.Root) error {
		if err := root.MkdirAll(partialDir, 0o700); err != nil {
			return err
		}
		temporary := path.Join(partialDir, store.NewID())
		file, err := root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		defer func() { _ = root.Remove(temporary) }() // or else Prune does
		if _, err = io.Copy(file, interruptible{ctx, data}); err == nil {
			err = file.Sync()
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return err
		}
		place := root.Rename
		if ifAbsent {
			place = root.Link // which is atomic on NFS too
		}
		// A removal of its last object takes a folder away.
		for range maxTries {
			if err = root.MkdirAll(path.Dir(key), 0o700); err == nil {
				if err = place(temporary, key); errors.Is(err, fs.ErrExist) {
					return errPresent
				}
			}
			if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrExist) {
				break
			}
		}
		for dir := key; err == nil && dir != "."; {
			dir = path.Dir(dir)
			err = syncFolder(root, dir)
		}
		return err
	})
}

func openFolder(root *os.Root, dir string) (*os.File, error) {
	return root.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
}

func syncFolder(root *os.Root, dir string) error {
	file, err := openFolder(root, dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // the object has been taken already
	}
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

func (f *folder) remove(ctx context.Context, key string) error {
	return f.with(ctx, func(root *os.Root) error {
		if err := root.Remove(key); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if dir := path.Dir(key); strings.Contains(dir, "/") && root.Remove(dir) == nil {
			return syncFolder(root, path.Dir(dir))
		}
		return syncFolder(root, path.Dir(key))
	})
}

func (f *folder) list(ctx context.Context, dir string, visit func(string, time.Time) error) error {
	return f.with(ctx, func(root *os.Root) error { return walk(ctx, root, dir, "", visit) })
}

// walk goes one folder down from top, which is as deep as keys go.
func walk(ctx context.Context, root *os.Root, top, below string, visit func(string, time.Time) error) error {
	dir, err := openFolder(root, path.Join(top, below))
	if err == nil {
		defer dir.Close()
	}
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(1024)
		for _, name := range names {
			info, err := root.Lstat(path.Join(top, below, name))
			switch {
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case errors.Is(err, fs.ErrNotExist):
				continue
			case err != nil:
			case info.IsDir() && below == "":
				err = walk(ctx, root, top, name, visit)
			default:
				err = visit(path.Join(below, name), info.ModTime())
			}
			if err != nil {
				return err
			}
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (f *folder) prepare() error {
	if f.reached != nil {
		return nil
	}
	return os.MkdirAll(f.name, 0o700)
}

func (f *folder) close() {
	if f.reached != nil {
		_ = f.reached.Close() // nothing is written through it
	}
}

// interruptible stops reading when ctx ends.
type interruptible struct {
	ctx context.Context
	io.Reader
}

func (r interruptible) Read(p []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	return r.Reader.Read(p)
}
