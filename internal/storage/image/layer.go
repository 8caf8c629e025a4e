package image

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	paxXattrPrefix = "SCHILY.xattr."
	tarBlock       = 512
	xattrOverhead  = 32 // two string headers
)

// tarKind says how a tar stream is to be read.
type tarKind string

const (
	// In an OCI layer, names that start with .wh. are whiteouts. The end marker
	// may be missing, as some tools leave it out; the digest vouches for the length.
	ociLayer tarKind = "layer"
	// In a plain tarball every name is a file, and the end marker is the only
	// sign that nothing is missing.
	plainTar tarKind = "plain"
)

// apply lays the tar stream r over the tree, and reads r to its end.
func (t *tree) apply(ctx context.Context, r io.Reader, kind tarKind) error {
	t.fresh, t.pruned = map[dirent]struct{}{}, map[*erofs.Node]struct{}{}
	defer func() { t.fresh, t.pruned = nil, nil }()
	r = t.budget.meter(ctx, r, &t.budget.stream)
	tail := &zeroTail{r: r}
	archive := tar.NewReader(tail)
	for {
		tail.count = 0
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			if kind == plainTar && tail.count < 2*tarBlock {
				return io.ErrUnexpectedEOF
			}
			_, err = io.Copy(io.Discard, r)
			return err
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if err := t.applyEntry(ctx, h, archive, kind); err != nil {
			return fmt.Errorf("entry %.200q: %w", h.Name, err)
		}
	}
}

// zeroTail counts the zeros with which the bytes read so far end. archive/tar
// does not say whether it met the end marker or ran out between two headers.
type zeroTail struct {
	r     io.Reader
	count int
}

func (z *zeroTail) Read(p []byte) (int, error) {
	n, err := z.r.Read(p)
	end := p[max(n-2*tarBlock, 0):n]
	rest := bytes.TrimRight(end, "\x00")
	if len(rest) > 0 {
		z.count = 0
	}
	z.count += len(end) - len(rest)
	return n, err
}

func (t *tree) applyEntry(ctx context.Context, h *tar.Header, content io.Reader, kind tarKind) error {
	if len(h.Name) > t.budget.Path || h.Typeflag == tar.TypeLink && len(h.Linkname) > t.budget.Path {
		return fmt.Errorf("the path is %w of %d bytes", ErrLimit, t.budget.Path)
	}
	dirPath, name := splitPath(h.Name)
	xattrs, xattrBytes := keptXattrs(h)
	if err := t.budget.addEntry(len(name) + len(h.Linkname) + xattrBytes); err != nil {
		return err
	}
	if h.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	steps, err := t.resolve(dirPath)
	if err != nil {
		return err
	}
	if hidden, ok := strings.CutPrefix(name, whiteoutPrefix); ok && kind == ociLayer {
		if dir := last(steps); dir != nil && name == opaqueMarker {
			t.hideChildren(dir)
		} else if dir != nil {
			t.hide(dir, hidden)
		}
		return nil
	}
	var node *erofs.Node
	if h.Typeflag == tar.TypeLink {
		node, err = t.linkTarget(h.Linkname)
	} else {
		node, err = t.newNode(ctx, h, xattrs, content)
	}
	if err != nil {
		return err
	}
	return t.put(steps, name, node)
}

// splitPath reads p as relative to the root, above which ".." cannot climb. The
// root's own name is empty.
func splitPath(p string) (dir, name string) { return path.Split(path.Clean("/" + p)) }

// put places node. A folder over a folder keeps the content; anything else
// replaces what was there.
func (t *tree) put(parent []step, name string, node *erofs.Node) error {
	dir, err := t.makeDirs(parent)
	if err != nil {
		return err
	}
	old := t.child(dir, name)
	if name == "" {
		old = t.root
	}
	if old != nil && old.IsDir() && node.IsDir() {
		node.Children = old.Children
		*old, node = *node, old
	}
	if name != "" {
		return t.link(dir, name, node)
	}
	if node != t.root {
		return errors.New("the root must be a folder")
	}
	return nil
}

// linkTarget finds the inode that a hard link shares. The link's own header does
// not change it.
func (t *tree) linkTarget(target string) (*erofs.Node, error) {
	dirPath, name := splitPath(target)
	steps, err := t.resolve(dirPath)
	if err != nil {
		return nil, err
	}
	node := t.child(last(steps), name)
	if node == nil || node.IsDir() {
		return nil, fmt.Errorf("the hard link's target %.200q is missing or a folder", target)
	}
	return node, nil
}

func (t *tree) newNode(ctx context.Context, h *tar.Header, xattrs []erofs.Xattr, content io.Reader) (*erofs.Node, error) {
	if !fitsUint32(int64(h.Uid)) || !fitsUint32(int64(h.Gid)) {
		return nil, fmt.Errorf("owner %d:%d is out of range", h.Uid, h.Gid)
	}
	n := &erofs.Node{Mode: uint32(h.Mode & 0o7777), UID: uint32(h.Uid), GID: uint32(h.Gid), Mtime: h.ModTime, Xattrs: xattrs}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		n.Mode |= unix.S_IFREG
		// The min keeps the sum from overflowing.
		err := t.budget.checkSize(t.budget.content + min(h.Size, math.MaxInt64/2))
		if err != nil {
			return nil, err
		}
		if n.Data, err = t.disk.WriteData(t.budget.meter(ctx, content, &t.budget.content), h.Size); err != nil {
			return nil, err
		}
	case tar.TypeDir:
		n.Mode |= unix.S_IFDIR
	case tar.TypeSymlink:
		n.Mode, n.Target = unix.S_IFLNK|0o777, strings.Clone(h.Linkname)
	case tar.TypeFifo:
		n.Mode |= unix.S_IFIFO
	case tar.TypeChar, tar.TypeBlock:
		if !fitsUint32(h.Devmajor) || !fitsUint32(h.Devminor) {
			return nil, fmt.Errorf("device number %d:%d is out of range", h.Devmajor, h.Devminor)
		}
		n.Major, n.Minor = uint32(h.Devmajor), uint32(h.Devminor)
		if h.Typeflag == tar.TypeChar {
			n.Mode |= unix.S_IFCHR
		} else {
			n.Mode |= unix.S_IFBLK
		}
	default:
		return nil, fmt.Errorf("unknown tar entry type %q", h.Typeflag)
	}
	return n, n.Check()
}

func fitsUint32(n int64) bool { return n >= 0 && n <= math.MaxUint32 }

// keptXattrs returns h's extended attributes and the memory they take. It leaves
// out other systems' namespaces, the build host's SELinux label, and overlayfs's
// own attributes, which would steer the overlay that the guest puts on the disk.
func keptXattrs(h *tar.Header) (xattrs []erofs.Xattr, size int) {
	for key, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(key, paxXattrPrefix)
		if ok && erofs.SupportsXattr(name) && name != "security.selinux" && !strings.HasPrefix(name, "trusted.overlay.") {
			xattrs = append(xattrs, erofs.Xattr{Name: strings.Clone(name), Value: strings.Clone(value)})
			size += xattrOverhead + len(name) + len(value)
		}
	}
	return xattrs, size
}
