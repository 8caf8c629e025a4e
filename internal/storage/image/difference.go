package image

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// WriteLayer writes img.Layers[i] as an uncompressed OCI layer. Layers with the same ID give
// the same bytes, which are not those that the layer was made from.
func (s *Store) WriteLayer(ctx context.Context, img *Image, i int, w io.Writer) error {
	if i < 0 || i >= len(img.Layers) {
		return fmt.Errorf("%s has no layer %d", img.Name, i+1)
	}
	j := s.newJob(reference{}, nil)
	j.lent, j.output = img.files()[:i+1], w
	defer j.release()
	if _, err := j.convert(ctx, order{Source: toTar, Layers: i + 1}); err != nil {
		return fmt.Errorf("read layer %d of %s: %w", i+1, img.Name, printableError{err})
	}
	return nil
}

// difference writes what one disk has that the disk under it lacks, in order of name.
type difference struct {
	ctx          context.Context
	lower, upper *erofs.Reader // lower is nil for the first layer
	out          *tar.Writer
	buf          []byte

	// linked holds the old files that have gained a name. They are written again with all their
	// names, since an overlay cannot link to a file of another layer.
	linked    map[erofs.Address]bool
	firstName map[erofs.Address]string
	seen      map[erofs.Address]bool // folders, in this walk
	pending   []*tar.Header          // folders above, which are written once something in them is
}

// folderPair is a folder of the upper disk, and what the lower had in a folder of that path.
type folderPair struct {
	path     string // ends with a slash
	now, was *erofs.Inode
	has, had []erofs.Entry
	depth    int
}

func (c *conversion) writeTopLayer(ctx context.Context) (err error) {
	d := &difference{ctx: ctx, buf: make([]byte, readBufferSize), linked: map[erofs.Address]bool{}, firstName: map[erofs.Address]string{}}
	if d.upper, err = c.readDisk(ctx, c.Layers); err != nil {
		return err
	}
	var oldRoot *erofs.Entry
	if c.Layers > 1 {
		if d.lower, err = c.readDisk(ctx, c.Layers-1); err != nil {
			return err
		}
		oldRoot = &erofs.Entry{Address: d.lower.Root}
	}
	var files []*os.File
	if _, files, err = openOutput.Exchange(ctx, c.store, calls.None{}, 1); err != nil {
		return err
	}
	defer files[0].Close()
	buffered := bufio.NewWriterSize(files[0], readBufferSize)
	d.out = tar.NewWriter(buffered)

	walks := []func(*folderPair) error{d.findLinks, d.writeFolder}
	if d.lower == nil {
		walks = walks[1:]
	}
	for _, walk := range walks {
		d.seen = map[erofs.Address]bool{}
		root, err := d.open("./", d.upper.Root, oldRoot, 0)
		if err != nil {
			return err
		}
		if err := walk(root); err != nil {
			return err
		}
	}
	return errors.Join(d.out.Close(), buffered.Flush())
}

func (d *difference) open(path string, now erofs.Address, was *erofs.Entry, depth int) (f *folderPair, err error) {
	if d.seen[now] || depth > 2*maxDepth {
		return nil, erofs.ErrCorrupt
	}
	d.seen[now] = true
	f = &folderPair{path: path, depth: depth}
	if f.now, f.has, err = listFolder(d.upper, now); err == nil && was != nil {
		f.was, f.had, err = listFolder(d.lower, was.Address)
	}
	if err != nil {
		return nil, err
	}
	return f, d.ctx.Err()
}

func listFolder(disk *erofs.Reader, a erofs.Address) (*erofs.Inode, []erofs.Entry, error) {
	dir, err := disk.Inode(a)
	if err != nil {
		return nil, nil, err
	}
	entries, err := disk.List(dir)
	return dir, entries, err
}

// below gives the start of the paths in f.
func (f *folderPair) below() string { return strings.TrimPrefix(f.path, "./") }

