package buildcontext

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
)

// walk visits what was chosen, each folder before its content, in order of name.
func (s *Selection) walk(ctx context.Context, visit func(*node) error) error {
	var size int64
	var descend func(*node) error
	descend = func(folder *node) error {
		for _, n := range inOrder(folder.children) {
			if !s.chosen[n] {
				continue
			}
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			if n.size > MaxBytes-size {
				return tooLarge(MaxBytes, "bytes")
			}
			size += n.size
			if err := visit(n); err != nil {
				return err
			}
			if err := descend(n); err != nil {
				return err
			}
		}
		return nil
	}
	return descend(s.context.root)
}

// Digest goes by names, modes, links' targets and content, and not by times or owners.
func (s *Selection) Digest(ctx context.Context) (string, error) {
	// The limit is checked before anything is read.
	if err := s.walk(ctx, func(*node) error { return nil }); err != nil {
		return "", err
	}
	sum := sha256.New()
	buffer := make([]byte, bufferSize)
	err := s.walk(ctx, func(n *node) error {
		if n.mode.IsRegular() && n.sum == nil {
			if err := s.context.read(ctx, io.Discard, n, buffer); err != nil {
				return err
			}
		}
		_, err := fmt.Fprintf(sum, "%q %o %q %x\n", n.path(), n.mode, n.target, n.sum)
		return err
	})
	return fmt.Sprintf("sha256:%x", sum.Sum(nil)), err
}

// WriteTar writes what was chosen, as root's. It fails if a file is no longer what Digest read.
func (s *Selection) WriteTar(ctx context.Context, w io.Writer) error {
	archive := tar.NewWriter(w)
	buffer := make([]byte, bufferSize)
	if err := s.walk(ctx, func(n *node) error {
		if err := archive.WriteHeader(n.header()); err != nil || !n.mode.IsRegular() {
			return err
		}
		return s.context.read(ctx, archive, n, buffer)
	}); err != nil {
		return err
	}
	return archive.Close()
}

func (n *node) header() *tar.Header {
	h := &tar.Header{Typeflag: tar.TypeReg, Name: n.path(), Mode: int64(n.mode.Perm()), Size: n.size, ModTime: n.modified, Linkname: n.target}
	for _, special := range [...]struct {
		mode fs.FileMode
		bit  int64
	}{{fs.ModeSetuid, 0o4000}, {fs.ModeSetgid, 0o2000}, {fs.ModeSticky, 0o1000}} {
		if n.mode&special.mode != 0 {
			h.Mode |= special.bit
		}
	}
	switch {
	case n.mode.IsDir():
		h.Typeflag, h.Name = tar.TypeDir, h.Name+"/"
	case n.isLink():
		h.Typeflag = tar.TypeSymlink
	}
	return h
}

const bufferSize = 256 << 10

// read copies a file to w, and learns or checks its sum.
func (c *Context) read(ctx context.Context, w io.Writer, n *node, buffer []byte) error {
	file, err := c.storage.open(n)
	if err != nil {
		return err
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { _ = file.Close() })() // which ends the copy of a large one
	sum := sha256.New()
	size, err := io.CopyBuffer(io.MultiWriter(sum, w), io.LimitReader(file, n.size), buffer)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return err
	case size != n.size || n.sum != nil && !bytes.Equal(n.sum, sum.Sum(nil)):
		return fmt.Errorf("%.200q changed during the build; build again", n.path())
	}
	n.sum = sum.Sum(nil)
	return nil
}
