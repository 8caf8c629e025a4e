package bulkhead

import (
	"io"
	"io/fs"
	"path"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// FileOwner is what the Sys method of a sandbox's [fs.FileInfo] returns.
type FileOwner struct{ UID, GID uint32 }

type fileInfo struct{ entry *protocol.Entry }

func (i *fileInfo) Name() string               { return string(i.entry.Name) }
func (i *fileInfo) Size() int64                { return max(i.entry.Size, 0) }
func (i *fileInfo) Mode() fs.FileMode          { return i.entry.Mode }
func (i *fileInfo) Type() fs.FileMode          { return i.entry.Mode.Type() }
func (i *fileInfo) IsDir() bool                { return i.entry.Mode.IsDir() }
func (i *fileInfo) ModTime() time.Time         { return time.Unix(i.entry.Seconds, i.entry.Nano) }
func (i *fileInfo) Sys() any                   { return FileOwner{i.entry.UID, i.entry.GID} }
func (i *fileInfo) Info() (fs.FileInfo, error) { return i, nil }

// Details is for the daemon, which alone asks for them.
func (i *fileInfo) Details() *protocol.Details { return &i.entry.Details }

// file streams a guest's file. A seek starts the stream again.
type file struct {
	fsys   *FS
	name   string
	info   *fileInfo
	closed bool

	call   *machine.Call
	body   io.Reader
	offset int64

	listed  bool
	entries []fs.DirEntry
}

func (f *file) connect() error {
	return f.fsys.do(protocol.OpRead, f.name, func(r *protocol.Request) error {
		r.Offset = f.offset
		call, reply, err := f.fsys.box.stream(f.fsys.ctx, r)
		if err != nil {
			return err
		}
		if reply.Entry == nil {
			_ = call.Close()
			return engine.ErrMalformed
		}
		reply.Entry.Name = protocol.Text(path.Base(f.name))
		f.call, f.body, f.info = call, call.Body(), &fileInfo{reply.Entry}
		return nil
	})
}

func (f *file) disconnect() {
	if f.call != nil {
		_ = f.call.Close()
		f.call = nil
	}
}

func (f *file) Stat() (fs.FileInfo, error) { return f.info, nil }

func (f *file) Read(p []byte) (int, error) {
	if f.closed {
		return 0, pathError("read", f.name, fs.ErrClosed)
	}
	if f.call == nil {
		if err := f.connect(); err != nil {
			return 0, err
		}
	}
	n, err := f.body.Read(p)
	f.offset += int64(n)
	return n, pathError("read", f.name, f.call.Explain(err))
}

func (f *file) Seek(offset int64, whence int) (int64, error) {
	if f.closed {
		return 0, pathError("seek", f.name, fs.ErrClosed)
	}
	switch whence {
	case io.SeekCurrent:
		offset += f.offset
	case io.SeekEnd:
		offset += f.info.Size()
	}
	if offset < 0 || whence < io.SeekStart || whence > io.SeekEnd {
		return 0, pathError("seek", f.name, fs.ErrInvalid)
	}
	if offset != f.offset {
		f.disconnect()
		f.offset = offset
	}
	return offset, nil
}

func (f *file) ReadDir(n int) (entries []fs.DirEntry, err error) {
	if f.closed {
		return nil, pathError("list", f.name, fs.ErrClosed)
	}
	if !f.info.IsDir() {
		return nil, pathError("list", f.name, syscall.ENOTDIR)
	}
	if !f.listed {
		if f.entries, err = f.fsys.ReadDir(f.name); err != nil {
			return nil, err
		}
		f.listed = true
	}
	if n <= 0 {
		n = len(f.entries)
	} else if len(f.entries) == 0 {
		return nil, io.EOF
	}
	n = min(n, len(f.entries))
	entries, f.entries = f.entries[:n:n], f.entries[n:]
	return entries, nil
}

func (f *file) Close() error {
	f.disconnect()
	f.closed = true
	return nil
}
