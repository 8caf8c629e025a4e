package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// Import stores the image at path under name. path is an OCI layout, a docker
// save archive or a plain root file system, as a folder or a tar file, which may
// be a pipe and may be compressed with gzip or zstd. If it holds several images,
// name picks one by its tag. progress may be nil.
func (s *Store) Import(ctx context.Context, path, name string, progress func(Progress)) (Info, error) {
	info, err := s.importPath(ctx, path, name, progress)
	if err != nil && !errors.Is(err, ErrName) {
		err = fmt.Errorf("import %q: %w", path, printableError{err})
	}
	return info, err
}

// ImportStream is Import of a tar stream. It returns only once it has stopped reading.
func (s *Store) ImportStream(ctx context.Context, stream io.Reader, name string) (Info, error) {
	j, err := s.newImport(name, nil)
	if err != nil {
		return Info{}, err
	}
	j.writeTar = func(w io.Writer) error {
		_, err := io.Copy(w, stream)
		return err
	}
	info, err := j.run(ctx, order{Source: fromTar})
	if err != nil {
		err = printableError{err}
	}
	return info, err
}

func (s *Store) newImport(name string, progress func(Progress)) (*job, error) {
	ref, err := parseReference(name)
	if err != nil {
		return nil, err
	}
	if ref.digest != "" {
		return nil, fmt.Errorf("%w %q: only a pull can store an image under a digest; use a tag", ErrName, name)
	}
	return s.newJob(ref, progress), nil
}

func (s *Store) importPath(ctx context.Context, path, name string, progress func(Progress)) (Info, error) {
	j, err := s.newImport(name, progress)
	if err != nil {
		return Info{}, err
	}
	if j.tar, err = openSource(ctx, path); err != nil {
		return Info{}, err
	}
	defer j.tar.Close()
	stat, err := j.tar.Stat()
	if err != nil {
		return Info{}, err
	}
	if !stat.IsDir() {
		return j.run(ctx, order{Source: fromTar, Size: stat.Size()})
	}
	if j.folder, err = os.OpenRoot(path); err != nil {
		return Info{}, err
	}
	defer j.folder.Close()
	store, err := os.Stat(s.dir)
	if err != nil {
		return Info{}, err
	}
	j.writeTar = func(w io.Writer) error { return TarFolder(w, j.folder, store) }
	return j.run(ctx, order{Source: fromFolder})
}

func (c *conversion) importFolder(ctx context.Context) (Info, error) {
	p, err := planBundle(ctx, func(name string) (io.ReadCloser, int64, error) {
		size, files, err := openMember.Exchange(ctx, c.store, name, 1)
		if err != nil {
			return nil, 0, err
		}
		return files[0], size, nil
	}, c.ref)
	if errors.Is(err, errNoBundle) {
		return c.importTar(ctx)
	}
	if err != nil {
		return Info{}, err
	}
	return c.run(ctx, p)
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

// importTar converts r as a plain root, since only the whole stream tells what it
// is. If it turns out to be an image archive, the unfinished disk serves as the
// copy from which its layers are read in order.
func (c *conversion) importTar(ctx context.Context) (Info, error) {
	r, done, err := c.openTar(ctx)
	if err != nil {
		return Info{}, err
	}
	defer done()
	t, f, err := c.startTree(ctx, 0)
	if err != nil {
		return Info{}, err
	}
	defer f.Close()
	diffID, err := unpack(ctx, t, c.watch(ctx, r, &Progress{Total: c.Size}), plainTar)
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
	return Info{Digest: diffID}, c.keep(ctx, t, f, newLayer{layerID{Kind: plainTar, DiffIDs: []string{diffID}}, c.budget.used()})
}

func (c *conversion) openTar(ctx context.Context) (r *os.File, done func(), err error) {
	_, files, err := openTar.Exchange(ctx, c.store, calls.None{}, 1)
	if err != nil {
		return nil, nil, err
	}
	r = files[0]
	// Closing is what ends a read from a silent pipe.
	stop := context.AfterFunc(ctx, func() { r.Close() })
	return r, func() { stop(); r.Close() }, nil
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