// each passes f's folders to descend, and its other entries to visit, which is told whether the
// lower disk has the same file under that name.
func (d *difference) each(f *folderPair, descend func(*folderPair) error, visit func(e erofs.Entry, same bool) error) error {
	for _, e := range f.has {
		old, existed := erofs.Find(f.had, e.Name)
		if !e.IsDir {
			if err := visit(e, existed && old.Address == e.Address); err != nil {
				return err
			}
			continue
		}
		var was *erofs.Entry
		if existed && old.IsDir {
			was = &old
		}
		sub, err := d.open(f.below()+e.Name+"/", e.Address, was, f.depth+1)
		if err != nil {
			return err
		}
		if err := descend(sub); err != nil {
			return err
		}
	}
	return nil
}

func (d *difference) findLinks(f *folderPair) error {
	return d.each(f, d.findLinks, func(e erofs.Entry, same bool) error {
		if !same && int64(e.Address) < d.lower.Size {
			d.linked[e.Address] = true
		}
		return nil
	})
}

func (d *difference) writeFolder(f *folderPair) error {
	d.pending = append(d.pending, headerOf(f.path, f.now))
	if f.was == nil || !f.now.SameAttributes(&f.was.Node) {
		if err := d.writePending(); err != nil {
			return err
		}
	}
	for _, old := range f.had {
		if _, kept := erofs.Find(f.has, old.Name); kept {
			continue
		}
		whiteout := &tar.Header{Format: tar.FormatPAX, Typeflag: tar.TypeReg, Name: f.below() + whiteoutPrefix + old.Name}
		if err := d.writeHeader(whiteout); err != nil {
			return err
		}
	}
	for _, e := range f.has {
		if strings.HasPrefix(e.Name, whiteoutPrefix) && f.was == nil {
			return fmt.Errorf("a layer cannot hold %.200q, whose name would mean a removal; rename it", f.below()+e.Name)
		}
	}
	err := d.each(f, d.writeFolder, func(e erofs.Entry, same bool) error {
		if same && !d.linked[e.Address] {
			return nil
		}
		return d.writeFile(f.below()+e.Name, e.Address)
	})
	d.pending = d.pending[:max(len(d.pending)-1, 0)]
	return err
}

func (d *difference) writePending() error {
	for _, h := range d.pending {
		if err := d.out.WriteHeader(h); err != nil {
			return fmt.Errorf("%.200q: %w", h.Name, err)
		}
	}
	d.pending = d.pending[:0]
	return nil
}

func (d *difference) writeHeader(h *tar.Header) error {
	d.pending = append(d.pending, h)
	return d.writePending()
}

func (d *difference) writeFile(path string, a erofs.Address) error {
	in, err := d.upper.Inode(a)
	if err != nil {
		return err
	}
	h := headerOf(path, in)
	content := d.upper.Content(in)
	if first, again := d.firstName[a]; again {
		h.Typeflag, h.Linkname = tar.TypeLink, first
		return d.writeHeader(h)
	}
	if in.Links > 1 {
		d.firstName[a] = path
	}
	h.Size = content.Size()
	if err := d.writeHeader(h); err != nil {
		return err
	}
	_, err = io.CopyBuffer(d.out, content, d.buf)
	return err
}

var tarTypes = [unix.S_IFMT>>12 + 1]byte{
	unix.S_IFREG >> 12: tar.TypeReg, unix.S_IFDIR >> 12: tar.TypeDir, unix.S_IFLNK >> 12: tar.TypeSymlink,
	unix.S_IFCHR >> 12: tar.TypeChar, unix.S_IFBLK >> 12: tar.TypeBlock, unix.S_IFIFO >> 12: tar.TypeFifo,
}

func headerOf(path string, in *erofs.Inode) *tar.Header {
	h := &tar.Header{
		Format: tar.FormatPAX, Typeflag: tarTypes[in.Mode>>12], Name: path, Linkname: in.Target,
		Mode: int64(in.Mode & 0o7777), Uid: int(in.UID), Gid: int(in.GID), ModTime: in.Mtime,
		Devmajor: int64(in.Major), Devminor: int64(in.Minor), PAXRecords: map[string]string{},
	}
	for _, x := range in.Xattrs {
		h.PAXRecords[paxXattrPrefix+x.Name] = x.Value
	}
	return h
}
