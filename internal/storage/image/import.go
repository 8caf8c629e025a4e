package image

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
)

// Import stores the image at path under name. path is an OCI layout, a docker
// save archive or a plain root file system, as a folder or a tar file, which may
// be a pipe and may be compressed with gzip or zstd. If it holds several images,
// name picks one by its tag. progress may be nil.
func (s *Store) Import(ctx context.Context, path, name string, progress func(Progress)) (Info, error) {
	ref, err := parseReference(name)
	if err != nil {
		return Info{}, err
	}
	if ref.digest != "" {
		return Info{}, fmt.Errorf("%w %q: only a pull can store an image under a digest; use a tag", ErrName, name)
	}
	info, err := s.newConversion(ref, progress).importPath(ctx, path)
	if err != nil {
		return Info{}, fmt.Errorf("import %q: %w", path, printableError{err})
	}
	return info, nil
}

func (c *conversion) importPath(ctx context.Context, path string) (Info, error) {
	f, err := openSource(ctx, path)
	if err != nil {
		return Info{}, err
	}
	defer f.Close()
	stat, err := f.Stat()
	if err != nil {
		return Info{}, err
	}
	if stat.IsDir() {
		return c.importFolder(ctx, path)
	}
	// Closing is what ends a read from a silent pipe.
	defer context.AfterFunc(ctx, func() { f.Close() })()
	info, err := c.importTar(ctx, f, stat.Size())
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	return info, err
}

// openSource opens path, and waits for a named pipe's writer only as long as ctx
// lasts, which a blocking open(2) cannot do.
func openSource(ctx context.Context, path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	conn, err := f.SyscallConn()
	if err == nil {
		defer context.AfterFunc(ctx, func() { f.Close() })()
		// A pipe that has never had a writer reads as empty, but does not poll as ready.
		err = conn.Read(func(fd uintptr) bool {
			ready, _ := retryEINTR(func() (int, error) { return unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0) })
			return ready != 0
		})
	}
	if err = cmp.Or(ctx.Err(), err); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (c *conversion) importFolder(ctx context.Context, path string) (Info, error) {
	root, err := os.OpenRoot(path)
	if err != nil {
		return Info{}, err
	}
	defer root.Close()
	p, err := planBundle(ctx, folderBundle(root), c.ref)
	if err == nil {
		return c.run(ctx, p)
	}
	if !errors.Is(err, errNoBundle) {
		return Info{}, err
	}
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		w.CloseWithError(tarFolder(w, root, c.store.dir))
	}()
	defer func() {
		r.Close()
		<-done
	}()
	return c.importTar(ctx, r, 0)
}

// importTar converts r as a plain root, since only the whole stream tells what it
// is. If it turns out to be an image archive, the unfinished disk serves as the
// copy from which its layers are read in order.
func (c *conversion) importTar(ctx context.Context, r io.Reader, size int64) (Info, error) {
	work, err := c.store.claimWork(ctx, rand.Text(), nil)
	if err != nil {
		return Info{}, err
	}
	defer work.release()
	f, err := work.createDisk()
	if err != nil {
		return Info{}, err
	}
	defer f.Close()
	t := newTree(erofs.NewWriter(f), &c.budget)
	diffID, err := unpack(ctx, t, c.watch(ctx, r, &Progress{Total: size}), plainTar)
	if err != nil {
		return Info{}, err
	}
	p, err := planBundle(ctx, treeBundle(t), c.ref)
	if err == nil {
		c.spooled = true
		c.budget.stream, c.budget.content = 0, 0
		return c.run(ctx, p)
	}
	if !errors.Is(err, errNoBundle) {
		return Info{}, err
	}
	if len(t.root.Children) == 0 {
		return Info{}, errors.New("it holds no files")
	}
	if err := finishDisk(t, f); err != nil {
		return Info{}, err
	}
	return c.store.commit(ctx, work, Info{Name: c.ref.String(), Digest: diffID, DiskID: diskID(plainTar, []string{diffID})})
}

// folderBundle opens nothing outside root, whatever the links in it say.
func folderBundle(root *os.Root) bundle {
	return func(name string) (io.ReadCloser, int64, error) {
		// Looking first keeps a device or a fifo from being opened.
		stat, err := root.Stat(name)
		if err != nil {
			return nil, 0, err
		}
		if !stat.Mode().IsRegular() {
			return nil, 0, notAFile(name)
		}
		f, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
		return f, stat.Size(), err
	}
}

func treeBundle(t *tree) bundle {
	return func(name string) (io.ReadCloser, int64, error) {
		steps, err := t.resolve(name)
		if err != nil {
			return nil, 0, err
		}
		node := last(steps)
		if node == nil || node.Mode&unix.S_IFMT != unix.S_IFREG {
			return nil, 0, notAFile(name)
		}
		r, err := t.disk.ReadData(node.Data)
		if err != nil {
			return nil, 0, err
		}
		return io.NopCloser(r), r.Size(), nil
	}
}

func notAFile(name string) error { return fmt.Errorf("%.200q: %w", name, fs.ErrNotExist) }
