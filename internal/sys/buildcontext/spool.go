package buildcontext

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// File is where a stream is kept. A write that fails, as for a quota, ends the stream.
type File interface {
	io.WriteCloser
	io.ReaderAt
}

// spool is a context that came as a stream. The content of all its files is in one.
type spool struct{ file File }

func newSpool(file File) *Context {
	c := newContext(spool{file})
	c.root.children = map[string]*node{}
	return c
}

func (spool) list(_ context.Context, _ *Context, folder *node) error {
	folder.children = map[string]*node{}
	return nil
}

func (s spool) open(file *node) (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(s.file, file.offset, file.size)), nil
}

func (s spool) Close() error {
	if s.file == nil {
		return nil
	}
	return s.file.Close()
}

// Receive reads a context from a tar stream, to its end. It takes over file, which is empty.
func Receive(stream io.Reader, file File) (*Context, error) {
	r := &receiver{Context: newSpool(file), out: bufio.NewWriterSize(file, 256<<10)}
	if err := r.receive(stream); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return r.Context, nil
}

type receiver struct {
	*Context
	out   *bufio.Writer
	bytes int64
}

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w context: %s", api.ErrInvalid, fmt.Sprintf(format, args...))
}

func (r *receiver) receive(stream io.Reader) error {
	archive := tar.NewReader(stream)
	for count := 0; count <= MaxEntries; count++ {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return r.finish(stream)
		} else if err != nil {
			return malformed("it is not a whole tar archive: %v", err)
		}
		if err := r.entry(header, archive); err != nil {
			return err
		}
	}
	return tooLarge(MaxEntries, "files")
}

// finish reads the padding that follows an archive.
func (r *receiver) finish(stream io.Reader) error {
	const maxPadding = 1 << 20
	if _, err := io.CopyN(io.Discard, stream, maxPadding); !errors.Is(err, io.EOF) {
		return malformed("it does not end where its tar archive does")
	}
	return r.out.Flush()
}

func (r *receiver) entry(h *tar.Header, content io.Reader) (err error) {
	if len(h.Name) > maxPath || len(h.Linkname) > maxPath {
		return malformed("the path or the link of %.100q has more than %d bytes", h.Name, maxPath)
	}
	name := path.Clean(h.Name)
	if path.IsAbs(name) || strings.HasPrefix(name+"/", "../") {
		return malformed("the entry %.200q lies outside it", h.Name)
	}
	// The name is cloned so as not to keep the whole path.
	n := &node{name: strings.Clone(path.Base(name)), mode: h.FileInfo().Mode() & keptModes &^ fs.ModeType, modified: h.ModTime}
	switch h.Typeflag {
	case tar.TypeDir:
		n.mode |= fs.ModeDir
	case tar.TypeSymlink:
		n.mode, n.target = fs.ModeSymlink|fs.ModePerm, strings.Clone(h.Linkname)
	case tar.TypeReg, tar.TypeGNUSparse:
		err = r.store(n, h.Size, content)
	case tar.TypeLink:
		err = r.share(n, h.Linkname)
	default:
		return nil
	}
	if err != nil || name == "." {
		return err
	}

	if n.parent, err = r.folder(path.Dir(name)); err != nil {
		return err
	}
	if old := n.parent.children[n.name]; old != nil && old.mode.IsDir() && n.mode.IsDir() {
		old.mode, old.modified = n.mode, n.modified
		return nil
	}
	return r.add(n)
}

func (r *receiver) store(n *node, size int64, content io.Reader) error {
	if size > MaxBytes-r.bytes {
		return tooLarge(MaxBytes, "bytes")
	}
	n.offset, n.size = r.bytes, size
	r.bytes += size
	_, err := io.Copy(r.out, content)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return malformed("it ends in the middle of %.200q", n.name)
	}
	return err
}

// share makes a hard link a file of its own, with the same content.
func (r *receiver) share(n *node, target string) error {
	first := r.root
	for name := range strings.SplitSeq(path.Clean(target), "/") {
		if first = first.children[name]; first == nil {
			break
		}
	}
	if first == nil || !first.mode.IsRegular() {
		return malformed("the hard link %.200q is not to an earlier file", n.name)
	}
	n.offset, n.size = first.offset, first.size
	return nil
}

// folder finds or makes a folder, by a path that passes through no link.
func (r *receiver) folder(name string) (*node, error) {
	at := r.root
	if name == "." {
		return at, nil
	}
	for base := range strings.SplitSeq(name, "/") {
		next := at.children[base]
		if next == nil {
			next = &node{parent: at, name: strings.Clone(base), mode: fs.ModeDir | 0o755, modified: time.Unix(0, 0)}
			if err := r.add(next); err != nil {
				return nil, err
			}
		}
		if !next.mode.IsDir() {
			return nil, malformed("%.200q holds entries, and is not a folder", name)
		}
		if next.children == nil {
			next.children = map[string]*node{}
		}
		at = next
	}
	return at, nil
}
