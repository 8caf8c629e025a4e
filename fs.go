package bulkhead

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

const (
	maxReadFile = 1 << 30
	maxListing  = 1_000_000
)

// FS is a sandbox's files. Names are those of package io/fs, such as
// "work/result.json" for /work/result.json, but need not be UTF-8. It acts as
// root, whatever the sandbox's user, and what it makes belongs to that user.
type FS struct {
	box  *Sandbox
	ctx  context.Context
	user string
}

var _ interface {
	fs.StatFS
	fs.ReadDirFS
	fs.ReadFileFS
	fs.ReadLinkFS
} = (*FS)(nil)

// FS returns the sandbox's files.
func (s *Sandbox) FS() *FS { return &FS{box: s, ctx: context.Background()} }

// WithContext returns the same files, with every call and open file bound by ctx.
func (f *FS) WithContext(ctx context.Context) *FS { return &FS{f.box, ctx, f.user} }

// WithOwner returns the same files, with what is made belonging to user, which is
// as in Spec.User.
func (f *FS) WithOwner(user string) *FS { return &FS{f.box, f.ctx, user} }

func validName(name string) bool {
	return len(name) < engine.MaxPath && !strings.ContainsRune(name, 0) && fs.ValidPath(strings.ToValidUTF8(name, "x"))
}

// do checks name, and gives use the request for it.
func (f *FS) do(op protocol.Op, name string, use func(*protocol.Request) error) error {
	err := fs.ErrInvalid
	if validName(name) {
		err = use(&protocol.Request{Op: op, Path: protocol.Text(path.Join("/", name)), User: f.owner()})
	}
	return pathError(string(op), name, err)
}

func (f *FS) owner() protocol.Text {
	return cmp.Or(protocol.Text(f.user), protocol.Text(f.box.inner().User()))
}

func pathError(op, name string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // only a bare EOF is the end of a file
		return err
	}
	if failure, ok := errors.AsType[*protocol.Error](err); ok && failure.Errno > 0 {
		err = syscall.Errno(failure.Errno)
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

func (f *FS) change(op protocol.Op, name string, mode fs.FileMode, all bool) error {
	return f.do(op, name, func(r *protocol.Request) error {
		r.Mode, r.All = mode, all
		_, err := f.box.ask(f.ctx, r)
		return err
	})
}

func (f *FS) stat(op protocol.Op, name string) (info *fileInfo, err error) {
	err = f.do(op, name, func(r *protocol.Request) error {
		reply, err := f.box.ask(f.ctx, r)
		if err != nil {
			return err
		}
		if reply.Entry == nil {
			return engine.ErrMalformed
		}
		reply.Entry.Name = protocol.Text(path.Base(name))
		info = &fileInfo{reply.Entry}
		return nil
	})
	return info, err
}

// Stat describes a file, following links. The result's Sys is a [FileOwner].
func (f *FS) Stat(name string) (fs.FileInfo, error) { return infoOrNil(f.stat(protocol.OpStat, name)) }

// Lstat is Stat, but describes a link itself.
func (f *FS) Lstat(name string) (fs.FileInfo, error) {
	return infoOrNil(f.stat(protocol.OpLstat, name))
}

func infoOrNil(info *fileInfo, err error) (fs.FileInfo, error) {
	if err != nil {
		return nil, err
	}
	return info, nil
}

// ReadLink returns a link's target.
func (f *FS) ReadLink(name string) (string, error) {
	info, err := f.stat(protocol.OpLstat, name)
	if err != nil {
		return "", err
	}
	if info.Type() != fs.ModeSymlink {
		return "", pathError("readlink", name, fs.ErrInvalid)
	}
	return string(info.entry.Target), nil
}

// ReadDir lists a folder of up to a million entries, in order of name.
func (f *FS) ReadDir(name string) (entries []fs.DirEntry, err error) {
	err = f.do(protocol.OpList, name, func(r *protocol.Request) (err error) {
		entries, err = collect(f.ctx, f.box, r, maxListing, func(r *protocol.Reply) (fs.DirEntry, int, bool) {
			if r.Entry == nil {
				return nil, 0, false
			}
			return &fileInfo{r.Entry}, len(r.Entry.Name) + len(r.Entry.Target) + r.Entry.Bytes(), true
		})
		// Callers join these to paths of their own.
		if slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
			return !validName(e.Name()) || e.Name() == "." || strings.Contains(e.Name(), "/")
		}) {
			entries, err = nil, engine.ErrMalformed
		}
		return err
	})
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, err
}

// Open opens a folder or a regular file, which is an [io.ReadSeeker] too.
func (f *FS) Open(name string) (fs.File, error) {
	opened := &file{fsys: f, name: name}
	err := opened.connect()
	if errors.Is(err, syscall.EISDIR) || errors.Is(err, syscall.EINVAL) {
		opened.info, err = f.stat(protocol.OpStat, name)
	}
	if err != nil {
		return nil, pathError("open", name, errors.Unwrap(err))
	}
	return opened, nil
}

// ReadFile returns a file of up to 1 GiB. Use Open for larger ones.
func (f *FS) ReadFile(name string) ([]byte, error) {
	opened, err := f.Open(name)
	if err != nil {
		return nil, err
	}
	defer opened.Close()
	data, err := io.ReadAll(io.LimitReader(opened, maxReadFile+1))
	if len(data) > maxReadFile {
		return nil, pathError("read", name, fmt.Errorf("it has more than %d bytes: %w", maxReadFile, ErrLimit))
	}
	return data, err
}

// WriteFile makes or replaces a regular file, which appears whole or not at all.
func (f *FS) WriteFile(name string, content io.Reader, mode fs.FileMode) error {
	return f.do(protocol.OpWrite, name, func(r *protocol.Request) error {
		r.Mode = mode
		return f.box.inner().Upload(f.ctx, r, func(conn *protocol.Conn) (readErr, sendErr error) { return conn.SendAll(content) })
	})
}

// Symlink makes name a link to target, in place of any file or link that is there.
// It makes missing parents.
func (f *FS) Symlink(target, name string) error {
	return f.do("symlink", name, func(r *protocol.Request) error {
		if name == "." || target == "" || engine.CheckText("", target, engine.MaxPath) != nil {
			return fs.ErrInvalid
		}
		now := time.Now().Unix()
		r.Op, r.Path = protocol.OpUnpack, protocol.Text(path.Dir(string(r.Path)))
		parent := &protocol.Entry{Name: ".", Mode: fs.ModeDir | 0o755, Seconds: now}
		link := &protocol.Entry{Name: protocol.Text(path.Base(name)), Mode: fs.ModeSymlink, Target: protocol.Text(target), Seconds: now}
		return f.box.inner().Upload(f.ctx, r, func(conn *protocol.Conn) (_, err error) {
			for _, entry := range []*protocol.Entry{parent, link, nil} {
				if err := conn.Send(protocol.Reply{Entry: entry}); err != nil {
					return nil, err
				}
			}
			return nil, nil
		})
	})
}

// Mkdir makes a folder.
func (f *FS) Mkdir(name string, mode fs.FileMode) error {
	return f.change(protocol.OpMkdir, name, mode, false)
}

// MkdirAll makes a folder and its parents, unless they exist.
func (f *FS) MkdirAll(name string, mode fs.FileMode) error {
	return f.change(protocol.OpMkdir, name, mode, true)
}

// Remove removes a file or an empty folder.
func (f *FS) Remove(name string) error { return f.change(protocol.OpRemove, name, 0, false) }

// RemoveAll removes a file, or a folder and all that it holds, if it exists.
func (f *FS) RemoveAll(name string) error {
	if name == "." {
		return pathError("remove", name, fs.ErrInvalid)
	}
	return f.change(protocol.OpRemove, name, 0, true)
}

// Rename moves a file or a folder, replacing any file at the new name.
func (f *FS) Rename(from, to string) error {
	return f.do(protocol.OpRename, from, func(r *protocol.Request) error {
		if !validName(to) {
			return fs.ErrInvalid
		}
		r.To = protocol.Text("/" + to)
		_, err := f.box.ask(f.ctx, r)
		return err
	})
}
